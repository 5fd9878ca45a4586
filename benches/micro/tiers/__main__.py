"""`make bench-tiers`. docs/benchmarks.md has the method."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benches.common import host, stats
from benches.common.errors import BenchError
from benches.common.sampling import Samples
from benches.micro.tiers import bucket, busy_host, compression, interference, reads, restarts
from harness.native import NativeError
from harness.process import ProcessError

_EXPERIMENTS: tuple[str, ...] = ("disk", "valkey", "interference", "busy", "restart", "takeover")
_EXPERIMENTS += ("ratio", "disk-modes", "valkey-modes", "s3", "s3-requests")
_BLOCK_SIZES = (32 << 10, 256 << 10, 4 << 20)
# The second is SmolLM2's block. The third is DeepSeek V3's, which is no multiple of 4 KiB.
_MODE_BLOCK_SIZES = (32 << 10, 360 << 10, 1_124_352)
_TIERS = {"disk": "disk", "valkey": "remote"}

_Folders = Callable[[], contextlib.AbstractContextManager[Path]]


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


def _show_modes(title: str, samples: Samples, ratios: dict[str, float]) -> None:
    before = samples.pop("baseline")["rate"]
    _show(f"{title}, baseline", stats.median([rate / 1e9 for rate in before]), " GB/s")
    for arm, own in samples.items():
        what = f"{title}, {arm} (stored at {ratios[arm]:.2f}x)"
        # No interval can show that two speeds are equal, so "no slower" allows 5%.
        target = {"at_least": 0.95} if arm == "default" else {}
        _show(what, stats.paired_ratio(own["rate"], before), "x", **target)


def _run_compression(args: argparse.Namespace, experiment: str, folder: _Folders) -> None:
    for name, tier in _TIERS.items():
        if experiment == "ratio":
            with folder() as own:
                for form, ratio in compression.ratios(own, tier).items():
                    print(f"{name}, compression of {form}: {ratio:.3f}x", flush=True)
        for size in _MODE_BLOCK_SIZES if experiment == f"{name}-modes" else ():
            with folder() as own:
                found = compression.reloads(own, tier, size, args.rounds, args.baseline)
            _show_modes(f"{name}, {size >> 10} KiB", *found)


def _run_bucket(args: argparse.Namespace, experiment: str, folder: _Folders) -> None:
    if experiment == "s3":
        with folder() as own:
            samples = bucket.speed(own, args.rounds)
        for download in bucket.DOWNLOADS:
            arms = (download, *(arm for arm in samples if arm not in bucket.DOWNLOADS))
            _show_reads("S3", bucket.BLOCK_BYTES, {arm: samples[arm] for arm in arms}, 0.8)
    if experiment == "s3-requests":
        with folder() as own:
            for what, counts in bucket.requests(own, args.rounds).items():
                median, span = stats.median(counts).value, f"{min(counts):g} to {max(counts):g}"
                print(f"S3, requests to {what}: {median:g} (all rounds: {span})", flush=True)


def _run(args: argparse.Namespace, experiment: str) -> None:
    @contextlib.contextmanager
    def folder() -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            yield Path(name)

    _run_compression(args, experiment, folder)
    _run_bucket(args, experiment, folder)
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
    parser.add_argument(
        "--baseline",
        type=Path,
        help="a folder with another build's kvcache_connector, whose daemon the modes of "
        "compression are compared with [default: today's daemon with compression off]",
    )
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "kvcache_connector").is_dir():
        parser.error(f"--baseline: {args.baseline} has no kvcache_connector")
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
