"""The published load test: each client sends its next request when its last has ended."""

import asyncio
import functools
import statistics
from collections.abc import Iterator

from benches.blowup import reference
from benches.blowup.client import Client
from benches.blowup.findings import Findings, Table, number, spread, token_cells
from benches.blowup.options import Options
from benches.blowup.records import Batch, Section
from benches.blowup.rounds import Round, Turn
from benches.blowup.target import HOLD

SETTINGS = ("load_seconds",)

_PAUSE_AFTER_FAILURE_S = 1


def plan(options: Options) -> Iterator[Round]:
    def run(turn: Turn) -> Iterator[Batch]:
        if turn.target.first_request is not None:
            yield turn.target.first_request
        for load in reference.LOADS:
            text = turn.prompts.text("load", reference.scaled(load.tokens, options.tokens))
            seconds = options.load_seconds or load.seconds
            drive = functools.partial(_closed_loop, text, load.concurrency, seconds)
            yield turn.target.measure(load.name, drive)

    yield Round("schedule", [arm for arm in options.arms if arm != HOLD], run)


async def _closed_loop(prompt: str, clients: int, seconds: float, client: Client) -> None:
    async def repeat() -> None:
        while client.now() < seconds:
            call = client.prepare(prompt, reference.OUTPUT_TOKENS)
            await client.send(call)
            if call.record.error:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

    await asyncio.gather(*(repeat() for _ in range(clients)))


def findings(section: Section) -> Findings:
    published = {load.name: " / ".join(map(number, load[4:])) for load in reference.LOADS}
    rows = []
    for case in section.cases:
        for batch in (batch for batch in section.batches if batch.case == case):
            totals = [request.total_ms / 1e3 for request in batch.served]
            ttfts = [request.ttft_ms / 1e3 for request in batch.served]
            rows.append(
                [
                    *(case, batch.arm, number(max(r.prompt_tokens for r in batch.requests))),
                    *(str(len(batch.requests)), str(batch.failed)),
                    *(number(statistics.fmean(s) if s else None) for s in (totals, ttfts)),
                    number(len(batch.served) / batch.seconds),
                    spread(ttfts),
                    token_cells([batch])[0],
                    published.get(case, "-"),
                ]
            )
    header = [
        "setting",
        "arm",
        "tokens",
        "requests",
        "failed",
        "mean s",
        "mean TTFT s",
        "requests/s",
    ]
    header += ["median TTFT s (range)", "computed", "published requests / s / TTFT / rate"]
    title = (
        "Closed loop (the published test sent waves of shorter prompts, and took its rate over "
        "the nominal time)"
    )
    return Findings([Table(title, header, rows)])
