"""Hits in DRAM while a lower tier has a backlog to write, against hits while it has none."""

import contextlib
import statistics
import time
from pathlib import Path

from benches.common.errors import BenchError
from benches.common.sampling import Sample, Samples, alternate
from benches.micro.tiers.driver import Driver
from harness.daemon import Daemon
from harness.stores import Valkey

_BLOCK_BYTES = 256 << 10
_BACKLOG_BLOCKS = 6144
_HIT_BLOCKS = 720
"""180 MiB, as in the reload benchmark."""
_HITS = 9
# Writes to a remote store wait for loads, so back-to-back hits would leave little to measure.
_PAUSE_S = 0.02


def run(folder: Path, tier: str, rounds: int) -> Samples:
    with contextlib.ExitStack() as stack:
        args = ["--disk", str(folder / "disk"), "--disk-size=2GiB"]
        if tier == "remote":
            limits = ["--maxmemory", "2gb", "--maxmemory-policy", "allkeys-lru"]
            args = ["--remote", stack.enter_context(Valkey(folder, limits)).url]
        daemon = Daemon(folder / "s", "4GiB", folder / "log", args=[*args, "--policy=lru"])
        driver = Driver(stack.enter_context(daemon), _BLOCK_BYTES, _BACKLOG_BLOCKS)
        hit = driver.chain(0, _HIT_BLOCKS)
        driver.store(hit)

        def measure(arm: str, turn: int) -> Sample:
            driver.wait_for_writes(tier)
            driver.hit(hit)
            if arm == "writing":
                driver.store(driver.chain(turn + 1))
            before, started, seconds = driver.tier(tier)["stored_bytes"], time.monotonic(), []
            for _ in range(_HITS):
                time.sleep(_PAUSE_S)
                seconds.append(driver.hit(hit))
            after = driver.tier(tier)
            written, left = after["stored_bytes"] - before, after["queued_blocks"]
            if arm == "writing" and not (written and left):
                raise BenchError(
                    f"{written} bytes were written during the hits, and {left} blocks wait"
                )
            rate = written / (time.monotonic() - started)
            return {"seconds": statistics.median(seconds), "write_rate": rate}

        return alternate(f"hits beside {tier} writes", ["idle", "writing"], rounds, measure)
