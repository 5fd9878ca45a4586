"""How long hits pause: after a kill, with a large disk tier, and in a takeover."""

import contextlib
import os
import time
from pathlib import Path

from benches.errors import BenchError
from benches.tiers.rig import Rig
from harness.daemon import Daemon
from kvcache_connector import _native

_BLOCK_BYTES = 4096
_PROMPT_BLOCKS = 1000


def _fill(daemon: Daemon, blocks: int) -> Rig:
    rig = Rig(daemon, _BLOCK_BYTES, _PROMPT_BLOCKS)
    for prompt in range(blocks // _PROMPT_BLOCKS):
        rig.store(rig.chain(prompt))
    return rig


def after_a_kill(folder: Path, blocks: int, rounds: int) -> list[float]:
    """Seconds from starting the daemon, with a cold page cache, to a client's first whole hit."""
    args = ["--disk", str(folder / "disk"), f"--disk-size={blocks * _BLOCK_BYTES * 9 // 8}B"]
    daemon, seconds = Daemon(folder / "s", "256MiB", folder / "log", args=args), []
    try:
        rig = _fill(daemon, blocks)
        rig.wait_for_writes("disk")
        for turn in range(rounds):
            daemon.kill()
            for path in (folder / "disk").iterdir():
                with path.open("rb") as file:
                    os.fsync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            chain, started = rig.chain(turn, 16), time.perf_counter()
            daemon = Daemon(folder / "s", "256MiB", folder / "log", args=args, wait=False)
            while daemon.returncode is None:
                with contextlib.suppress(_native.DaemonError, BenchError):
                    rig.hit(chain)
                    break
                time.sleep(0.01)
            seconds.append(time.perf_counter() - started)
            if (found := rig.tier("disk")["blocks"]) != blocks:
                raise BenchError(f"the disk has {found} of {blocks} blocks")
    finally:
        daemon.stop()
    return seconds


def in_a_takeover(folder: Path, blocks: int, rounds: int) -> list[float]:
    """The longest of a stream of hits, in seconds. It fails if one misses or a block is lost."""
    dram, seconds = f"{blocks * _BLOCK_BYTES}B", []
    with contextlib.ExitStack() as daemons:
        old = daemons.enter_context(Daemon(folder / "s", dram, folder / "log"))
        rig = _fill(old, blocks)
        for turn in range(rounds):
            chain, hits = rig.chain(turn, 16), []
            new = Daemon(old.socket, dram, folder / f"log{turn}", args=["--takeover"], wait=False)
            daemons.enter_context(new)
            while old.returncode is None and new.returncode is None:
                hits.append(rig.hit(chain))
                time.sleep(0.001)
            seconds.append(max(*hits, rig.hit(chain)))
            status, old = new.status(), new
            if (status["pid"], status["tiers"]["dram"]["blocks"]) != (new.pid, blocks):
                raise BenchError(f"the takeover failed or lost blocks:\n{new.log_text()}")
    return seconds
