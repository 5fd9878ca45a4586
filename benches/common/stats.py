"""Medians with 95% intervals, and verdicts that respect those intervals.

A median's interval comes from order statistics, as in `kvcache bench`. The two ratios at the end
are not medians of any sample and have no such exact interval, so theirs comes from resampling.
"""

import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["met", "missed", "unresolved"]

_RESAMPLES = 4000
_SEED = 0
# Even the full range of five samples holds their population's median less than 95% of the time.
SAMPLES_MIN = 6


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval, from `samples` observations."""

    value: float
    low: float
    high: float
    samples: int


def median(samples: Sequence[float]) -> Estimate:
    """The interval assumes nothing about the distribution of the samples."""
    ordered, outside = sorted(samples), _samples_outside_interval(len(samples))
    return Estimate(
        statistics.median(ordered), ordered[outside], ordered[-1 - outside], len(ordered)
    )


def _samples_outside_interval(count: int) -> int:
    """The largest `k` for which `count` fair coins give `k` heads or fewer with chance <= 2.5%."""
    tails = itertools.accumulate(math.comb(count, heads) for heads in range(count + 1))
    return max(0, next(heads for heads, tail in enumerate(tails) if tail * 40 > 2**count) - 1)


def paired_difference(a: Sequence[float], b: Sequence[float]) -> Estimate:
    """The median of `a[i] - b[i]`."""
    return median([x - y for x, y in zip(a, b, strict=True)])


def paired_ratio(a: Sequence[float], b: Sequence[float]) -> Estimate:
    """The median of `a[i] / b[i]`. Every `b[i]` must be positive."""
    if any(y <= 0 for y in b):
        raise ValueError("a paired ratio needs positive denominators")
    return median([x / y for x, y in zip(a, b, strict=True)])


def verdict(
    estimate: Estimate, *, at_most: float | None = None, at_least: float | None = None
) -> Verdict:
    """Met or missed only if the whole interval lies on that side of the target."""
    if at_most is None and at_least is None:
        raise ValueError("a verdict needs at_most or at_least")
    floor = float("-inf") if at_least is None else at_least
    ceiling = float("inf") if at_most is None else at_most
    if estimate.samples < SAMPLES_MIN:
        return "unresolved"
    if floor <= estimate.low and estimate.high <= ceiling:
        return "met"
    if estimate.high < floor or estimate.low > ceiling:
        return "missed"
    return "unresolved"


def ratio_of_medians(a: Sequence[float], b: Sequence[float]) -> Estimate:
    """`median(a) / median(b)`, resampling whole pairs.

    For samples that are themselves differences, where noise can make a single `b[i]` zero or
    negative. A resample whose denominator is not positive counts as an infinite ratio.
    """
    if len(a) != len(b):
        raise ValueError("the samples are not paired")

    def ratio(rows: Sequence[int]) -> float:
        below = statistics.median(b[i] for i in rows)
        return statistics.median(a[i] for i in rows) / below if below > 0 else float("inf")

    return _bootstrap(len(a), ratio)


def ratio_of_percentiles(
    a: Sequence[Sequence[float]], b: Sequence[Sequence[float]], percent: int
) -> Estimate:
    """The percentile of all of `a` divided by that of all of `b`, resampling pairs of rounds."""
    if len(a) != len(b):
        raise ValueError("the samples are not paired")

    def percentile(rounds: Sequence[Sequence[float]], rows: Sequence[int]) -> float:
        values = sorted(value for row in rows for value in rounds[row])
        return values[math.ceil(len(values) * percent / 100) - 1]

    return _bootstrap(len(a), lambda rows: percentile(a, rows) / percentile(b, rows))


def _bootstrap(count: int, statistic: Callable[[Sequence[int]], float]) -> Estimate:
    rows = range(count)
    rng = random.Random(_SEED)
    draws = sorted(statistic(rng.choices(rows, k=count)) for _ in range(_RESAMPLES))
    tail = _RESAMPLES // 40  # 2.5% on each side.
    return Estimate(statistic(rows), draws[tail], draws[-1 - tail], count)
