"""A streaming client that stays out of the timings.

Bodies are serialized before a burst starts, and streams are parsed after they end.
"""

import asyncio
import contextlib
import time
import uuid
import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
import msgspec

from benches.blowup.records import Request

Prompt = str | list[int]

# The timeout is long, since on a CPU a request can wait behind 31 cold prefills.
_SILENCE_S = 4 * 3600
_ERROR_CHARACTERS = 300

# aiohttp advises sending a large body in pieces, but that would let the requests of a burst change
# order.
warnings.filterwarnings("ignore", "Sending a large body directly", ResourceWarning)


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class Event(msgspec.Struct):
    choices: list[msgspec.Raw] = msgspec.field(default_factory=list)
    usage: _Usage | None = None
    error: object = None


decode_event = msgspec.json.Decoder(Event).decode


@dataclass
class Call:
    record: Request
    body: bytes
    max_tokens: int
    streaming: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the stream has begun, or the request has failed."""
    hang_up: bool = False
    """Set to end the stream after its next token."""
    progress: list[tuple[float, int]] = field(default_factory=list)
    """Seconds since the start of the batch, and the tokens received by then."""


class Client:
    """Serves one batch, and keeps a record of every request that it was given."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session, self._url, self._model = session, url, model
        self._start = time.perf_counter()
        self.records: list[Request] = []
        self.extra: dict[str, float] = {}
        self.gaps_ms: list[float] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, url: str, model: str) -> AsyncIterator["Client"]:
        # Each request gets a new connection, since a reused one races with the server's idle
        # timeout.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_connect=60, sock_read=_SILENCE_S)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            yield cls(session, url, model)

    def now(self) -> float:
        return time.perf_counter() - self._start

    def prepare(self, prompt: Prompt, max_tokens: int) -> Call:
        name = uuid.uuid4().hex
        start = time.perf_counter()
        body = {
            "model": self._model,
            "request_id": name,
            "prompt": prompt,
            "add_special_tokens": False,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            # One chunk can carry several tokens, so the count has to come with it.
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        payload = msgspec.json.encode(body)
        return Call(Request(name, (time.perf_counter() - start) * 1e3), payload, max_tokens)

    async def burst(self, prompts: Sequence[Prompt], max_tokens: int, at_once: int = 32) -> None:
        calls = iter([self.prepare(prompt, max_tokens) for prompt in prompts])

        async def lane() -> None:
            for call in calls:
                await self.send(call)

        await asyncio.gather(*(lane() for _ in range(at_once)))

    async def send(self, call: Call) -> None:
        """A failed request raises nothing. Its record gives the cause."""
        self.records.append(call.record)
        chunks: list[tuple[float, bytes]] = []
        try:
            await self._stream(call, chunks)
            _read_stream(call, chunks)
        except (aiohttp.ClientError, asyncio.TimeoutError, msgspec.DecodeError, _Failed) as error:
            call.record.error = (str(error) or type(error).__name__)[:_ERROR_CHARACTERS]
        finally:
            call.streaming.set()

    async def _stream(self, call: Call, chunks: list[tuple[float, bytes]]) -> None:
        record, headers = call.record, {"Content-Type": "application/json"}
        record.sent_s = self.now()
        url, body = f"{self._url}/v1/completions", call.body
        async with self._session.post(url, data=body, headers=headers) as response:
            record.http_ms = (self.now() - record.sent_s) * 1e3
            if response.status != HTTPStatus.OK:
                raise _Failed(f"status {response.status}: {await response.text(errors='replace')}")
            async for chunk in response.content.iter_any():
                chunks.append((self.now(), chunk))
                call.streaming.set()
                if call.hang_up:
                    response.close()
                    return


class _Failed(Exception):
    pass


def split_events(chunks: Sequence[tuple[float, bytes]]) -> Iterator[tuple[float, Event]]:
    """Each server-sent event, with the time at which its last byte arrived."""
    unfinished = b""
    for at, chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield at, decode_event(line[6:])


def _read_stream(call: Call, chunks: Sequence[tuple[float, bytes]]) -> None:
    record = call.record
    for at, event in split_events(chunks):
        if event.error is not None:
            raise _Failed(str(event.error))
        if event.usage is None:
            continue
        record.prompt_tokens = event.usage.prompt_tokens
        record.output_tokens = event.usage.completion_tokens
        if event.usage.prompt_tokens_details is not None:
            record.cached_tokens = event.usage.prompt_tokens_details.cached_tokens
        if event.choices:
            call.progress.append((at, record.output_tokens))
    if not call.progress or (record.output_tokens < call.max_tokens and not call.hang_up):
        raise _Failed(f"the stream ended after {record.output_tokens} of {call.max_tokens} tokens")
    first, last = call.progress[0][0], call.progress[-1][0]
    record.prefill_ms = (first - record.sent_s) * 1e3 - record.http_ms
    record.decode_ms = (last - first) * 1e3
