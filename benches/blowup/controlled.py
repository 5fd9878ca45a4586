"""32 identical prompts: cold, warm in HBM, and only in DRAM. All arms have the same GPU memory."""

import functools
from collections.abc import Iterator

from benches.blowup.findings import Findings, Plot, case_table
from benches.blowup.options import Options
from benches.blowup.prompts import REUSED
from benches.blowup.records import Batch, Section
from benches.blowup.rounds import Round, Turn
from benches.blowup.target import ENGINE, HBM, HOLD, KVCACHE, LMCACHE

SETTINGS = ()

_BURST = 32
# The output is short, since decoding would slow the later requests of every batch alike, and so
# pull each ratio towards 1.
_OUTPUT_TOKENS = 2

_COLD = "cold"
_WARM = "warm in HBM"
_DRAM = "only in DRAM"
"""The prompt was served, and then dropped from HBM. An engine with no connector recomputes it."""
_SINGLE = "one cold request"
_PRIMING = "priming"


def plan(options: Options) -> Iterator[Round]:
    def burst(turn: Turn, case: str, prompt: str, count: int = _BURST) -> Batch:
        ids = turn.prompts.ids(prompt, options.tokens)
        return turn.target.burst(case, [ids] * count, _OUTPUT_TOKENS)

    def cold(turn: Turn, index: int) -> Iterator[Batch]:
        prompt = f"controlled {index}" if index else REUSED
        steps = [(_COLD, prompt, _BURST)]
        if turn.target.arm == KVCACHE:
            steps.insert(index % 2, (_SINGLE, f"{prompt} single", 1))
        for step in steps:
            yield burst(turn, *step)
            turn.wait_for_idle()
        yield burst(turn, _WARM, prompt)
        if turn.target.arm == ENGINE:
            turn.target.server.empty_hbm()
            yield burst(turn, _DRAM, prompt)

    def warm(turn: Turn, index: int) -> Iterator[Batch]:
        yield (priming := burst(turn, _PRIMING, REUSED, 1))
        if not priming.failed and not priming.served[0].cached_tokens:
            turn.wait_for_idle()
        # The order of the cases changes every second round, since that of the arms changes with
        # every round.
        for case in (_WARM, _DRAM) if index // 2 % 2 else (_DRAM, _WARM):
            if case == _DRAM:
                if turn.target.arm == ENGINE:
                    continue
                turn.target.server.empty_hbm()
            yield burst(turn, case, REUSED)

    # Only kvcache's cold bursts have a target, so the other arms run in just one cold round. That
    # round comes last, so that its prompt is still cached for the warm rounds.
    for index in reversed(range(options.rounds)):
        arms = [arm for arm in options.arms if index == 0 or arm in (KVCACHE, HOLD)]
        yield Round(f"cold {index + 1}", arms, functools.partial(cold, index=index))
    arms = [arm for arm in options.arms if arm != HOLD]
    for index in range(options.warm_rounds):
        yield Round(f"warm {index + 1}", arms, functools.partial(warm, index=index))


def findings(section: Section) -> Findings:
    ttfts, cases = section.ttfts_ms, (_COLD, _WARM, _DRAM)
    found = Findings([case_table(section, (_SINGLE, *cases))])
    warm, reloaded = ttfts(KVCACHE, _WARM), ttfts(KVCACHE, _DRAM)
    for arm in section.arms:
        target = {"at_most": 1.05} if arm == KVCACHE else {}
        found.ratio(f"{arm}: {_DRAM} / {_WARM}", ttfts(arm, _DRAM), ttfts(arm, _WARM), **target)
    for arm in section.arms:
        if arm not in (ENGINE, HOLD):
            target = {"at_most": 1.03} if arm == KVCACHE else {}
            found.ratio(
                f"{_WARM}: {arm} / engine", ttfts(arm, _WARM), ttfts(ENGINE, _WARM), **target
            )
    found.ratio(f"{_DRAM}: kvcache / lmcache", reloaded, ttfts(LMCACHE, _DRAM), at_most=1)
    found.ratio(f"{_DRAM}: {HBM} / kvcache", ttfts(HBM, _DRAM), reloaded)

    single = ttfts(KVCACHE, _SINGLE)
    floor = {name: single[name] + warm[name] for name in single if name in warm}
    cold = ttfts(KVCACHE, _COLD)
    found.ratio("kvcache: cold / (one cold request + warm)", cold, floor, at_most=1.1)
    found.ratio(f"{HOLD}: cold / the same", ttfts(HOLD, _COLD), floor, at_most=1.1)
    found.ratio("cold: followers held / not held", ttfts(HOLD, _COLD), cold)
    found.ratio("cold: kvcache / engine", cold, ttfts(ENGINE, _COLD))
    found.ratio(f"engine: cold / {_WARM}", ttfts(ENGINE, _COLD), ttfts(ENGINE, _WARM))

    def with_bytes(case: str) -> list[Batch]:
        return [b for b in section.select(KVCACHE, case) if b.loaded_bytes is not None]

    found.check(f"kvcache, {_WARM}: no bytes loaded", with_bytes(_WARM), _moved_nothing)
    moved_once = functools.partial(_moved_once, section.settings.get("kv_bytes_per_token", 0))
    found.check(f"kvcache, {_DRAM}: the prefix's bytes moved once", with_bytes(_DRAM), moved_once)

    series = {arm: {c: list(ttfts(arm, c).values()) for c in cases} for arm in section.arms}
    found.plots.append(Plot("32 identical prompts", "mean time to first token, ms", series))
    return found


def _moved_nothing(batch: Batch) -> bool:
    return batch.loaded_bytes == 0 and all(request.cached_tokens for request in batch.requests)


def _moved_once(bytes_per_token: int, batch: Batch) -> bool:
    prefixes = {request.cached_tokens or 0 for request in batch.requests}
    return len(prefixes) == 1 and 0 < prefixes.pop() * bytes_per_token == batch.loaded_bytes
