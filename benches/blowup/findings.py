"""What an experiment found, in a form that both the terminal and the HTML report can show."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benches.blowup.records import Batch, Section
from benches.common import stats
from benches.common.report import Figure


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    detail: bool = False
    """Whether the table is left out of the terminal, and collapsed in the HTML report."""


@dataclass(frozen=True)
class Check:
    """A count that must be exact, so it needs no interval."""

    name: str
    held: int
    of: int

    @property
    def verdict(self) -> stats.Verdict:
        return "met" if self.held == self.of else "missed"


@dataclass(frozen=True)
class Plot:
    """Samples by series and position, drawn as medians with their range on a log axis."""

    title: str
    y_label: str
    series: Mapping[str, Mapping[str, Sequence[float]] | Mapping[float, Sequence[float]]]
    x_label: str | None = None
    """With this label the positions are numbers, joined by lines. Without it they are names."""
    marks: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Findings:
    tables: list[Table] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)

    def ratio(
        self,
        name: str,
        above: Mapping[str, float],
        below: Mapping[str, float],
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """Adds the median of `above / below` over the rounds that are in both, if there are any."""
        if rounds := [round_ for round_ in above if round_ in below]:
            estimate = stats.paired_ratio([above[r] for r in rounds], [below[r] for r in rounds])
            self.figures.append(Figure(name, estimate, "x", at_most, at_least))

    def check(self, name: str, batches: Sequence[Batch], holds: Callable[[Batch], bool]) -> None:
        if batches := [batch for batch in batches if not batch.failed]:
            self.checks.append(Check(name, sum(map(holds, batches)), len(batches)))


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    if len(values) < 2:
        return number(values[0] if values else None)
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else None


def token_cells(batches: Sequence[Batch]) -> list[str]:
    """The median batch's tokens: computed, hit in HBM, loaded."""
    counts = [(t.computed, t.hbm, t.all_loaded) for batch in batches if (t := batch.tokens)]
    return [number(statistics.median(column)) for column in zip(*counts, strict=True)] or ["-"] * 3


def case_table(section: Section, cases: Sequence[str]) -> Table:
    header = ["case", "arm", "batches", "requests", "mean TTFT, ms"]
    header += ["computed", "HBM", "loaded", "failed"]
    rows = [
        [
            case,
            arm,
            str(len(batches)),
            str(len(batches[0].requests)),
            spread([batch.mean_ttft_ms for batch in batches if batch.served]),
            *token_cells(batches),
            str(sum(batch.failed for batch in batches)),
        ]
        for case in cases
        for arm in section.arms
        if (batches := section.select(arm, case))
    ]
    return Table("Median batch (and range); requests and tokens are a batch's", header, rows)


def batch_table(section: Section) -> Table:
    phases = ["serialize", "HTTP", "prefill", "decode"]
    header = ["round", "arm", "case", "requests", "failed", *phases, "computed", "HBM", "loaded"]
    title = "Every batch: the median request (and range) in ms, and the batch's tokens"
    return Table(title, [*header, "client CPU"], list(_batch_rows(section)), detail=True)


def _batch_rows(section: Section) -> Iterator[list[str]]:
    for batch in section.batches:
        times = [(r.serialize_ms, r.http_ms, r.prefill_ms, r.decode_ms) for r in batch.served]
        yield [
            *(batch.round, batch.arm, batch.case, str(len(batch.requests)), str(batch.failed)),
            *([spread(column) for column in zip(*times, strict=True)] or ["-"] * 4),
            *token_cells([batch]),
            f"{batch.client_cpu_s / batch.seconds:.0%}",
        ]
