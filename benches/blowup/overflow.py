"""Distinct prompts, asked in a cycle, with a working set that outgrows HBM and then DRAM."""

import functools
import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from benches.blowup import reference
from benches.blowup.findings import Findings, Plot, case_table
from benches.blowup.options import Options
from benches.blowup.records import ABANDONED, Batch, Section
from benches.blowup.rounds import Round, Turn
from benches.blowup.target import ENGINE, HOLD, KVCACHE, LMCACHE, Target

SETTINGS = ()

_TARGET_FACTOR = 4
_PAST_DRAM = "past DRAM"
_PAST_DRAM_FACTOR = 1.2
_PRIMING = "priming"
# The output is short. The engine has room for few prompts, so each request would otherwise queue
# behind the decoding of the others.
_OUTPUT_TOKENS = 2


def plan(options: Options) -> Iterator[Round]:
    seen: WeakKeyDictionary[Target, int] = WeakKeyDictionary()

    def run(turn: Turn, factor: float | None) -> Iterator[Batch]:
        target, facts = turn.target, turn.facts
        # The first arm's cache size sets the working set for all arms, so that they get the same
        # prompts.
        pool = facts.setdefault("pool_tokens", target.server.pool_tokens())
        if factor is None:
            count = math.ceil(_PAST_DRAM_FACTOR * facts["dram_tokens"] / options.tokens)
        else:
            count = max(1, round(factor * pool / options.tokens))

        def ask(case: str, start: int, output: int) -> Batch:
            ids = [turn.prompts.ids(f"overflow {i}", options.tokens) for i in range(start, count)]
            return target.burst(case, ids, output)

        # Only the new prompts are sent. After the last pass over the smaller set, that leaves every
        # cache as a whole pass over this set would.
        if seen.get(target, 0) < count:
            yield ask(_PRIMING, seen.get(target, 0), 1)
            seen[target] = count
            turn.wait_for_idle()
        batch = ask(_case(factor), 0, _OUTPUT_TOKENS)
        batch.extra["working_set"] = count * options.tokens / pool
        yield batch

    tiers = [arm for arm in options.arms if arm != HOLD]
    # With no connector, a pass takes minutes of recomputing. So that arm runs enough rounds for an
    # interval only at the size that has a target.
    for factor in options.overflow:
        slow_rounds = options.overflow_passes if factor == _TARGET_FACTOR else 1
        for index in range(max(slow_rounds, options.warm_rounds)):
            arms = [arm for arm in tiers if arm != ENGINE or factor < 1 or index < slow_rounds]
            name = f"{_case(factor)} {index + 1}"
            yield Round(name, arms, functools.partial(run, factor=factor))
    if options.past_dram:
        yield Round(_PAST_DRAM, tiers, functools.partial(run, factor=None))


def findings(section: Section) -> Findings:
    passes = [batch for batch in section.batches if batch.case not in (_PRIMING, ABANDONED)]
    sizes = {batch.case: batch.extra["working_set"] for batch in passes}
    cases, ttfts = sorted(sizes, key=sizes.__getitem__), section.ttfts_ms
    found = Findings([case_table(section, cases)])
    # Recomputing grows with the square of the length, and the target is for 100,000 tokens.
    long_enough = section.settings["tokens"] >= reference.NOMINAL_TOKENS
    for case in cases:
        ours = ttfts(KVCACHE, case)
        binds = case == _case(_TARGET_FACTOR) and long_enough
        speedup = f"{case}: engine / kvcache"
        found.ratio(speedup, ttfts(ENGINE, case), ours, at_least=20 if binds else None)
        reloads = any(b.tokens and b.tokens.all_loaded for b in section.select(LMCACHE, case))
        against = f"{case}: kvcache / lmcache"
        found.ratio(against, ours, ttfts(LMCACHE, case), at_most=1 if reloads else None)
    marks = {"HBM full": 1.0}
    if _PAST_DRAM in sizes:
        marks["DRAM full"] = section.facts["dram_tokens"] / section.facts["pool_tokens"]

    # The plot shows time per request, since the time to first token would grow with the queue
    # wherever the KV is.
    def per_request_ms(arm: str, case: str) -> list[float]:
        return [b.seconds * 1e3 / len(b.requests) for b in section.by_round(arm, case).values()]

    series = {arm: {sizes[c]: per_request_ms(arm, c) for c in cases} for arm in section.arms}
    x_label, y_label = "working set / the engine's pool", "a pass's time for each request, ms"
    found.plots.append(Plot("Distinct prompts", y_label, series, x_label, marks))
    return found


def _case(factor: float | None) -> str:
    return _PAST_DRAM if factor is None else f"{factor:g}x"
