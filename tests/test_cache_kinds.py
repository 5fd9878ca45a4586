"""Chunked attention, compressed caches, ring buffers and replayed windows."""

from dataclasses import replace

import pytest

from harness.daemon import Daemon
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.parts import CacheKind
from kvcache_connector.vllm.compat.cache_kinds import attention_kind
from tests.simulated_caches import CHUNKED, FULL, HAS_REPLAY, Cache
from tests.simulation import BLOCK, PAGE_BYTES, both_schedulers, refused_on_oldest
from tests.support import fresh_prompt, idle_status
from tests.turmoil import replayed_fraction, run_turmoil

pytestmark = refused_on_oldest

UNIT = 2 * BLOCK
"""The tokens of a compressed block."""
COMPRESSED = Cache(block=UNIT, compression=2, is_mla=True)
SHORT_WINDOW = Cache(block=BLOCK // 2, window=BLOCK, is_mla=True)
COMPRESSOR = Cache(block=4, window=8, is_mla=True)
RING = Cache(block=8, is_ring=True)

LLAMA_4 = [CHUNKED, CHUNKED, FULL]
DEEPSEEK_V4 = [COMPRESSED, SHORT_WINDOW, SHORT_WINDOW, COMPRESSOR]
DEEPSEEK_V41 = [COMPRESSED, replace(SHORT_WINDOW, is_replayed=True), RING]

with_replay = pytest.mark.skipif(not HAS_REPLAY, reason="this vLLM replays no window")
every_model = pytest.mark.parametrize(
    "caches",
    [
        pytest.param(LLAMA_4, id="chunks"),
        pytest.param([CHUNKED], id="only chunks"),
        pytest.param(DEEPSEEK_V4, id="compressed"),
        pytest.param([COMPRESSED, RING], id="ring"),
        pytest.param(DEEPSEEK_V41, id="replay", marks=with_replay),
    ],
)


def pages(daemon, direction):
    return idle_status(daemon)[f"{direction}_bytes"] / PAGE_BYTES


def hit(engine, prompt, max_tokens=2):
    return engine.cached_tokens(engine.complete(prompt, max_tokens))


@both_schedulers
@every_model
def test_a_reload_is_as_long_as_a_hit_in_vllms_own_cache(daemon, simulate, caches, run_ahead):
    engine = simulate(caches=caches, pages=256, ranks=2, run_ahead=run_ahead).attached()
    for length in (UNIT + 1, 2 * UNIT, 2 * UNIT + 1, 3 * UNIT + 5, 10 * UNIT - 1):
        prompt = fresh_prompt(length)
        engine.complete(prompt, 2)
        own = engine.add(prompt, 2)
        engine.drain()
        reloaded = engine.complete(prompt, 2)
        assert engine.cached_tokens(reloaded) == (length - 1) // caches[0].block * caches[0].block
        assert engine.skipped(reloaded) == engine.skipped(own)


@every_model
def test_the_model_notices_a_wrong_page(daemon, simulate, caches):
    engine, prompt = simulate(caches=caches, pages=256).attached(), fresh_prompt(3 * UNIT + 1)
    engine.complete(prompt)
    engine.weights += 1
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.complete(prompt)


@both_schedulers
@every_model
def test_generated_tokens_serve_the_next_turn(daemon, simulate, caches, run_ahead):
    engine = simulate(caches=caches, pages=256, run_ahead=run_ahead).attached()
    first = engine.complete(fresh_prompt(5), 3 * UNIT)
    assert hit(engine, [*first.all_token_ids, 1, 2]) == 3 * UNIT


@every_model
def test_a_failed_load_is_recomputed(daemon, simulate, caches):
    engine = simulate(caches=caches, pages=256, ranks=2, delays=[1, 3]).attached()
    prompt = fresh_prompt(3 * UNIT + 5)
    engine.complete(prompt)
    engine.fail_load(rank=1, block=-1)
    assert engine.serve(prompt, 2) in (0, 2 * UNIT if caches == [CHUNKED] else 0)
    assert hit(engine, prompt) == 3 * UNIT


@pytest.mark.parametrize(("blocks", "in_last_chunk"), [(3, 3), (4, 0), (9, 1), (11, 3)])
def test_a_load_moves_only_the_last_chunk(daemon, simulate, blocks, in_last_chunk):
    engine, prompt = simulate(caches=LLAMA_4).attached(), fresh_prompt(blocks * BLOCK + 5)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, blocks * BLOCK]
    assert pages(daemon, "loaded") == blocks + 2 * in_last_chunk


@pytest.mark.parametrize("lost", range(6))
def test_only_a_missing_block_of_the_last_chunk_shortens_the_hit(daemon, simulate, lost):
    engine, prompt = simulate(caches=LLAMA_4, delays=[0]).attached(), fresh_prompt(6 * BLOCK + 5)
    engine.lose_store(lost, lost + 1, job=1)
    assert [engine.serve(prompt) / BLOCK for _ in range(3)] == [0, 6 if lost < 4 else lost, 6]


def test_only_the_pages_of_a_short_window_that_a_hit_needs_are_stored(daemon, simulate):
    engine = simulate(caches=DEEPSEEK_V4, pages=256, ranks=2).attached()
    prompt = fresh_prompt(5 * UNIT + 5)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 5 * UNIT]
    windows = 2 * 2 + 2
    assert pages(daemon, "stored") == 5 * (1 + windows)
    assert pages(daemon, "loaded") == 2 * (5 + windows)
    for units in (1, 4):
        assert engine.serve(prompt[: units * UNIT + 3] + fresh_prompt(9)) == units * UNIT


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("lost", range(3))
def test_a_missing_compressed_block_or_last_window_shortens_the_hit(daemon, simulate, part, lost):
    engine = simulate(caches=DEEPSEEK_V4, pages=256, delays=[0]).attached()
    prompt = fresh_prompt(3 * UNIT + 5)
    engine.lose_store(lost, lost + 1 if part else None, job=part)
    engine.serve(prompt)
    # Windows are not stored without the compressed block at which they end.
    assert engine.serve(prompt) / UNIT == (0 if part == 0 else 2 if lost == 2 else 3)
    assert engine.serve(prompt) == 3 * UNIT


@with_replay
def test_a_replay_counts_as_a_whole_load_and_stores_nothing_again(daemon, simulate):
    engine, prompt = simulate(caches=DEEPSEEK_V41).attached(), fresh_prompt(3 * UNIT + 5)
    engine.complete(prompt)
    request = engine.complete(prompt, params={"kvcache_report": True})
    assert engine.skipped(request) == 3 * UNIT - SHORT_WINDOW.window
    report = engine.outputs[request.request_id][-1].kv_transfer_params["kvcache_report"]
    assert (report["local_tokens"], report["loaded_tokens"]) == (0, 3 * UNIT)
    assert pages(daemon, "stored") == pages(daemon, "loaded") == 3


def test_a_ring_is_cached_only_beside_vllms_own_prefix_cache(daemon, simulate, warnings):
    engine = simulate(caches=[COMPRESSED, RING], engine_args={"enable_prefix_caching": False})
    prompt = fresh_prompt(UNIT + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 0]
    assert "add --enable-prefix-caching" in warnings[0]


@every_model
def test_a_reload_from_the_disk(simulate, socket, tmp_path, caches):
    flags, prompt = [f"--disk={tmp_path}/disk", "--disk-size=8MiB"], fresh_prompt(5 * UNIT + 1)
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags):
        simulate(caches=caches, pages=256).attached().complete(prompt)
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags):
        assert hit(simulate(caches=caches, pages=256).attached(), prompt) == 5 * UNIT


@pytest.mark.parametrize(
    ("caches", "count"),
    [(LLAMA_4, 44), (DEEPSEEK_V4, 66), pytest.param(DEEPSEEK_V41, 24, marks=with_replay)],
    ids=["chunks", "compressed", "replay"],
)
def test_slow_copies_through_preemption_and_aborts(daemon, simulate, caches, count):
    options = {"caches": caches, "ranks": 2}
    # A step of more tokens would need more of a compressor's small pages than there are.
    steps = {"run_ahead": True, "engine_args": {"max_num_batched_tokens": UNIT}}
    engine = simulate(pages=count, delays=[2, 7], **steps, **options).attached()
    requests = run_turmoil(engine, daemon, seed=0, count=20)
    assert replayed_fraction(simulate(pages=256, **options).attached(), requests) > 0.4


def test_the_rule_behind_a_managers_answers_is_found():
    assert attention_kind(16, lambda _: 0) == CacheKind(16)
    assert attention_kind(16, lambda n: max(0, n - 127)) == CacheKind(16, 127)
    assert attention_kind(16, lambda n: n // 8192 * 8192) == CacheKind(16, 8192, is_chunked=True)
    with pytest.raises(NotCacheable, match="neither"):
        attention_kind(16, lambda n: n // 2)
