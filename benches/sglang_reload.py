"""The time that reloading 180 MiB adds to a hit in SGLang's own cache. `make bench-sglang` runs it.

HiCache and Mooncake run with plain torch copies in the place of their CUDA kernels.
"""

import argparse
import contextlib
import json
import math
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benches.common import host, peers, report, stats
from benches.common.errors import BenchError
from benches.common.report import Figure
from benches.common.sampling import Sample, Samples, alternate, wait_for_quiet
from benches.serving.contiguous_copy import ContiguousCopy
from benches.serving.reload import LIGHT_SHAPE
from harness import small_models
from harness.daemon import Daemon
from harness.process import Process
from harness.sglang.engine import WITH_CPU_GAPS_FILLED, Reply, SGLang, linker_flags

_ARMS = ("kvcache", "hicache-file", "mooncake")
_CACHED_TOKENS = 4096
_PROMPT = random.Random(0).choices(range(1, small_models.VOCABULARY), k=_CACHED_TOKENS + 1)
_BYTES = _CACHED_TOKENS * LIGHT_SHAPE.kv_bytes_per_token
_OVERWRITTEN_TOKENS = 1024
_TARGET_MS = 10
_HICACHE = (
    *("--enable-hierarchical-cache", "--hicache-io-backend=direct", "--hicache-ratio=2"),
    *("--hicache-mem-layout=page_first_direct", "--hicache-storage-prefetch-policy=wait_complete"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=_ARMS, default=_ARMS)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--logs", type=Path, default=Path("results/sglang"))
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = small_models.write(folder / "model", LIGHT_SHAPE)
        daemon = stack.enter_context(Daemon(folder / "s", "1GiB", options.logs / "daemon.log"))
        sizes = ["--dtype=float32", "--max-total-tokens=6144", f"--page-size={options.page_size}"]
        engines = {}
        for name in options.arms:
            flags, env = stack.enter_context(_cache(name, folder, daemon))
            log, args = options.logs / f"{name}.log", [*sizes, *flags]
            engine = SGLang(
                model, log, args=args, env=env, program=WITH_CPU_GAPS_FILLED, wait=False
            )
            engines[name] = stack.enter_context(engine)
        samples = _sample(engines, daemon, options.rounds)
    print(json.dumps(host.hardware()))
    print(report.table({"reload": list(_figures(samples))}))


@contextlib.contextmanager
def _cache(name: str, folder: Path, daemon: Daemon) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The flags and variables that give an engine that cache."""
    if name == "kvcache":
        yield linker_flags(daemon.socket), {}
    elif name == "hicache-file":
        # The files stay in the page cache, so no arm reads a disk.
        files = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "hicache")}
        yield [*_HICACHE, "--hicache-storage-backend=file"], files
    else:
        # SGLang's own Mooncake linker refuses a plain pool of attention heads.
        with peers.mooncake(folder) as backend:
            env = dict(backend.env)
            settings = json.loads(Path(env["MOONCAKE_CONFIG_PATH"]).read_text())
            settings |= {"local_hostname": "127.0.0.1", "local_buffer_size": 256 << 20}
            extra = json.dumps(settings)
            flags = ["--hicache-storage-backend=mooncake"]
            yield [*_HICACHE, *flags, f"--hicache-storage-backend-extra-config={extra}"], env


def _sample(engines: dict[str, SGLang], daemon: Daemon, rounds: int) -> Samples:
    processes: list[Process] = [daemon, *engines.values()]
    for engine in engines.values():
        engine.wait_until_serving()
    for name, engine in engines.items():
        for _ in range(2):  # HiCache stores a prompt once it has been hit.
            engine.complete(_PROMPT, 1)
        _check_bytes(name, engine)
    copy = ContiguousCopy(daemon, _BYTES)

    def measure(name: str, index: int) -> Sample:
        wait_for_quiet(processes)
        copied = {"copy_ms": copy.seconds() * 1e3} if name == "kvcache" else {}
        engine, times = engines[name], {}
        engine.complete(_PROMPT, 1)  # This wakes the engine, so that no timed request pays for it.
        order = ("reload_ms", "hit_ms")
        for kind in order if index // len(engines) % 2 else reversed(order):
            times[kind] = _ask(name, engine, reloads=kind == "reload_ms", return_logprob=False)
        return copied | {kind: reply.ttft * 1e3 for kind, reply in times.items()}

    return alternate("reload", list(engines), rounds, measure)


def _ask(name: str, engine: SGLang, *, reloads: bool, **body: object) -> Reply:
    """A reload must take the whole prompt from that cache, and a hit none of it."""
    if reloads:
        engine.flush_cache()
    reply = engine.complete(_PROMPT, 1, **body)
    counts = reply.cached_tokens, reply.loaded_tokens
    if counts != (wanted := (_CACHED_TOKENS, _CACHED_TOKENS if reloads else 0)):
        raise BenchError(f"{name} cached and loaded {counts}, not {wanted}; see {engine.log}")
    return reply


def _check_bytes(name: str, engine: SGLang) -> None:
    """A flush leaves the bytes in the pages, so another prompt overwrites the first of them."""
    hit = _ask(name, engine, reloads=False)
    engine.flush_cache()
    engine.complete(_PROMPT[::-1][:_OVERWRITTEN_TOKENS], 1)
    reload = _ask(name, engine, reloads=True)
    if not math.isclose(reload.logprobs[0], hit.logprobs[0], abs_tol=1e-4):
        raise BenchError(f"{name}: the reload and SGLang's own hit gave different logprobs")


def _figures(samples: Samples) -> Iterator[Figure]:
    added = {}
    for name, arm in samples.items():
        added[name] = [r - h for r, h in zip(arm["reload_ms"], arm["hit_ms"], strict=True)]
        yield Figure(f"{name}: engine-cache hit", stats.median(arm["hit_ms"]), "ms")
        yield Figure(f"{name}: reload", stats.median(arm["reload_ms"]), "ms")
        yield Figure(f"{name}: added by a reload", stats.median(added[name]), "ms")
    if (own := added.pop("kvcache", None)) is None:
        return
    copies = samples["kvcache"]["copy_ms"]
    yield Figure("one contiguous copy", stats.median(copies), "ms")
    beyond = stats.paired_difference(own, copies)
    yield Figure("added time, kvcache - one copy", beyond, "ms", at_most=_TARGET_MS)
    for name, other in added.items():
        yield Figure(f"added time, kvcache / {name}", stats.ratio_of_medians(own, other), "x")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
