"""The connector's worker side against torch's own tensors, and the time of a long reload.

It needs torch and the `kvcache` command, and neither vLLM nor a network.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benches.common import report, stats
from benches.common.errors import BenchError
from kvcache_connector import _native
from kvcache_connector.client.jobs import Load, Namespace, Store
from kvcache_connector.client.transfers import Outcome, PinCost, Route, TransferQueue

_KVCACHE = [sys.executable, "-m", "kvcache_connector"]
_TIMEOUT_S = 120
_BLOCK_TOKENS = 16
# Axes from the outermost: Layer, Block, Head, tokeN and Content.
_ORDERS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
# The shape of one of the two ranks of MiniMax-M2.5, the model of the published blowup. The content
# axis holds a key and a value.
_REFERENCE = {"L": 62, "H": 4, "N": _BLOCK_TOKENS, "C": 256}
# These rounds leave time for the pool to be pinned in the background.
_WARM_UP_ROUNDS = 4
_BUSY_CYCLES = 400_000_000


class Daemon:
    def __init__(self, socket: Path) -> None:
        self.socket = socket

    def status(self) -> Any:
        command = [*_KVCACHE, "status", "--json", f"--socket={self.socket}"]
        output = subprocess.run(command, capture_output=True, check=False).stdout
        return json.loads(output or "{}")

    def tiers(self) -> Any:
        return self.status().get("tiers", {})


@contextlib.contextmanager
def serving(*flags: str, prefix: Sequence[str] = ()) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder, "kvcache.sock"))
        command = [*_KVCACHE, "serve", "--until-stdin-closes", f"--socket={daemon.socket}", *flags]
        with subprocess.Popen([*prefix, *command], stdin=subprocess.PIPE) as process:
            deadline = time.monotonic() + _TIMEOUT_S
            while not (
                (dram := daemon.tiers().get("dram"))
                and dram["ready_bytes"] == dram["capacity_bytes"]
            ):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"the daemon did not start with {' '.join(flags)}")
                time.sleep(0.1)
            yield daemon


class Rank:
    """A worker, and one prompt of `blocks` blocks."""

    def __init__(self, daemon: Daemon, kv: Any, blocks: int) -> None:
        layout = _native.Layout(list(kv), kv.shape[1])
        self._copies = TransferQueue(daemon.socket, "gpu-test", layout)
        self._copies.prepare_gpu(1.0)
        self._copies.wait_for_daemon(_TIMEOUT_S)
        sizes = (layout.page_bytes,)
        digest = sizes[0].to_bytes(32, "little")
        self._namespace = Namespace(digest, "gpu-test", _BLOCK_TOKENS, sizes)
        self._routes = {0: Route(self._namespace.to_native(), 0, [layout])}
        self.prompt = os.urandom(32 * blocks)

    def take_a_new_prompt(self) -> None:
        self.prompt = os.urandom(len(self.prompt))

    def store(self, pages: list[int]) -> None:
        self._complete(Store(0, self._namespace.digest, self.prompt, pages))

    def load(self, pages: list[int]) -> None:
        self._complete(Load("request", self.prompt, pages))

    def start_storing(self, pages: list[int], prompts: int) -> None:
        """Stores that many new prompts in the background."""
        keys = (os.urandom(len(self.prompt)) for _ in range(prompts))
        jobs = [Store(0, self._namespace.digest, own, pages) for own in keys]
        self._copies.submit(jobs, self._routes)

    def finish_storing(self) -> None:
        while self._copies.any_running():
            if not self._copies.take_outcomes(_TIMEOUT_S):
                raise BenchError("a store did not end")

    def pin_cost(self) -> PinCost:
        return self._copies.pin_cost()

    def _complete(self, job: Load | Store) -> None:
        self._copies.submit([job], self._routes)
        if (ended := self._copies.take_outcomes(_TIMEOUT_S)) != [Outcome(job, len(job.pages))]:
            errors = "".join(f": {outcome.error}" for outcome in ended if outcome.error)
            raise BenchError(f"a {type(job).__name__.lower()} did not move every block{errors}")


def random_kv(order: str, sizes: dict[str, int], device: str) -> Any:
    """Indexed as LBHNC, and laid out in `order`."""
    kv = torch.empty([sizes[axis] for axis in order], dtype=torch.int16, device=device)
    return kv.random_(1, 2**15).permute([order.index(axis) for axis in "LBHNC"])


def require_equal(found: Any, expected: Any, what: str) -> None:
    # Comparing layer by layer needs less of the GPU's memory.
    if not all(map(torch.equal, found, expected)):
        raise BenchError(f"wrong bytes: {what}")


def check_layouts(daemon: Daemon, device: str) -> None:
    source, target = [3, 4, 5, 23, 0], [7, 8, 9, 0, 23]
    for order in _ORDERS:
        kv = random_kv(order, {**_REFERENCE, "L": 3, "B": 24}, device)
        expected, rank = torch.zeros_like(kv), Rank(daemon, kv, len(source))
        expected[:, target] = kv[:, source]
        rank.store(source)
        kv.zero_()
        rank.load(target)
        require_equal(kv, expected, f"layout {order}")


def check_stream_order(daemon: Daemon, device: str) -> None:
    kv, pages = random_kv("BLNHC", {**_REFERENCE, "B": 4}, device), [0, 1, 2, 3]
    rank, expected = Rank(daemon, kv, len(pages)), torch.full_like(kv, 7)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value, copy in ((7, rank.store), (9, rank.load)):
            torch.cuda._sleep(_BUSY_CYCLES)
            kv.fill_(value)
            copy(pages)
    torch.cuda.synchronize()
    require_equal(kv, expected, "a copy did not wait for torch's stream")


def time_reloads(device: str, tokens: int, samples: int) -> list[report.Figure]:
    blocks = tokens // _BLOCK_TOKENS
    kv = random_kv("BLNHC", {**_REFERENCE, "B": blocks}, device)
    original, pages = kv.clone(), random.Random(0).sample(range(blocks), blocks)
    # The pool is larger than the KV, since each segment loses some room to a header and to
    # rounding.
    size = f"{(kv.nbytes >> 20) + 256}MiB"
    tiers = {"DRAM": [f"--dram={size}"]}
    if device != "cpu":
        uuid = _native.Layout(list(kv), blocks).gpu_uuid
        tiers["HBM"] = [f"--dram={size}", f"--hbm={size}", f"--hbm-gpus={uuid}"]
    with contextlib.ExitStack() as stack:
        daemons = {name: stack.enter_context(serving(*flags)) for name, flags in tiers.items()}
        arms: dict[str, Callable[[], object]] = {"one copy": lambda: kv.copy_(original)}
        for name, daemon in daemons.items():
            (rank := Rank(daemon, kv, blocks)).store(pages)
            arms[name] = lambda rank=rank: rank.load(pages)  # type: ignore[misc]
        times: dict[str, list[float]] = {name: [] for name in arms}
        for index in range(_WARM_UP_ROUNDS + samples):
            for name in list(arms)[:: 1 if index % 2 else -1]:
                kv.zero_()
                times[name].append(_milliseconds(arms[name], device))
                require_equal(kv, original, f"a reload from {name}")
        if "HBM" in daemons and daemons["HBM"].tiers()["dram"]["loaded_bytes"] != kv.nbytes:
            raise BenchError("the HBM tier did not serve every reload after the first")
    times = {name: taken[_WARM_UP_ROUNDS:] for name, taken in times.items()}
    what = f"{blocks * _BLOCK_TOKENS:,} tokens, {kv.nbytes / 1e9:.2f} GB"
    figures = [report.Figure(f"{n}: {what}", stats.median(ms), "ms") for n, ms in times.items()]
    if "HBM" in times:
        ratio = stats.paired_ratio(times["one copy"], times["HBM"])
        figures.append(report.Figure("HBM's speed / one copy's", ratio, "x", at_least=0.8))
    return figures


def _milliseconds(work: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def main(arguments: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu.worker", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tokens", type=int, default=100_000, help="100000 needs 40 GB of a GPU")
    parser.add_argument("--samples", type=int, default=10)
    options = parser.parse_args(arguments)
    if options.tokens < _BLOCK_TOKENS or options.samples < 1:
        parser.error(f"give at least {_BLOCK_TOKENS} tokens and 1 sample")
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        return "gpu_worker: torch finds no GPU"
    try:
        with serving("--dram=256MiB") as daemon:
            for check in (check_layouts, check_stream_order) if on_gpu else (check_layouts,):
                check(daemon, options.device)
                print(f"{check.__name__}: passed")
        figures = time_reloads(options.device, options.tokens, options.samples)
    except BenchError as error:
        return f"gpu_worker: {error}"
    print(f"Measured on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}.")
    print(report.table({"reload": figures}))
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
