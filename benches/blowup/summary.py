"""Turns recorded sections into what is reported, and prints it for a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benches.blowup.experiments import FINDINGS
from benches.blowup.findings import Findings, Plot, Table, batch_table
from benches.blowup.records import Section
from benches.common import report

_STAND_IN = (
    "This ran without a GPU: vLLM's CPU pool stands in for HBM, so both tiers are the same DRAM. "
    "Ratios carry over to a GPU only in kind."
)
_CAUSES_SHOWN = 5


@dataclass(frozen=True)
class Summary:
    title: str
    notes: list[str]
    method: list[str]
    tables: list[Table]
    plots: list[Plot]


def summarize(sections: Sequence[Section]) -> list[Summary]:
    return [_summarize(section) for section in sections if section.batches or section.timings_ms]


def _summarize(section: Section) -> Summary:
    found = FINDINGS[section.experiment](section)
    tables = [*found.tables, _figure_table(found), _failure_table(section), batch_table(section)]
    method = [f"{name}: {value}" for name, value in section.settings.items() if value]
    method += [f"command: {command}" for command in section.commands]
    plots = [plot for plot in found.plots if any(any(s.values()) for s in plot.series.values())]
    title = f"{section.model}: {section.experiment}"
    return Summary(title, list(_notes(section)), method, [t for t in tables if t.rows], plots)


def _notes(section: Section) -> Iterator[str]:
    settings = section.settings
    where = f"{settings['cores']} cores of {settings['cpu']}"
    if "urls" in settings:
        yield f"Measured from {where}, on servers whose hardware and settings are not known here."
    else:
        yield f"Measured on {', '.join([*settings.get('gpus', ()), where])}."
    if not section.batches:
        return
    requests = sum(len(batch.requests) for batch in section.batches)
    failed = sum(batch.failed for batch in section.batches)
    busiest = max(batch.client_cpu_s / batch.seconds for batch in section.batches)
    yield (
        f'"100k" is {settings["tokens"]:,} tokens. {failed:,} of {requests:,} requests failed. '
        f"In its busiest batch the client used {busiest:.0%} of one core."
    )
    if settings.get("platform") == "cpu":
        yield _STAND_IN
    if "arms_not_alternated" in section.facts:
        yield "The arms did not fit in memory together, so they ran one after another."
    if section.cut_short:
        yield "Unfinished: run the command again with this folder as --out."


def _figure_table(found: Findings) -> Table:
    rows = [report.cells(figure) for figure in found.figures]
    for check in found.checks:
        held = f"{check.held} of {check.of}"
        rows.append((check.name, held, "", str(check.of), "measured", "all", check.verdict))
    return Table("Ratios, paired by round", report.HEADER, rows)


def _failure_table(section: Section) -> Table:
    causes = Counter((b.arm, r.error) for b in section.batches for r in b.requests if r.error)
    rows = [[arm, str(count), cause] for (arm, cause), count in causes.most_common(_CAUSES_SHOWN)]
    return Table("The commonest failures", ["arm", "requests", "cause"], rows)


def as_text(summaries: Sequence[Summary]) -> str:
    parts = []
    for summary in summaries:
        parts.append("\n".join(map(_printable, [f"== {summary.title} ==", *summary.notes])))
        for table in (table for table in summary.tables if not table.detail):
            rows = [[*map(_printable, row)] for row in (table.header, *table.rows)]
            parts.append(f"{table.title}\n{report.columns(rows)}")
    return "\n\n".join(parts)


def _printable(text: str) -> str:
    """Keeps control characters in a server's error message from reaching the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
