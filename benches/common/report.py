"""Figures, and the table that shows them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from benches.common import stats

HEADER = ("figure", "median", "95% interval", "n", "basis", "target", "verdict")
_DECIMALS = {"x": 3, "ms": 2, "tokens/s": 0, "MiB": 2, "%": 2}
_BASIS = "measured"


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    estimate: stats.Estimate
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def verdict(self) -> stats.Verdict | None:
        if self.at_most is None and self.at_least is None:
            return None
        return stats.verdict(self.estimate, at_most=self.at_most, at_least=self.at_least)

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "basis": _BASIS, "verdict": self.verdict}


def table(figures: Mapping[str, Sequence[Figure]]) -> str:
    rows = [(name, *cells(figure)) for name, group in figures.items() for figure in group]
    return columns([("experiment", *HEADER), *rows])


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def cells(figure: Figure) -> tuple[str, ...]:
    estimate, decimals = figure.estimate, _DECIMALS[figure.unit]
    bounds = ((">=", figure.at_least), ("<=", figure.at_most))
    interval = f"{estimate.low:.{decimals}f} to {estimate.high:.{decimals}f}"
    return (
        figure.name,
        f"{estimate.value:.{decimals}f} {figure.unit}",
        interval if estimate.samples >= stats.SAMPLES_MIN else "-",
        str(estimate.samples),
        _BASIS,
        ", ".join(f"{sign} {bound:g} {figure.unit}" for sign, bound in bounds if bound is not None),
        figure.verdict or "",
    )
