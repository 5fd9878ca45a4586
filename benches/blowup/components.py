"""The CPU work around a request, timed piece by piece with a real tokenizer."""

import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from tqdm import tqdm

from benches.blowup import models, reference
from benches.blowup.client import split_events
from benches.blowup.findings import Findings, Table, number, spread
from benches.blowup.records import Section
from benches.common.errors import BenchError
from benches.demo import document
from kvcache_connector import _native

_LENGTHS = (1_000, 8_000, 32_000, 100_000)
_SAMPLES = 30
_INCREMENTAL_TOKENS = 128
_KEY_BLOCK_TOKENS = 16
_CHUNKS = 1_000
_CHUNK = (
    b'data: {"id":"cmpl-0123456789abcdef","object":"text_completion","created":1780000000,'
    b'"model":"model","choices":[{"index":0,"text":" harbour","logprobs":null,'
    b'"finish_reason":null}],"usage":{"prompt_tokens":100000,"completion_tokens":7}}\n\n'
)

Piece = tuple[str, Callable[[], object], int]
"""A step's name, a function that runs it, and how many times one call runs it."""


def tokenizer_file(name: str) -> Path:
    try:
        file = models.download(name, ["tokenizer.json"]) / "tokenizer.json"
    except BenchError as error:
        raise BenchError(f"{error}\nGive another model's with --tokenizer.") from error
    if not file.is_file():
        raise BenchError(f"{name} has no tokenizer.json")
    return file


def measure(file: Path) -> dict[str, list[float]]:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise BenchError(f"cannot load {file}: {error}") from error
    tokenizer.no_truncation()
    timings = {}
    for name, work, count in tqdm(list(_pieces(tokenizer)), desc="components", unit="piece"):
        work()
        timings[name] = [_milliseconds(work) / count for _ in range(_SAMPLES)]
    return timings


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def _pieces(tokenizer: Tokenizer) -> Iterator[Piece]:
    # Each day's entry in the document has over ten words, so this gives enough tokens.
    encoded = tokenizer.encode(document.prompt(days=max(_LENGTHS) // 10, seed=0)).ids
    for length in _LENGTHS:
        ids = encoded[:length]
        text, size = tokenizer.decode(ids), f"{len(ids):,} tokens"
        yield f"tokenizer encode, {size}", functools.partial(tokenizer.encode, text), 1
        yield f"tokenizer decode, {size}", functools.partial(tokenizer.decode, ids), 1
        stream = DecodeStream(ids=ids)
        work = functools.partial(_decode_stepwise, tokenizer, stream, ids[:_INCREMENTAL_TOKENS])
        yield f"incremental decode of {_INCREMENTAL_TOKENS}, after {size}", work, 1
        yield f"JSON of a text prompt, {size}", functools.partial(json.dumps, {"prompt": text}), 1
        yield f"JSON of token ids, {size}", functools.partial(json.dumps, {"prompt": ids}), 1
        yield f"SHA-256 of the text, {size}", functools.partial(hashlib.sha256, text.encode()), 1
        yield f"kvcache's keys, {size}", functools.partial(_keys, ids), 1
    chunks = [(0.0, _CHUNK)] * _CHUNKS
    yield "SSE parsing, one chunk", lambda: list(split_events(chunks)), _CHUNKS


def _decode_stepwise(tokenizer: Tokenizer, stream: DecodeStream, ids: list[int]) -> None:
    for token in ids:
        stream.step(tokenizer, token)


def _keys(ids: list[int]) -> None:
    _native.KeyChain(bytes(32), _KEY_BLOCK_TOKENS).extend(ids)


def findings(section: Section) -> Findings:
    rows = [
        [name, spread(section.timings_ms[name]), number(reference.COMPONENTS_MS.get(name))]
        for name in sorted(section.timings_ms, key=lambda name: name.split(",")[0])
    ]
    return Findings([Table("CPU components", ["work", "median ms (range)", "published"], rows)])
