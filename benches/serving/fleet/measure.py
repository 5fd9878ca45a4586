"""Sends the same turns through each arm, on real engines that start once."""

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from benches.common.errors import BenchError
from benches.serving.fleet.arms import ARMS, BLOCK_BYTES, BLOCK_TOKENS, SHAPE, Arm
from benches.serving.fleet.traffic import ENGINES, Traffic
from harness import small_models
from harness.daemon import Daemon, connector_config
from harness.engine import Engine

# This is the least with which vLLM starts: the longest context, and a block that it reserves.
ENGINE_CACHE_BYTES = (SHAPE.context // BLOCK_TOKENS + 1) * BLOCK_BYTES
_SIZE_SAMPLES = 10


@dataclass(frozen=True)
class Outcome:
    hit_percent: float
    """The share of the counted prompts' tokens that vLLM's replies give as cached."""
    stored_bytes: float
    """What the store, or the single pool, held on average during the counted turns."""
    turns_per_second: float
    logprobs: list[float]


def store_blocks(traffic: Traffic) -> int:
    return round(traffic.working_set_tokens / 2 / BLOCK_TOKENS)


def compare(fleet: "Fleet", traffic: Traffic, names: Sequence[str]) -> dict[str, Outcome]:
    outcomes = {name: fleet.run(name, traffic) for name in names}
    for name, outcome in outcomes.items():
        pairs = zip(outcome.logprobs, outcomes[names[0]].logprobs, strict=True)
        if not all(math.isclose(own, first, abs_tol=1e-3) for own, first in pairs):
            raise BenchError(f"{name} and {names[0]} gave different replies to the same prompt")
    return outcomes


@dataclass(frozen=True)
class Fleet:
    engines: list[Engine]
    scratch: Path
    rate: float
    """The most turns to send in a second."""

    def run(self, name: str, traffic: Traffic) -> Outcome:
        """Every cache starts empty."""
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.scratch)))
            arm = stack.enter_context(ARMS[name](folder, store_blocks(traffic)))
            daemons = [stack.enter_context(self._daemon(arm, host)) for host in range(arm.engines)]
            for daemon in daemons:
                _wait_for_engine(daemon)
            stored_bytes = arm.stored_bytes or (
                lambda: int(daemons[0].status()["tiers"]["dram"]["blocks"]) * BLOCK_BYTES
            )
            replies, sizes, start = [], [], time.monotonic()
            sampled = range(
                traffic.warm_up, len(traffic.turns), len(traffic.turns) // _SIZE_SAMPLES
            )
            for number, turn in enumerate(tqdm(traffic.turns, desc=name, unit="turn")):
                time.sleep(max(0, start + number / self.rate - time.monotonic()))
                engine = self.engines[turn.engine % arm.engines]
                replies.append(engine.complete(turn.prompt, 1, logprobs=0, ignore_eos=True))
                arm.after_turn()
                if number in sampled:
                    sizes.append(stored_bytes())
            rate = len(replies) / (time.monotonic() - start)
        counted = replies[traffic.warm_up :]
        hits = sum(reply.cached_tokens for reply in counted)
        tokens = sum(reply.prompt_tokens for reply in counted)
        logprobs = [reply.logprobs[0] for reply in replies]
        return Outcome(100 * hits / tokens, statistics.fmean(sizes), rate, logprobs)

    def _daemon(self, arm: Arm, host: int) -> Daemon:
        self.engines[host].reset_prefix_cache()
        socket, log = _socket(self.scratch, host), self.scratch / f"kvcache{host}.log"
        return Daemon(socket, f"{arm.dram_bytes}B", log, args=arm.daemon_args)


@contextlib.contextmanager
def start_fleet(scratch: Path, rate: float = math.inf) -> Iterator[Fleet]:
    model = small_models.write(scratch / "model", SHAPE)
    args = ["--dtype=float32", f"--block-size={BLOCK_TOKENS}"]
    args.append(f"--kv-cache-memory-bytes={ENGINE_CACHE_BYTES}")
    with contextlib.ExitStack() as stack:
        engines = []
        for host in range(ENGINES):
            engine = Engine(
                str(model),
                scratch / f"vllm{host}.log",
                args=args,
                connector=connector_config(_socket(scratch, host)),
                # A worker in a process of its own would spin while it waits for work.
                env={"OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
                wait=False,
            )
            engines.append(stack.enter_context(engine))
        for engine in engines:
            engine.wait_until_serving()
        yield Fleet(engines, scratch, rate)


def _socket(scratch: Path, host: int) -> Path:
    return scratch / f"socket{host}"


def _wait_for_engine(daemon: Daemon) -> None:
    def is_attached() -> bool:
        return sum(bool(client["name"]) for client in daemon.status()["clients"]) == 2

    daemon.wait_until(is_attached, "vLLM's scheduler and worker to attach")
