"""Reads request traces in Mooncake's format: JSON Lines, gzipped or not."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from benches.common.errors import BenchError

BLOCK_TOKENS = 512
_LINE_MAX = 1 << 20
_Length = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]


class Entry(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    """The time of arrival, in milliseconds."""
    input_length: _Length
    output_length: _Length
    hash_ids: list[int]
    """One for each block of the prompt. An id stands for its block and all before it."""


def read(path: Path, limit: int | None) -> list[Entry]:
    """The first `limit` requests of the file, by time of arrival."""
    entries = []
    try:
        for number, line in enumerate(_lines(path), start=1):
            if line.strip():
                entries.append(_parse(line, f"{path}, line {number}"))
            if len(entries) == limit:
                break
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise BenchError(f"cannot read the trace {path}: {error}") from error
    if not entries:
        raise BenchError(f"the trace {path} has no requests")
    return sorted(entries, key=lambda entry: entry.timestamp)


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        wide = content.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
        with io.TextIOWrapper(content, "utf-16" if wide else "utf-8-sig") as text:
            yield from iter(lambda: text.readline(_LINE_MAX + 1), "")


def _parse(line: str, where: str) -> Entry:
    if len(line) > _LINE_MAX:
        raise BenchError(f"{where} is over {_LINE_MAX} characters")
    try:
        fields = msgspec.json.decode(line.lower())
        entry = msgspec.convert(fields, Entry, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BenchError(f"{where}: {error}") from error
    if entry.input_length == 0:
        raise BenchError(f"{where}: input_length is 0")
    if len(entry.hash_ids) != -(-entry.input_length // BLOCK_TOKENS):
        raise BenchError(
            f"{where}: {len(entry.hash_ids)} hash_ids do not describe {entry.input_length} tokens "
            f"in blocks of {BLOCK_TOKENS}"
        )
    return entry
