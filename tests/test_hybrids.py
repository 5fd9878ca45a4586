"""Sliding windows and recurrent states, under vLLM's hybrid KV manager."""

import json
import subprocess
from dataclasses import replace

import pytest
import vllm
from vllm.v1.request import RequestStatus

from harness.daemon import Daemon
from harness.process import installed_program
from tests.simulated_caches import FULL, STATE, WINDOW
from tests.simulation import BLOCK, LOADING, PAGE_BYTES, both_schedulers, refused_on_oldest
from tests.support import eventually, fresh_prompt
from tests.turmoil import replayed_fraction, run_turmoil

pytestmark = refused_on_oldest

MODELS = {
    "windows": [WINDOW, replace(WINDOW, layers=1), FULL],
    "only a window": [WINDOW],
    "states": [STATE, STATE, FULL],
    "only a state": [STATE],
    "checkpoints": [FULL, replace(STATE, checkpoints=True)],
    "two block sizes": [FULL, replace(WINDOW, block=BLOCK // 2), replace(WINDOW, window=8)],
    "all three": [STATE, WINDOW, FULL],
}
every_model = pytest.mark.parametrize("caches", MODELS.values(), ids=MODELS)
both_hybrids = pytest.mark.parametrize(
    "caches", [[FULL, WINDOW], [FULL, STATE]], ids=["window", "state"]
)


def moved_pages(daemon, direction):
    eventually(lambda: daemon.status()["leases"] == 0)
    return daemon.status()[f"{direction}_bytes"] / PAGE_BYTES


@both_schedulers
@every_model
def test_every_length_hits_up_to_its_last_boundary(daemon, simulate, caches, run_ahead):
    engine = simulate(caches=caches, pages=256, ranks=2, run_ahead=run_ahead).attached()
    for length in (1, BLOCK, BLOCK + 1, 4 * BLOCK - 1, 4 * BLOCK, 4 * BLOCK + 1, 20 * BLOCK + 5):
        prompt = fresh_prompt(length)
        assert engine.serve(prompt, 2) == 0
        if vllm.__version__.startswith(("0.30.", "0.31.")):
            # Those releases do not always leave a state there, even for their own cache.
            assert engine.serve(prompt, 2) >= hit_without_the_daemon(engine, length)
        else:
            assert engine.serve(prompt, 2) == (length - 1) // BLOCK * BLOCK


def hit_without_the_daemon(engine, length):
    prompt, private = fresh_prompt(length), {"kvcache_store": False}
    engine.serve(prompt, 2, params=private)
    request = engine.add(prompt, params=private)
    engine.drain()
    return engine.skipped(request)


@pytest.mark.parametrize("cache", [WINDOW, STATE], ids=["window", "state"])
def test_the_simulated_model_notices_a_wrong_window_or_state(daemon, simulate, cache):
    engine, prompt = simulate(caches=[cache]).attached(), fresh_prompt(4 * BLOCK + 1)
    engine.serve(prompt)
    engine.weights += 1
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.serve(prompt)


@pytest.mark.parametrize(("cache", "pages"), [(WINDOW, 3), (STATE, 1)], ids=["window", "state"])
def test_a_load_moves_only_the_last_window_or_state(daemon, simulate, cache, pages):
    engine, prompt = simulate(caches=[FULL, cache]).attached(), fresh_prompt(12 * BLOCK + 5)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 12 * BLOCK]
    assert moved_pages(daemon, "loaded") == 12 + pages
    assert daemon.status()["lookups"] == 2


def test_a_window_hits_wherever_a_prompt_parts_from_an_earlier_one(daemon, simulate):
    engine, prompt = simulate(caches=[FULL, WINDOW]).attached(), fresh_prompt(12 * BLOCK)
    engine.serve(prompt)
    for blocks in (1, 5, 11):
        assert engine.serve(prompt[: blocks * BLOCK + 3] + fresh_prompt(BLOCK)) == blocks * BLOCK


def test_a_state_is_left_where_two_prompts_have_parted(daemon, simulate):
    engine, shared = simulate(caches=[FULL, STATE]).attached(), fresh_prompt(3 * BLOCK + 3)
    hits = [engine.serve(shared + fresh_prompt(2 * BLOCK)) for _ in range(3)]
    assert hits == [0, 0, 3 * BLOCK]


@pytest.mark.parametrize(
    ("cache", "local", "pages"),
    [(WINDOW, 3, 5 + 3), (WINDOW, 7, 1 + 1), (STATE, 3, 5 + 1), (STATE, 7, 1 + 1)],
)
def test_only_what_a_local_hit_lacks_is_loaded(daemon, simulate, cache, local, pages):
    engine, prompt = simulate(caches=[FULL, cache]).attached(), fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    engine.serve(prompt[: local * BLOCK + 1])
    before = moved_pages(daemon, "loaded")
    request = engine.add(prompt)
    engine.drain()
    assert engine.skipped(request) == 8 * BLOCK
    assert moved_pages(daemon, "loaded") - before == pages


def test_a_load_replaces_a_local_hit_that_ends_inside_a_block(daemon, simulate):
    engine = simulate(caches=[FULL, STATE], match_unit=8).attached()
    prompt = fresh_prompt(6 * BLOCK + 20)
    engine.serve(prompt, BLOCK)
    engine.serve(prompt[: 2 * BLOCK + 20])
    requests = []
    for length in (2 * BLOCK + 21, len(prompt)):
        requests.append(engine.add(prompt[:length]))
        engine.drain()
    assert [engine.skipped(request) for request in requests] == [2 * BLOCK + 16, 6 * BLOCK]


@both_schedulers
@every_model
def test_generated_tokens_serve_the_next_turn(daemon, simulate, caches, run_ahead):
    engine = simulate(caches=caches, run_ahead=run_ahead).attached()
    for generated in (3 * BLOCK - 4, 3 * BLOCK):
        first = engine.add(fresh_prompt(5), max_tokens=generated)
        engine.drain()
        assert engine.serve([*first.all_token_ids, 1, 2]) == 3 * BLOCK


def test_a_long_reply_stores_a_state_only_now_and_then(daemon, simulate):
    engine = simulate(caches=[STATE]).attached()
    request = engine.add(fresh_prompt(5), max_tokens=1000)
    engine.step_until(lambda: request.num_tokens == 20 * BLOCK)
    engine.abort(request)
    engine.drain()
    assert moved_pages(daemon, "stored") == 2
    assert engine.serve(list(request.all_token_ids)) == 16 * BLOCK


@both_hybrids
def test_followers_share_one_load_of_a_prefix(daemon, simulate, caches):
    engine, prefix = simulate(caches=caches, delays=[3]).attached(), fresh_prompt(8 * BLOCK)
    engine.serve([*prefix, 1])
    engine.forget()
    requests = [engine.add(prefix + fresh_prompt(2 * BLOCK)) for _ in range(4)]
    engine.drain()
    assert [engine.skipped(request) for request in requests] == [8 * BLOCK] * 4
    assert moved_pages(daemon, "loaded") <= 8 + 3


@both_schedulers
@every_model
def test_a_load_that_one_rank_fails_is_recomputed(daemon, simulate, caches, run_ahead):
    engine = simulate(caches=caches, ranks=2, delays=[1, 3], run_ahead=run_ahead).attached()
    prompt = fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    for job in range(len({(c.block, c.window, c.is_recurrent) for c in caches})):
        for block in (0, -1):
            engine.fail_load(rank=1, job=job, block=block)
            assert engine.serve(prompt, 2) == 0
    assert engine.serve(prompt) == 8 * BLOCK


@both_hybrids
def test_a_failed_load_leaves_the_local_hit(daemon, simulate, caches):
    engine, prompt = simulate(caches=caches, delays=[1]).attached(), fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    engine.serve(prompt[: 3 * BLOCK + 1])
    engine.fail_load(rank=0, job=1, block=-1)
    request = engine.add(prompt)
    engine.drain()
    assert engine.skipped(request) == engine.cached_tokens(request) == 3 * BLOCK
    engine.forget()


@both_hybrids
def test_a_failed_load_is_recomputed_under_the_fail_policy_too(daemon, simulate, caches):
    policy = {"kv_load_failure_policy": "fail"}
    engine = simulate(caches=caches, delays=[1], transfer=policy).attached()
    prompt = fresh_prompt(4 * BLOCK + 1)
    engine.serve(prompt)
    engine.forget()
    engine.fail_load(rank=0, job=1, block=0)
    request = engine.add(prompt)
    engine.drain()
    assert (request.status, engine.skipped(request)) == (RequestStatus.FINISHED_LENGTH_CAPPED, 0)
    assert engine.serve(prompt) == 4 * BLOCK


@pytest.mark.parametrize("lost", range(8))
def test_a_missing_block_of_a_window_shortens_the_hit(daemon, simulate, lost):
    engine, prompt = simulate(caches=[FULL, WINDOW], delays=[0]), fresh_prompt(8 * BLOCK + 5)
    step, place = divmod(lost, 6)
    engine.attached().lose_store(place, place + 1, job=2 * step + 1)
    engine.serve(prompt)
    assert engine.serve(prompt) == (8 if lost < 5 else lost) * BLOCK
    assert engine.serve(prompt) == 8 * BLOCK


def test_the_inner_blocks_of_a_window_are_evicted_before_a_prompt_in_use(
    simulate, socket, tmp_path
):
    with Daemon(socket, f"{128 * PAGE_BYTES}B", tmp_path / "log") as daemon:
        engine = simulate(caches=[FULL, WINDOW]).attached()
        prompts = [fresh_prompt(16 * BLOCK + 1) for _ in range(5)]
        for count in range(1, len(prompts) + 1):
            for prompt in prompts[:count]:
                engine.serve(prompt)
        assert daemon.status()["evicted_blocks"] > 0
        assert [engine.serve(prompt) for prompt in prompts] == [16 * BLOCK] * len(prompts)


@both_hybrids
def test_a_daemon_that_dies_during_a_load_costs_only_the_hit(daemon, simulate, caches):
    engine, prompt = simulate(caches=caches, delays=[3]).attached(), fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    engine.forget()
    request = engine.add(prompt)
    engine.step_until(lambda: request.status == LOADING)
    daemon.stop()
    engine.drain()
    assert (request.status, engine.skipped(request)) == (RequestStatus.FINISHED_LENGTH_CAPPED, 0)
    engine.forget()


@both_hybrids
def test_a_hit_needs_no_prefix_cache_in_the_engine_but_a_state_does(
    daemon, simulate, warnings, caches
):
    engine = simulate(caches=caches, engine_args={"enable_prefix_caching": False}).attached()
    prompt = fresh_prompt(4 * BLOCK + 1)
    if STATE in caches:
        assert "without --enable-prefix-caching" in warnings[0]
    else:
        assert [engine.serve(prompt), engine.serve(prompt)] == [0, 4 * BLOCK]


@both_schedulers
@pytest.mark.parametrize("name", ["windows", "checkpoints", "two block sizes", "all three"])
def test_slow_copies_through_preemption_and_aborts(daemon, simulate, name, run_ahead):
    options = {"caches": MODELS[name], "ranks": 2}
    pages = 20 if name == "checkpoints" else 44
    engine = simulate(pages=pages, delays=[2, 7], run_ahead=run_ahead, **options).attached()
    requests = run_turmoil(engine, daemon, seed=run_ahead, count=20)
    assert replayed_fraction(simulate(**options).attached(), requests) > 0.5


def test_a_model_that_is_only_recurrent_is_prefetched_and_pinned_by_its_state(
    simulate, socket, tmp_path
):
    flags, prompt = [f"--disk={tmp_path}/disk", "--disk-size=8MiB"], fresh_prompt(4 * BLOCK + 1)
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags):
        engine = simulate(caches=[STATE]).attached()
        assert [engine.serve(prompt), engine.serve(prompt)] == [0, 4 * BLOCK]
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags) as daemon:
        name = daemon.status()["models"][0]["name"].removesuffix(" (state)")
        for command in (["prefetch"], ["pin", "--for=1h"]):
            command += ["--model", name, "--tokens=-", "--json", "--socket", socket]
            program = installed_program("kvcache")
            reply = subprocess.check_output([program, *command], input=str(prompt), text=True)
            assert json.loads(reply) == {"tokens": 4 * BLOCK}
        assert daemon.status()["pinned_bytes"] > 0
