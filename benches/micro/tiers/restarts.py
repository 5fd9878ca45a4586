"""How long hits pause: after a kill, with a large disk tier, and in a takeover."""

import contextlib
import os
import time
from pathlib import Path

from benches.common.errors import BenchError
from benches.micro.tiers.driver import Driver
from harness.daemon import Daemon
from harness.native import NativeError
from kvcache_connector import _native

_BLOCK_BYTES = 4096
_PROMPT_BLOCKS = 1000


def _fill(daemon: Daemon, blocks: int) -> Driver:
    driver = Driver(daemon, _BLOCK_BYTES, _PROMPT_BLOCKS)
    for prompt in range(blocks // _PROMPT_BLOCKS):
        driver.store(driver.chain(prompt))
    return driver


def after_a_kill(folder: Path, blocks: int, rounds: int) -> list[float]:
    """Seconds from starting the daemon, with a cold page cache, to a client's first whole hit."""
    args = ["--disk", str(folder / "disk"), f"--disk-size={blocks * _BLOCK_BYTES * 9 // 8}B"]
    daemon, seconds = Daemon(folder / "s", "256MiB", folder / "log", args=args), []
    try:
        driver = _fill(daemon, blocks)
        driver.wait_for_writes("disk")
        for turn in range(rounds):
            daemon.kill()
            for path in (folder / "disk").iterdir():
                with path.open("rb") as file:
                    os.fsync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            chain, started = driver.chain(turn, 16), time.perf_counter()
            daemon = Daemon(folder / "s", "256MiB", folder / "log", args=args, wait=False)
            while daemon.returncode is None:
                with contextlib.suppress(_native.DaemonError, NativeError, BenchError):
                    driver.hit(chain)
                    break
                time.sleep(0.01)
            seconds.append(time.perf_counter() - started)
            if (found := driver.tier("disk")["blocks"]) != blocks:
                raise BenchError(f"the disk has {found} of {blocks} blocks")
    finally:
        daemon.stop()
    return seconds


def in_a_takeover(folder: Path, blocks: int, rounds: int) -> list[float]:
    """The slowest hit during each takeover, in seconds. Fails on a miss or a lost block."""
    dram, seconds = f"{blocks * _BLOCK_BYTES}B", []
    with contextlib.ExitStack() as daemons:
        old = daemons.enter_context(Daemon(folder / "s", dram, folder / "log"))
        driver = _fill(old, blocks)
        for turn in range(rounds):
            chain, hits = driver.chain(turn, 16), []
            new = Daemon(old.socket, dram, folder / f"log{turn}", args=["--takeover"], wait=False)
            daemons.enter_context(new)
            while old.returncode is None and new.returncode is None:
                hits.append(driver.hit(chain))
                time.sleep(0.001)
            seconds.append(max(*hits, driver.hit(chain)))
            status, old = new.status(), new
            if (status["pid"], status["tiers"]["dram"]["blocks"]) != (new.pid, blocks):
                raise BenchError(f"the takeover failed or lost blocks:\n{new.log_text()}")
    return seconds
