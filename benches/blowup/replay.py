"""A trace's requests, sent at their own times whether or not earlier ones have ended."""

import asyncio
import functools
import itertools
import statistics
from collections.abc import Iterator

from benches.blowup import trace
from benches.blowup.client import Client
from benches.blowup.findings import Findings, Table, number, percentile, token_cells
from benches.blowup.options import Options
from benches.blowup.prompts import Prompts
from benches.blowup.records import Batch, Section
from benches.blowup.rounds import Round, Turn
from benches.blowup.target import HOLD

SETTINGS = ("trace", "trace_requests", "trace_speed")


def plan(options: Options) -> Iterator[Round]:
    assert options.trace is not None
    entries = trace.read(options.trace, options.trace_requests)

    def run(turn: Turn) -> Iterator[Batch]:
        drive = functools.partial(send, entries, options.trace_speed, turn.prompts)
        yield turn.target.measure("replay", drive)

    yield Round("trace", [arm for arm in options.arms if arm != HOLD], run)


def prompt(entry: trace.Entry, prompts: Prompts) -> list[int]:
    blocks = (prompts.ids(f"trace {block}", trace.BLOCK_TOKENS) for block in entry.hash_ids)
    return list(itertools.chain.from_iterable(blocks))[: entry.input_length]


async def send(entries: list[trace.Entry], speed: float, prompts: Prompts, client: Client) -> None:
    sending, dues = [], []
    for entry in entries:
        call = client.prepare(prompt(entry, prompts), max(1, entry.output_length))
        dues.append((entry.timestamp - entries[0].timestamp) / 1e3 / speed)
        await asyncio.sleep(max(0, dues[-1] - client.now()))
        sending.append(asyncio.create_task(client.send(call)))
        # Yielding here sends the request before the next prompt is built.
        await asyncio.sleep(0)
    await asyncio.gather(*sending)
    lateness = (record.sent_s - due for record, due in zip(client.records, dues, strict=True))
    client.extra["latest_send_ms"] = max(lateness) * 1e3


def findings(section: Section) -> Findings:
    rows = []
    for batch in section.batches:
        ttfts = [request.ttft_ms for request in batch.served]
        rows.append(
            [
                *(batch.arm, str(len(batch.requests)), str(batch.failed)),
                number(statistics.fmean(ttfts) if ttfts else None),
                *(number(percentile(ttfts, share)) for share in (0.5, 0.95, 1)),
                *token_cells([batch]),
                number(batch.extra["latest_send_ms"]),
            ]
        )
    header = ["arm", "requests", "failed", "mean TTFT", "median", "p95", "longest"]
    header += ["computed", "HBM", "loaded", "latest send"]
    return Findings([Table("Trace replay: times in ms", header, rows)])
