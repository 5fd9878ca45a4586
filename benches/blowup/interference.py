"""The time between tokens of running requests while others are admitted, warm or reloaded."""

import asyncio
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence

from benches.blowup.client import Call, Client
from benches.blowup.findings import Findings, Table, spread, token_cells
from benches.blowup.options import SPARE_TOKENS, Options
from benches.blowup.prompts import REUSED
from benches.blowup.records import Batch, Section
from benches.blowup.rounds import Round, Turn
from benches.blowup.target import ENGINE, HOLD, KVCACHE
from benches.common.errors import BenchError

SETTINGS = ()

_RUNNING = 4
_ADMITTED = 3
_WARM = "warm admissions"
_RELOADED = "reloaded admissions"
_WINDOW = "tokens_during_admissions"
_GAPS: dict[str, Callable[[list[float]], float]] = {"mean": statistics.fmean, "longest": max}


def plan(options: Options) -> Iterator[Round]:
    names = [REUSED, *(f"interference {i}" for i in range(_ADMITTED))]

    def run(turn: Turn, index: int) -> Iterator[Batch]:
        target = turn.target
        if target.server.pool_tokens() < len(names) * options.tokens:
            if index == 0:
                print(f"blowup: skipped, for lack of HBM for {len(names)} prompts", file=sys.stderr)
            return
        prompts = [turn.prompts.ids(name, options.tokens) for name in names]
        yield (priming := target.burst("priming", prompts, 1))
        if not all(request.cached_tokens for request in priming.requests):
            turn.wait_for_idle()
        drive = functools.partial(_admit_beside_running, prompts[0], prompts[1:])
        for case in (_WARM, _RELOADED) if index // 2 % 2 else (_RELOADED, _WARM):
            if case == _RELOADED:
                target.server.empty_hbm()
            yield target.measure(case, drive)

    arms = [arm for arm in options.arms if arm not in (ENGINE, HOLD)]
    for index in range(options.warm_rounds):
        yield Round(f"{index + 1}", arms, functools.partial(run, index=index))


async def _admit_beside_running(shared: list[int], others: list[list[int]], client: Client) -> None:
    running = [client.prepare(shared, SPARE_TOKENS) for _ in range(_RUNNING)]
    admitted = [client.prepare(prompt, 1) for prompt in others]
    streams = asyncio.gather(*map(client.send, running))
    for call in running:
        await call.streaming.wait()
    start = client.now()
    await asyncio.gather(*map(client.send, admitted))
    stop = client.now()
    # The requests run on for a while, since the round's other case may take longer and both are
    # compared over the same number of tokens.
    await asyncio.sleep(stop - start)
    for call in running:
        call.hang_up = True
    await streams
    if not any(record.error for record in client.records):
        client.gaps_ms, client.extra[_WINDOW] = token_gaps_ms(running, start, stop)


def token_gaps_ms(running: Sequence[Call], start: float, stop: float) -> tuple[list[float], int]:
    """The mean wait for each token after `start`, and how many such waits began before `stop`."""
    if any(
        call.progress[-1][0] < stop and call.progress[-1][1] >= call.max_tokens for call in running
    ):
        raise BenchError("the running requests ended before the others were admitted")
    waits = [
        [
            ((at - before) / (tokens - had) * 1e3, before < stop)
            for (before, had), (at, tokens) in itertools.pairwise(call.progress)
            if at > start
            for _ in range(tokens - had)
        ]
        for call in running
    ]
    steps = list(zip(*waits, strict=False))
    gaps = [statistics.fmean(gap for gap, _ in step) for step in steps]
    return gaps, sum(any(during for _, during in step) for step in steps)


def findings(section: Section) -> Findings:
    def gaps(arm: str, case: str, gap: str) -> dict[str, float]:
        """Takes as many tokens in both cases, or a slow load would dilute its own cost."""
        warm, reloaded = section.by_round(arm, _WARM), section.by_round(arm, _RELOADED)
        found = {}
        for name in (name for name in warm if name in reloaded):
            pair = {_WARM: warm[name], _RELOADED: reloaded[name]}
            wanted = max(int(batch.extra[_WINDOW]) for batch in pair.values())
            tokens = min(wanted, *(len(batch.gaps_ms) for batch in pair.values()))
            found[name] = _GAPS[gap](pair[case].gaps_ms[:tokens])
        return found

    rows = [
        [
            *(arm, case, str(len(batches))),
            *(spread(list(gaps(arm, case, gap).values())) for gap in _GAPS),
            *token_cells(batches),
        ]
        for arm in section.arms
        for case in (_WARM, _RELOADED)
        if (batches := section.select(arm, case))
    ]
    header = ["arm", "case", "batches", "mean gap, ms", "longest, ms", "computed", "HBM", "loaded"]
    title = f"{_RUNNING} running requests, while {_ADMITTED} are admitted: median batch (and range)"
    found = Findings([Table(title, header, rows)])
    for arm, gap in itertools.product(section.arms, _GAPS):
        name = f"{arm}: {gap} gap, reloaded / warm"
        target = 1.1 if (arm, gap) == (KVCACHE, "mean") else None
        found.ratio(name, gaps(arm, _RELOADED, gap), gaps(arm, _WARM, gap), at_most=target)
    found.check("kvcache: every prompt was reloaded", section.select(KVCACHE, _RELOADED), _reloaded)
    return found


def _reloaded(batch: Batch) -> bool:
    longest = max(request.prompt_tokens for request in batch.requests)
    return batch.tokens is not None and batch.tokens.all_loaded > (_ADMITTED + 0.5) * longest
