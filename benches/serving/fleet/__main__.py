"""Four real engines on four daemons and one store, against one engine with a pool of that size.

Conversations' turns go to random engines. The store holds half of the open conversations.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benches.common import flags, host, report
from benches.common.errors import BenchError
from benches.serving.fleet import measure
from benches.serving.fleet.arms import ARMS, BLOCK_BYTES, BLOCK_TOKENS, FLEET_DRAM_BYTES, SHAPE
from benches.serving.fleet.traffic import Traffic, conversations
from harness.engine import EngineError
from harness.process import ProcessError

_POINTS_BEHIND_MAX = 3
_MIB = 1 << 20


def describe(traffic: Traffic, outcomes: Mapping[str, measure.Outcome]) -> str:
    counted = traffic.turns[traffic.warm_up :]
    repeated = sum(turn.repeated_tokens // BLOCK_TOKENS * BLOCK_TOKENS for turn in counted)
    singles = [name for name in outcomes if name.startswith("one-")]
    rows = [
        ["arm", "tokens hit", "held", "turns/s", *(f"points against {name}" for name in singles)]
    ]
    for name, own in outcomes.items():
        gaps = [own.hit_percent - outcomes[single].hit_percent for single in singles]
        verdicts = [
            f"{gap:+.1f}, {'met' if gap >= -_POINTS_BEHIND_MAX else 'missed'}" for gap in gaps
        ]
        figures = [f"{own.hit_percent:.1f}%", f"{own.stored_bytes / _MIB:.1f} MiB"]
        figures.append(f"{own.turns_per_second:.0f}")
        rows.append([name, *figures, *(["-"] * len(gaps) if name in singles else verdicts)])
    return (
        f"The working set is {traffic.working_set_tokens * SHAPE.kv_bytes_per_token / _MIB:.1f} "
        f"MiB, and the store's size {measure.store_blocks(traffic) * BLOCK_BYTES / _MIB:.1f} MiB.\n"
        f"Each engine's own cache is {measure.ENGINE_CACHE_BYTES / _MIB:.1f} MiB, and each pool of "
        f"the fleet {FLEET_DRAM_BYTES / _MIB:.1f} MiB.\nA cache without a limit would hit "
        f"{100 * repeated / sum(len(turn.prompt) for turn in counted):.1f}% (modelled).\n"
        f"The target is at most {_POINTS_BEHIND_MAX} points behind.\n\n{report.columns(rows)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.serving.fleet", description=__doc__)
    count = flags.number(int, 16, 100_000)
    parser.add_argument("--conversations", type=count, default=128, help="(default: 128)")
    parser.add_argument("--requests", type=count, default=1500, help="in each arm (default: 1500)")
    rate = flags.number(float, 0.1, 1000)
    parser.add_argument("--rate", type=rate, default=math.inf, help="the most turns a second")
    parser.add_argument("--seed", type=int, default=0, help="of the traffic (default: 0)")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    options = parser.parse_args()
    traffic = conversations(options.conversations, options.requests, options.seed)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="kvcache-bench-") as scratch,
            measure.start_fleet(Path(scratch), options.rate) as fleet,
        ):
            outcomes = measure.compare(fleet, traffic, options.arms)
    except (BenchError, EngineError, ProcessError) as error:
        sys.exit(f"fleet: {error}")
    hardware = host.hardware()
    print(f"Measured on {hardware['cores']} cores of {hardware['cpu']}\n")
    print(describe(traffic, outcomes))


if __name__ == "__main__":
    main()
