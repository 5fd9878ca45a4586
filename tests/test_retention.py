"""`kvcache_retain`: a context that will come back is evicted last, and a finished one first."""

import tempfile
from pathlib import Path

import pytest

from harness.daemon import Daemon
from tests.simulated_caches import FULL, STATE, WINDOW
from tests.simulation import BLOCK, PAGE_BYTES, refused_on_oldest
from tests.support import fresh_prompt

POOL_PAGES = 128
HIT = 6 * BLOCK


@pytest.fixture
def start(simulate, socket, stack, tmp_path):
    def start(hosts=1, policy="lru", pages=POOL_PAGES, **options):
        others = (
            Path(stack.enter_context(tempfile.TemporaryDirectory()), "s") for _ in range(hosts)
        )
        sockets = [socket, *others][:hosts]
        for own in sockets:
            size, flags = f"{pages * PAGE_BYTES}B", [f"--policy={policy}"]
            stack.enter_context(Daemon(own, size, tmp_path / "log", args=flags))
        return simulate(ranks=hosts, sockets=sockets, **options).attached()

    return start


def converse(engine, retain):
    """Returns the next turn of a conversation of two turns."""
    tokens = []
    for hint in ("10m", retain) if retain is not None else (None, None):
        params = {"kvcache_retain": hint}
        request = engine.complete(tokens + fresh_prompt(2 * BLOCK), BLOCK + 1, params=params)
        tokens = list(request.all_token_ids)
    return [*tokens, 1]


def flood(engine, blocks):
    for _ in range(blocks // 4):
        prompt = fresh_prompt(4 * BLOCK + 1)
        assert [engine.serve(prompt), engine.serve(prompt)] == [0, 4 * BLOCK]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="LRU"),
        pytest.param({"policy": "learned"}, id="learned"),
        pytest.param({"hosts": 2}, id="two hosts"),
        pytest.param(
            {"caches": [FULL, WINDOW, STATE], "pages": 256}, id="hybrid", marks=refused_on_oldest
        ),
    ],
)
def test_a_retained_conversation_outlasts_a_flood_with_its_reply(start, options):
    engine = start(**options)
    plain, retained = converse(engine, None), converse(engine, "10m")
    flood(engine, 2 * POOL_PAGES)
    assert [engine.serve(retained), engine.serve(plain)] == [HIT, 0]


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_finished_conversation_is_evicted_before_an_older_one(start, hosts):
    engine = start(hosts)
    older, finished = converse(engine, None), converse(engine, "0s")
    flood(engine, POOL_PAGES - 8)
    assert [engine.serve(older), engine.serve(finished)] == [HIT, 2 * BLOCK]


@pytest.mark.parametrize(
    "value", ["soon", "-1s", 600, True, ["10m"], f"{2**64 - 1}s 1000ms"], ids=str
)
def test_a_bad_value_is_ignored_with_a_warning(start, warnings, value):
    engine, prompt = start(), fresh_prompt(BLOCK + 1)
    assert [engine.serve(prompt, params={"kvcache_retain": value}) for _ in range(2)] == [0, BLOCK]
    (warning,) = warnings
    assert "kvcache_retain must be a time" in warning


@pytest.mark.parametrize("value", ["10M", " 10 min ", "1h 30m", "100d"])
def test_a_time_as_people_write_it_is_taken(start, warnings, value):
    engine, prompt = start(), fresh_prompt(BLOCK + 1)
    engine.serve(prompt, params={"kvcache_retain": value})
    flood(engine, POOL_PAGES)
    assert engine.serve(prompt) == BLOCK
    assert not warnings
