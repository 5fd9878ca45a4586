"""How fast the disk is written beside busy processes, and beside steady loads from DRAM."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benches.common.errors import BenchError
from benches.common.sampling import Sample, Samples, alternate
from benches.micro.tiers.driver import Driver
from harness.daemon import Daemon

_BUSY, _LOADS = "a busy process for each core", "loads from DRAM"
_BLOCK_BYTES = 256 << 10
_BLOCKS = 4096
_LOAD_BLOCKS = 64
_POLL_S = 0.005


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    # Each ends by itself when this process does, and says when it has started to spin.
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(9999))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            command = [sys.executable, "-S", "-c", spin]
            # A session of its own gives each a full share where Linux shares the CPU by session.
            process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            if process.stdout is None or not process.stdout.readline():
                raise BenchError("a busy process did not start")
        yield


def run(folder: Path, rounds: int) -> Samples:
    args = ["--disk", str(folder / "disk"), "--disk-size=2GiB", "--policy=lru"]
    with Daemon(folder / "s", "3GiB", folder / "log", args=args) as daemon:
        driver, prompts = Driver(daemon, _BLOCK_BYTES, _BLOCKS), iter(range(1, 1 << 20))

        def measure(arm: str, _: int) -> Sample:
            prompt, before = next(prompts), driver.tier("disk")["stored_bytes"]
            with _busy_processes(len(os.sched_getaffinity(0)) if arm == _BUSY else 0):
                started = time.perf_counter()
                driver.store(driver.chain(prompt))
                while driver.is_writing():
                    if arm == _LOADS:
                        driver.hit(driver.chain(prompt, _LOAD_BLOCKS))
                    time.sleep(_POLL_S)
                seconds = time.perf_counter() - started
            if (written := driver.tier("disk")["stored_bytes"] - before) != driver.bytes:
                raise BenchError(f"the disk took {written} of {driver.bytes} bytes")
            return {"rate": driver.bytes / seconds}

        return alternate("writes on a busy host", ["idle", _BUSY, _LOADS], rounds, measure)
