"""`make bench-tiers`. docs/benchmarks.md has the method."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benches.common import host, stats
from benches.common.errors import BenchError
from benches.common.sampling import Samples
from benches.micro.tiers import busy_host, interference, reads, restarts
from harness.native import NativeError
from harness.process import ProcessError

_EXPERIMENTS = ("disk", "valkey", "interference", "busy", "restart", "takeover")
_BLOCK_SIZES = (32 << 10, 256 << 10, 4 << 20)


def _show(what: str, estimate: stats.Estimate, unit: str, **target: float) -> None:
    interval = f"{estimate.value:.3g}{unit} ({estimate.low:.3g} to {estimate.high:.3g})"
    goal = "".join(f"; {k.replace('_', ' ')} {v:g}{unit}" for k, v in target.items())
    verdict = f": {stats.verdict(estimate, **target)}" if target else ""
    print(f"{what}: {interval}{goal}{verdict}", flush=True)


def _show_reads(tier: str, block_bytes: int, samples: Samples, at_least: float) -> None:
    (tool, ceiling), *others = ((arm, own["rate"]) for arm, own in samples.items())
    title = f"{tier}, {block_bytes >> 10} KiB"
    _show(f"{title}, {tool}", stats.median([rate / 1e9 for rate in ceiling]), " GB/s")
    for arm, rates in others:
        _show(f"{title}, {arm}", stats.paired_ratio(rates, ceiling), "x", at_least=at_least)


def _run(args: argparse.Namespace, experiment: str) -> None:
    @contextlib.contextmanager
    def folder() -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            yield Path(name)

    for size in _BLOCK_SIZES if experiment == "disk" else ():
        with folder() as own:
            _show_reads("disk", size, reads.disk(own, size, args.rounds, args.foyer), 0.85)
    for size in _BLOCK_SIZES if experiment == "valkey" else ():
        with folder() as own:
            _show_reads("Valkey", size, reads.valkey(own, size, args.rounds), 0.8)
    for tier in ("disk", "remote") if experiment == "interference" else ():
        with folder() as own:
            samples = interference.run(own, tier, args.rounds)
        ratio = stats.paired_ratio(samples["writing"]["seconds"], samples["idle"]["seconds"])
        _show(f"a DRAM hit beside {tier} writes", ratio, "x", at_most=1.05)
        rates = [rate / 1e9 for rate in samples["writing"]["write_rate"]]
        _show("those writes", stats.median(rates), " GB/s")
    if experiment == "busy":
        with folder() as own:
            samples = busy_host.run(own, args.rounds)
        idle = samples.pop("idle")["rate"]
        _show("disk writes on an idle host", stats.median([rate / 1e9 for rate in idle]), " GB/s")
        for arm, beside in samples.items():
            ratio = stats.paired_ratio(beside["rate"], idle)
            _show(f"disk writes beside {arm}", ratio, "x", at_least=0.4)
    if experiment == "restart":
        with folder() as own:
            seconds = restarts.after_a_kill(own, 1_000_000, args.rounds)
        _show("a restart with 1,000,000 blocks on disk", stats.median(seconds), " s", at_most=5)
    for blocks in (100_000, 1_000_000) if experiment == "takeover" else ():
        with folder() as own:
            seconds = restarts.in_a_takeover(own, blocks, args.rounds)
        _show(
            f"a takeover's pause with {blocks:,} blocks", stats.median(seconds), " s", at_most=0.5
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.micro.tiers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_EXPERIMENTS, default=_EXPERIMENTS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure; needs 8 GB")
    parser.add_argument("--foyer", type=Path, help="the program that benches/micro/foyer builds")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"Measured on {json.dumps(host.hardware())}\nMedians, with 95% intervals:")
    try:
        for experiment in args.only:
            _run(args, experiment)
    except (BenchError, NativeError, ProcessError, OSError) as error:
        print(f"tiers: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
