import gzip

import pytest

from benches.blowup import trace
from benches.common.errors import BenchError

EARLY = '{"timestamp": 0, "input_length": 513, "output_length": 1, "hash_ids": [1, 2]}'
LATE = '{"timestamp": 9.5, "input_length": 5, "output_length": 0, "hash_ids": [3], "other": 1}'
TEXT = f"{EARLY}\n{LATE}\n"


def read(tmp_path, content, limit=None):
    (tmp_path / "trace").write_bytes(content)
    return trace.read(tmp_path / "trace", limit)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        gzip.compress(TEXT.encode(), mtime=0),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.upper().encode(),
        f"\r\n{LATE}\r\n  \r\n{EARLY}".encode(),
    ],
    ids=["plain", "gzip", "bom", "utf-16", "upper case", "crlf and out of order"],
)
def test_ordinary_variants_read_alike(tmp_path, content):
    assert read(tmp_path, content) == [trace.Entry(0, 513, 1, [1, 2]), trace.Entry(9.5, 5, 0, [3])]


def test_reading_stops_at_the_limit(tmp_path):
    assert len(read(tmp_path, f"{TEXT}not json".encode(), limit=2)) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no requests"),
        (f"{EARLY}\n{{".encode(), "line 2: .*truncated"),
        (b'{"timestamp": 0}', "line 1: .*input_length"),
        (EARLY.replace("513", "-1").encode(), "input_length"),
        (EARLY.replace("513", "5000").encode(), "2 hash_ids do not describe 5000 tokens"),
        (gzip.compress(TEXT.encode())[:-9], "cannot read"),
        (b"1" * (2 << 20), "line 1 is over"),
    ],
    ids=["empty", "cut", "missing", "negative", "few ids", "cut gzip", "long line"],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(BenchError, match=cause):
        read(tmp_path, content)
