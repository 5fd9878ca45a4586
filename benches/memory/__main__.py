"""Measures the daemon's memory under the chart's limit, and fails if the kernel kills it."""

import argparse
import os
import sys
import time
from pathlib import Path

from benches.common import host
from benches.common.errors import BenchError
from benches.memory.cases import CASES, MIB
from benches.memory.measure import Peak, measure

_ROW = "{:<34}{:>12}{:>12}{:>13}{:>13}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.memory", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE",
                        help=f"some of: {', '.join(CASES)}")  # fmt: skip
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("/var/tmp"),
        help="a folder with 10 GiB free, on a disk and not a tmpfs (default: %(default)s)",
    )
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("only root can create a memory cgroup")
    if not options.folder.is_dir():
        parser.error(f"--folder: {options.folder} is not a folder")
    hardware, failures = host.hardware(), 0
    print(f"Memory beside the pool, measured on {hardware['cores']} cores of {hardware['cpu']}")
    print(_ROW.format("case", "allowed", "peak", "DRAM blocks", "disk blocks"), flush=True)
    for name in options.only:
        started = time.monotonic()
        try:
            peaks = measure(CASES[name], options.folder)
        except BenchError as error:
            print(f"{name}: FAILED: {error}", flush=True)
            failures += 1
            continue
        print(_row(name, peaks[0]), f"  in {time.monotonic() - started:.0f} s", flush=True)
        for peak in peaks[1:]:
            print(_row(f"{name}, restarted", peak), flush=True)
    return 1 if failures else 0


def _row(name: str, peak: Peak) -> str:
    sizes = (f"{size / MIB:.0f} MiB" for size in (peak.allowed_bytes, peak.needed_bytes))
    blocks = (peak.tiers.get(tier, {}).get("blocks", "-") for tier in ("dram", "disk"))
    return _ROW.format(name, *sizes, *blocks)


if __name__ == "__main__":
    sys.exit(main())
