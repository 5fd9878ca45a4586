"""Checks stream order, killed workers and a daemon in its own namespaces, on torch's tensors.

It needs neither vLLM nor a network.
"""

import argparse
import contextlib
import gc
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benches.common import report, stats
from benches.common.errors import BenchError
from benches.gpu.worker import Rank, random_kv, require_equal, serving
from kvcache_connector import _native

_SIZES = {"L": 8, "B": 64, "H": 4, "N": 16, "C": 256}
_PAGES = list(range(_SIZES["B"]))
_COPIER_BYTES = 16 << 20
# This stalls a stream for about 5 ms, which is much longer than a job's call to the daemon.
_STALL_CYCLES = 10_000_000
_RELEASE_S = 5
_NOISE_BYTES = 32 << 20
_STAGES = ("warming up", "idle", "copying")
# CUDA names its threads through /proc, which must therefore be that of the new PID namespace.
_NAMESPACES = ("--mount", "--ipc", "--net", "--pid", "--mount-proc")
_CONFINED = ("unshare", "--map-root-user", *_NAMESPACES, "--kill-child")


def check_stalled_stream(options: argparse.Namespace) -> None:
    """A store must wait for a delayed write, and a load for a delayed zeroing, as in vLLM."""
    kv = random_kv("BLNHC", _SIZES, options.device)
    with serving("--dram=256MiB") as daemon, _own_stream(options.device) as stall:
        rank = Rank(daemon, kv, len(_PAGES))
        for race in range(options.races):
            rank.take_a_new_prompt()
            for value, copy in ((1 + race % 30_000, rank.store), (0, rank.load)):
                stall()
                kv.fill_(value)
                copy(_PAGES)
            require_equal(kv, torch.full_like(kv, 1 + race % 30_000), f"race {race}")


def check_killed_workers(options: argparse.Namespace) -> None:
    kv = random_kv("BLNHC", _SIZES, options.device)
    # The pool is so large that a worker, which is killed after its first copy, evicts nothing.
    with serving(f"--dram={(options.kills + 1) * 256}MiB", *_hbm_flags(kv)) as daemon:
        rank = Rank(daemon, kv, len(_PAGES))
        rank.store(_PAGES)
        _require_reload(rank, kv)
        free = _free_bytes(options.device)
        for kill in range(options.kills):
            stage = _STAGES[kill % len(_STAGES)]
            arguments = [daemon.socket, options.device, _COPIER_BYTES, 600 * (stage == "idle")]
            command = [sys.executable, "-m", "benches.gpu.copier", *map(str, arguments)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as copier:
                reached = f"{stage}\n" in (copier.stdout or ())
                copier.kill()
            if not reached:
                raise BenchError(f"a worker failed before it was {stage}")
            _wait(lambda: len(daemon.status()["clients"]) == 1, "a dead worker's session stayed")
            _wait(lambda: daemon.status()["leases"] == 0, "a dead worker's lease stayed")
            _wait_until_free(options.device, free, "a dead worker's GPU memory")
            _require_reload(rank, kv)


def check_memory_is_returned(options: argparse.Namespace) -> None:
    """Nothing but the engine holds its pages, so it can free them and later reload elsewhere."""
    with serving("--dram=512MiB") as daemon:
        kv = random_kv("BLNHC", {**_SIZES, "B": 1024}, options.device)
        first, expected, size = Rank(daemon, kv, len(_PAGES)), kv[:, _PAGES].cpu(), kv.nbytes
        first.store(_PAGES)
        prompt, free = first.prompt, _free_bytes(options.device)
        del first, kv
        _wait_until_free(options.device, free + size, "an engine's freed pages")
        kv = random_kv("BLNHC", _SIZES, options.device)
        second = Rank(daemon, kv, len(_PAGES))
        second.prompt = prompt
        second.load(_PAGES)
        require_equal(kv.cpu(), expected, "a reload into new pages")


def check_confined_daemon(options: argparse.Namespace) -> str | None:
    """The daemon runs in namespaces of its own, and sees the GPUs in another order."""
    if not shutil.which("unshare") or subprocess.call([*_CONFINED, "true"]) != 0:
        return "this host allows no new namespaces"
    kv = random_kv("BLNHC", _SIZES, options.device)
    count = torch.cuda.device_count() if kv.is_cuda else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    prefix = [*_CONFINED, "env", f"CUDA_VISIBLE_DEVICES={','.join(visible.split(',')[::-1])}"]
    with serving("--dram=256MiB", *_hbm_flags(kv), prefix=prefix) as daemon:
        rank = Rank(daemon, kv, len(_PAGES))
        rank.store(_PAGES)
        for _ in ("from DRAM", "from HBM"):
            _require_reload(rank, kv)
            _wait(lambda: daemon.status()["leases"] == 0, "a lease stayed")
        if kv.is_cuda and daemon.tiers()["hbm"]["loaded_bytes"] != kv.nbytes:
            raise BenchError("the HBM tier of a confined daemon was not used")
    return None


def time_pinning(options: argparse.Namespace) -> None:
    """Times small kernels, like those of decoding, while the first stores pin the pool."""
    kv, backend = (
        random_kv("BLNHC", _SIZES, options.device),
        torch.get_device_module(options.device),
    )
    weights = torch.ones(512, 512, device=options.device)

    def steps_ms() -> list[float]:
        ends = [time.perf_counter()]
        while len(ends) == 1 or ends[-1] - ends[0] < options.window:
            for _ in range(20):
                weights[:8] @ weights
            backend.synchronize()
            ends.append(time.perf_counter())
        return [(end - start) * 1e3 for start, end in itertools.pairwise(ends)]

    alone, beside, start_ms, longest_ms, pin_ms, gpu_mib = [], [], [], [], [], []
    for _ in range(stats.SAMPLES_MIN):
        with serving(f"--dram={options.pool}") as daemon:
            pool_bytes, started = daemon.tiers()["dram"]["capacity_bytes"], time.perf_counter()
            rank = Rank(daemon, kv, len(_PAGES))
            start_ms.append((time.perf_counter() - started) * 1e3)
            alone.append(statistics.fmean(steps_ms()))
            rank.start_storing(_PAGES, pool_bytes // kv.nbytes)
            beside.append(statistics.fmean(taken := steps_ms()))
            longest_ms.append(max(taken))
            rank.finish_storing()
            if kv.is_cuda:
                _wait_until_pinned(rank, pool_bytes)
                _, gpu_bytes, seconds = rank.pin_cost()
                gpu_mib.append(gpu_bytes * 1024 / pool_bytes)
                pin_ms.append(seconds * 1e3 * (1 << 30) / pool_bytes)
            del rank
        print(f"a step took {alone[-1]:.3f} ms alone and {beside[-1]:.3f} ms beside")
        # This gives the pool time to be unpinned and freed.
        time.sleep(options.window)
    title = f"a step in a pool's first {options.window:g} s of stores / alone"
    target = 1.05 if kv.is_cuda else None
    figures = [
        report.Figure(title, stats.paired_ratio(beside, alone), "x", at_most=target),
        report.Figure("the longest such step", stats.median(longest_ms), "ms"),
        report.Figure("a worker's start", stats.median(start_ms), "ms"),
    ]
    if kv.is_cuda:
        figures.append(report.Figure("time to pin a GiB", stats.median(pin_ms), "ms"))
        figures.append(report.Figure("GPU memory for a pinned GiB", stats.median(gpu_mib), "MiB"))
    print(report.table({f"pinning {options.pool}": figures}))


def _wait_until_pinned(rank: Rank, pool_bytes: int) -> None:
    _wait(lambda: rank.pin_cost()[0] == pool_bytes, "part of the pool stayed unpinned", 60)


@contextlib.contextmanager
def _own_stream(device: str) -> Iterator[Callable[[], object]]:
    """Makes a new stream the current one, and yields a function that stalls it."""
    if device == "cpu":
        yield lambda: None
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield lambda: torch.cuda._sleep(_STALL_CYCLES)


def _hbm_flags(kv: Any) -> list[str]:
    uuid = _native.Layout(list(kv), kv.shape[1]).gpu_uuid
    return ["--hbm=256MiB", f"--hbm-gpus={uuid}"] if kv.is_cuda else []


def _require_reload(rank: Rank, kv: Any) -> None:
    expected = kv.clone()
    kv.zero_()
    rank.load(_PAGES)
    require_equal(kv, expected, "a reload")


def _free_bytes(device: str) -> int:
    if device == "cpu":
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0])


def _wait_until_free(device: str, wanted: int, what: str) -> None:
    if device != "cpu":
        _wait(lambda: _free_bytes(device) > wanted - _NOISE_BYTES, f"{what} stayed in use")


def _wait(condition: Callable[[], object], fault: str, seconds: float = _RELEASE_S) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"{fault} for {seconds} s")
        time.sleep(0.05)


_PARTS: dict[str, Callable[[argparse.Namespace], str | None]] = {
    "order": check_stalled_stream,
    "kills": check_killed_workers,
    "memory": check_memory_is_returned,
    "confined": check_confined_daemon,
    "pinning": time_pinning,
}
"""Each part returns None, or the reason why it was skipped."""


def main(arguments: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu_faults", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--races", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--pool", default="8GiB", help="to pin (default: %(default)s)")
    parser.add_argument("--window", type=float, default=2, help="seconds for which that is timed")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        return "gpu_faults: torch finds no GPU"
    failed = []
    for name in options.only:
        try:
            skipped = _PARTS[name](options)
            print(f"{name}: {f'skipped, since {skipped}' if skipped else 'done'}")
        except BenchError as error:
            failed.append(f"{name}: {error}")
            print(failed[-1])
    return f"gpu_faults: {'; '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
