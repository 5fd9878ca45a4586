"""The time between tokens of running requests while others are admitted, warm or reloaded."""

import asyncio
import functools
import itertools
from collections.abc import Iterator, Sequence

from benches.blowup.client import Call, Client
from benches.blowup.findings import Findings, Table, spread, token_cells
from benches.blowup.options import SPARE_TOKENS, Options
from benches.blowup.records import Batch, Section
from benches.blowup.rounds import Round, Turn
from benches.blowup.target import ENGINE, HOLD, KVCACHE
from benches.errors import BenchError

SETTINGS = ()

_RUNNING = 4
_ADMITTED = 3
_WARM = "warm admissions"
_RELOADED = "reloaded admissions"
_GAPS = ("mean_gap_ms", "longest_gap_ms")


def plan(options: Options) -> Iterator[Round]:
    def play(turn: Turn, index: int) -> Iterator[Batch]:
        target = turn.target
        if target.server.pool_tokens() < (1 + _ADMITTED) * options.tokens:
            raise BenchError(f"interference needs room in HBM for {1 + _ADMITTED} prompts")
        prompts = [
            turn.prompts.ids(f"interference {i}", options.tokens) for i in range(1 + _ADMITTED)
        ]
        yield (priming := target.burst("priming", prompts, 1))
        if not all(request.cached_tokens for request in priming.requests):
            turn.settle()
        drive = functools.partial(_admit_beside_running, prompts[0], prompts[1:])
        for case in (_WARM, _RELOADED) if index // 2 % 2 else (_RELOADED, _WARM):
            if case == _RELOADED:
                target.server.empty_hbm()
            yield target.measure(case, drive)

    arms = [arm for arm in options.arms if arm not in (ENGINE, HOLD)]
    for index in range(options.warm_rounds):
        yield Round(f"{index + 1}", arms, functools.partial(play, index=index))


async def _admit_beside_running(shared: list[int], others: list[list[int]], client: Client) -> None:
    running = [client.prepare(shared, SPARE_TOKENS) for _ in range(_RUNNING)]
    admitted = [client.prepare(prompt, 1) for prompt in others]
    streams = asyncio.gather(*map(client.send, running))
    for call in running:
        await call.streaming.wait()
    start = client.now()
    await asyncio.gather(*map(client.send, admitted))
    stop = client.now()
    for call in running:
        call.hang_up = True
    await streams
    if not any(record.error for record in client.records):
        client.extra.update(zip(_GAPS, gaps_ms(running, start, stop), strict=True))


def gaps_ms(running: Sequence[Call], start: float, stop: float) -> tuple[float, float]:
    """The mean time per token, and the longest wait, among waits that overlap the period."""
    if any(
        call.progress[-1][0] < stop and call.progress[-1][1] >= call.max_tokens for call in running
    ):
        raise BenchError("the running requests ended before the others were admitted")
    waits = [
        (at - before, tokens - had)
        for call in running
        for (before, had), (at, tokens) in itertools.pairwise(call.progress)
        if at > start and before < stop
    ]
    seconds, tokens = zip(*waits, strict=True)
    return sum(seconds) / sum(tokens) * 1e3, max(seconds) * 1e3


def findings(section: Section) -> Findings:
    def gaps(arm: str, case: str, gap: str) -> dict[str, float]:
        return {name: batch.extra[gap] for name, batch in section.by_round(arm, case).items()}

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
        name = f"{arm}: {gap.removesuffix('_ms').replace('_', ' ')}, reloaded / warm"
        target = 1.1 if (arm, gap) == (KVCACHE, _GAPS[0]) else None
        found.ratio(name, gaps(arm, _RELOADED, gap), gaps(arm, _WARM, gap), at_most=target)
    found.check("kvcache: every prompt was reloaded", section.select(KVCACHE, _RELOADED), _reloaded)
    return found


def _reloaded(batch: Batch) -> bool:
    longest = max(request.prompt_tokens for request in batch.requests)
    return batch.tokens is not None and batch.tokens.all_loaded > (_ADMITTED + 0.5) * longest
