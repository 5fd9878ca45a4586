"""The published schedule, whose DRAM arm skips the scenarios that warm its HBM arm."""

import statistics
from collections.abc import Iterator, Sequence

from benches.blowup import reference
from benches.blowup.findings import Findings, Plot, Table, number, spread
from benches.blowup.options import Options
from benches.blowup.records import Batch, Section
from benches.blowup.rounds import Round, Turn
from benches.blowup.target import ENGINE, HOLD, UNNAMED

SETTINGS = ()

_LAST = reference.SCENARIOS[-1]
_BATCHES = 2
_CONTINUED = "true_100k"
"""The same prompt, made longer. Both arms have now seen the same part of it."""
_SKEWED = "true_100k_skewed"
"""A new prompt. Each arm has seen as much of it as it had of the last published scenario's."""
_LEAD_IN = "lead_in"
_BLOWUPS = (_LAST.name, _SKEWED, _CONTINUED)


def plan(options: Options) -> Iterator[Round]:
    def run(turn: Turn) -> Iterator[Batch]:
        hbm_arm = _is_hbm_arm(turn.target.arm)

        def send(case: str, prompt: str, tokens: int, at_once: int, output: int) -> Batch:
            text = turn.prompts.text(prompt, reference.scaled(tokens, options.tokens))
            return turn.target.burst(case, [text] * at_once, output)

        first = reference.SCENARIOS[0].tokens
        for _ in range(reference.HBM_WARM_UPS if hbm_arm else reference.DRAM_WARM_UPS):
            yield send("warm_up", "published", first, 1, reference.WARM_UP_OUTPUT_TOKENS)
        output, full = reference.OUTPUT_TOKENS, reference.NOMINAL_TOKENS
        for scenario in reference.SCENARIOS:
            published = scenario.hbm if hbm_arm else scenario.dram
            for _ in range(published.batches if published else 0):
                yield send(
                    scenario.name, "published", scenario.tokens, scenario.concurrency, output
                )
        for _ in range(_BATCHES):
            yield send(_CONTINUED, "published", full, _LAST.concurrency, output)
        seen = full if hbm_arm else full * reference.SCENARIOS[-2].tokens // _LAST.tokens
        yield send(_LEAD_IN, "skewed", seen, 1, 1)
        for _ in range(_BATCHES):
            yield send(_SKEWED, "skewed", full, _LAST.concurrency, output)

    yield Round("schedule", [arm for arm in options.arms if arm != HOLD], run)


def findings(section: Section) -> Findings:
    found = Findings([_decomposition(section, arm) for arm in section.arms])
    if rows := list(_blowup_rows(section)):
        header = ["scenario", "DRAM arm", "HBM, ms", "DRAM, ms", "ratio", "last batch's ratio"]
        found.tables.append(Table("The blowup: mean prefill, in one run", header, rows))
    series = {
        arm: {
            f"{case}\nbatch {index + 1}": [request.prefill_ms for request in batch.served]
            for case in _BLOWUPS
            for index, batch in enumerate(section.select(arm, case))
        }
        for arm in section.arms
    }
    found.plots.append(Plot("The published schedule, batch by batch", "prefill, ms", series))
    return found


def _is_hbm_arm(arm: str) -> bool:
    return arm in (ENGINE, UNNAMED)


def _decomposition(section: Section, arm: str) -> Table:
    published = {s.name: s.hbm if _is_hbm_arm(arm) else s.dram for s in reference.SCENARIOS}
    rows = []
    for case in [*published, _CONTINUED, _SKEWED]:
        batches = section.select(arm, case)
        if not (served := [request for batch in batches for request in batch.served]):
            continue
        phases = [
            (r.serialize_ms, r.http_ms, r.prefill_ms, r.decode_ms, r.total_ms) for r in served
        ]
        means = [statistics.fmean(column) for column in zip(*phases, strict=True)]
        theirs = published.get(case)
        rows.append(
            [
                case,
                number(served[0].prompt_tokens),
                *map(number, means),
                f"{(means[0] + means[1]) / means[4]:.0%}",
                spread([request.prefill_ms for request in served]),
                " / ".join(number(b.tokens.computed if b.tokens else None) for b in batches),
                " / ".join(map(number, theirs[1:])) if theirs else "-",
            ]
        )
    header = ["scenario", "tokens", "serialize", "HTTP", "prefill", "decode", "total", "CPU"]
    header += ["median prefill (range)", "computed (cold) tokens by batch"]
    header += ["published HTTP / prefill / decode / total"]
    kind = "HBM" if _is_hbm_arm(arm) else "DRAM"
    return Table(f"{kind} arm, {arm}: means in ms", header, rows)


def _blowup_rows(section: Section) -> Iterator[list[str]]:
    for case in _BLOWUPS:
        hbm = section.select(ENGINE, case)
        for arm in section.arms:
            dram = section.select(arm, case)
            whole = min(len(hbm), len(dram)) >= _BATCHES and not any(b.failed for b in hbm + dram)
            if whole and not _is_hbm_arm(arm):
                last = _mean_prefill(dram[-1:]) / _mean_prefill(hbm[-1:])
                yield [
                    case,
                    arm,
                    *_compare(_mean_prefill(hbm), _mean_prefill(dram)),
                    f"{last:.2f}x",
                ]
        if case == _LAST.name and hbm and _LAST.hbm and _LAST.dram:
            yield [case, "(published)", *_compare(_LAST.hbm.prefill, _LAST.dram.prefill), "-"]


def _compare(hbm: float, dram: float) -> list[str]:
    return [number(hbm), number(dram), f"{dram / hbm:.2f}x"]


def _mean_prefill(batches: Sequence[Batch]) -> float:
    return statistics.fmean(request.prefill_ms for batch in batches for request in batch.served)
