"""Loads and stores under vLLM's real schedulers, with a real daemon."""

import queue
from types import SimpleNamespace

import pytest
from vllm.v1.request import RequestStatus

from harness.daemon import connector_config
from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.vllm.scheduler import step_after_load
from tests.simulation import BLOCK, LOADING, PAGE_BYTES, both_schedulers
from tests.support import eventually, fresh_prompt, frozen
from tests.turmoil import replayed_fraction, run_turmoil


def assert_moved(daemon, *, stored, loaded):
    eventually(lambda: daemon.status()["leases"] == 0)
    status = daemon.status()
    moved = status["stored_bytes"] / PAGE_BYTES, status["loaded_bytes"] / PAGE_BYTES
    assert moved == (stored, loaded)


@both_schedulers
def test_every_length_hits_all_but_the_last_token(daemon, simulate, run_ahead):
    engine = simulate(ranks=2, run_ahead=run_ahead).attached()
    for length in (1, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK, 20 * BLOCK + 5):
        prompt = fresh_prompt(length)
        assert engine.serve(prompt) == 0
        assert engine.serve(prompt) == (length - 1) // BLOCK * BLOCK


def test_the_simulated_model_notices_a_wrong_page(daemon, simulate):
    engine, prompt = simulate().attached(), fresh_prompt(2 * BLOCK + 1)
    engine.serve(prompt)
    engine.weights += 1
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.serve(prompt)


@both_schedulers
def test_generated_tokens_serve_the_next_turn(daemon, simulate, run_ahead):
    engine = simulate(run_ahead=run_ahead).attached()
    for generated in (3 * BLOCK - 4, 3 * BLOCK):  # The first fills a block in its last step.
        first = engine.complete(fresh_prompt(5), max_tokens=generated)
        assert engine.serve([*first.all_token_ids, 1, 2]) == 3 * BLOCK


def test_an_in_process_engine_holds_no_page_after_its_last_step(daemon, simulate, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    engine = simulate().attached()
    request = engine.add(fresh_prompt(4 * BLOCK + 1), max_tokens=100)
    engine.step_until(lambda: request.num_output_tokens > 0)
    engine.abort(request)
    engine.forget()
    assert daemon.status()["stored_bytes"] == 4 * PAGE_BYTES


def test_a_local_hit_moves_nothing_but_refreshes_the_daemon(daemon, simulate):
    engine, prompt = simulate().attached(), fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    engine.add(prompt)
    engine.drain()
    assert_moved(daemon, stored=8, loaded=0)
    assert daemon.status()["hit_blocks"] == 8


def test_only_the_blocks_past_a_local_hit_are_loaded(daemon, simulate):
    engine, prompt = simulate().attached(), fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    assert engine.serve(prompt[: 3 * BLOCK + 1]) == 3 * BLOCK
    request = engine.add(prompt)
    engine.drain()
    assert engine.skipped(request) == 8 * BLOCK
    assert_moved(daemon, stored=8, loaded=8)


@both_schedulers
def test_a_shared_prefix_is_stored_once_and_loaded_once(daemon, simulate, run_ahead):
    engine = simulate(delays=[3], run_ahead=run_ahead).attached()
    prefix = fresh_prompt(8 * BLOCK)
    for _ in ("cold", "reloaded"):
        engine.forget()
        requests = [engine.add(prefix + fresh_prompt(5)) for _ in range(12)]
        engine.drain()
    assert [engine.skipped(request) for request in requests] == [8 * BLOCK] * 12
    assert_moved(daemon, stored=8, loaded=8)


def test_followers_load_for_themselves_once_their_leader_is_aborted(daemon, simulate):
    engine, prompt = simulate(delays=[5]).attached(), fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    engine.forget()
    leader, follower = engine.announce(prompt), engine.add(prompt)
    engine.step_until(lambda: leader.status == LOADING)
    assert follower.status == RequestStatus.WAITING
    engine.abort(leader)
    engine.step_until(lambda: follower.status == LOADING, timeout=2)
    engine.drain()
    assert engine.skipped(follower) == 8 * BLOCK
    engine.forget()


def holding(socket, hold=True):
    return connector_config(socket, hold_followers=hold, lookup_timeout_ms=1500)


@both_schedulers
@pytest.mark.parametrize("hold", [False, True])
def test_held_followers_start_one_step_after_their_leaders_last_chunk(
    daemon, simulate, socket, run_ahead, hold
):
    engine = simulate(transfer=holding(socket, hold), run_ahead=run_ahead).attached()
    prompt = fresh_prompt(15 * BLOCK + 5)
    leader, *followers = [engine.announce(prompt) for _ in range(4)]
    stranger = engine.add(fresh_prompt(5))
    engine.step_until(lambda: engine.computed[leader.request_id] == len(prompt))
    assert [engine.computed[each.request_id] for each in followers] == [0 if hold else 5] * 3
    assert engine.computed[stranger.request_id] == 5
    engine.step()
    assert [engine.computed[each.request_id] for each in followers] == [5] * 3
    engine.drain()


def test_warm_requests_never_hold_each_other(daemon, simulate, socket):
    engine, prompt = simulate(transfer=holding(socket)).attached(), fresh_prompt(4 * BLOCK)
    engine.serve(prompt)
    requests = [engine.add(prompt) for _ in range(4)]
    engine.step()
    assert [engine.computed[each.request_id] for each in requests] == [BLOCK] * 4
    engine.drain()


def test_a_held_follower_takes_over_from_an_aborted_leader(daemon, simulate, socket):
    chunks = {"long_prefill_token_threshold": 2 * BLOCK}
    engine = simulate(transfer=holding(socket), engine_args=chunks).attached()
    prompt = fresh_prompt(15 * BLOCK + 5)
    leader, follower = engine.announce(prompt), engine.announce(prompt)
    engine.step_until(lambda: engine.computed[leader.request_id] == 6 * BLOCK)
    assert follower.status == RequestStatus.WAITING
    engine.abort(leader)
    engine.drain()
    assert engine.skipped(follower) == 6 * BLOCK


def test_a_request_that_needs_every_logprob_is_not_served_from_the_cache(daemon, simulate):
    engine, prompt = simulate().attached(), fresh_prompt(4 * BLOCK + 1)
    assert engine.serve(prompt, sampling={"skip_reading_prefix_cache": True}) == 0
    assert engine.serve(prompt, sampling={"skip_reading_prefix_cache": True}) == 0
    assert engine.serve(prompt) == 4 * BLOCK


def test_roles_limit_an_engine_to_one_direction(daemon, simulate):
    producer = simulate(transfer={"kv_role": "kv_producer"}).attached()
    consumer = simulate(transfer={"kv_role": "kv_consumer"}).attached()
    prompt = fresh_prompt(4 * BLOCK + 1)
    hits = [engine.serve(prompt) for engine in (consumer, consumer, producer, producer, consumer)]
    assert hits == [0, 0, 0, 0, 4 * BLOCK]


def test_a_slow_store_leaves_heads_in_the_engine_longer_than_tails(daemon, simulate):
    engine, prompt = simulate(pages=33, delays=[3]).attached(), fresh_prompt(12 * BLOCK + 1)
    engine.serve(prompt)
    engine.add(fresh_prompt(24 * BLOCK))  # Takes the 20 pages without a block, and 4 more.
    engine.drain()
    loaded = daemon.status()["loaded_bytes"]
    engine.add(prompt[: 8 * BLOCK + 1])
    engine.drain()
    assert daemon.status()["loaded_bytes"] == loaded


@both_schedulers
@pytest.mark.parametrize("seed", range(3))
def test_slow_copies_through_preemption_and_aborts(daemon, simulate, run_ahead, seed):
    engine = simulate(pages=24, ranks=2, delays=[2, 7], run_ahead=run_ahead).attached()
    requests = run_turmoil(engine, daemon, seed)
    assert replayed_fraction(simulate(ranks=2).attached(), requests) > 0.5


def test_a_chunk_that_ends_inside_a_block_stores_only_whole_ones(daemon, simulate):
    engine, prompt = simulate().attached(), fresh_prompt(20 * BLOCK)
    request = engine.add(prompt)
    engine.step_until(lambda: engine.computed[request.request_id] == 200)
    engine.abort(request)
    engine.drain()
    assert_moved(daemon, stored=6, loaded=0)
    assert engine.serve(prompt) == 6 * BLOCK


def test_a_prefill_that_is_preempted_stores_only_finished_blocks(daemon, simulate):
    """Chunks of 200 tokens end inside a block, before and after it resumes."""
    engine, prompt = simulate().attached(), fresh_prompt(20 * BLOCK + 5)
    request, connector = engine.add(prompt), engine.scheduler.connector
    engine.step_until(lambda: engine.computed[request.request_id] == 200)
    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, 0.0)
    getattr(engine.scheduler, "prev_step_scheduled_req_ids", set()).clear()
    engine.drain()
    assert request.num_preemptions == 1
    assert not connector.has_pending_push_work()
    assert daemon.status()["stored_bytes"] == 20 * PAGE_BYTES
    assert simulate().attached().serve(prompt) == 20 * BLOCK


@both_schedulers
def test_aborts_in_a_lookup_and_in_a_store_leave_nothing_held(daemon, simulate, run_ahead):
    engine = simulate(ranks=2, delays=[2, 6], run_ahead=run_ahead).attached()
    for _ in range(20):
        with frozen(daemon):
            looking = engine.add(fresh_prompt(4 * BLOCK + 1))
            engine.step()
            assert looking.status == RequestStatus.WAITING
            engine.abort(looking)
        storing = engine.add(prompt := fresh_prompt(4 * BLOCK + 1), max_tokens=50)
        engine.step_until(engine.scheduler.connector.has_pending_push_work)
        engine.abort(storing)
        engine.drain()
        assert engine.serve(prompt) == 4 * BLOCK
    engine.forget()
    assert_moved(daemon, stored=20 * 2 * 4, loaded=20 * 2 * 4)


@both_schedulers
def test_aborted_loads_give_their_pages_back(daemon, simulate, run_ahead):
    engine = simulate(pages=33, ranks=2, delays=[1, 4], run_ahead=run_ahead).attached()
    prompt = fresh_prompt(8 * BLOCK + 5)
    engine.serve(prompt)
    engine.forget()
    for _ in range(100):
        request = engine.add(prompt)
        engine.step_until(lambda request=request: request.status == LOADING)
        engine.abort(request)
    engine.drain()
    assert engine.serve(fresh_prompt(32 * BLOCK - 1)) == 0
    eventually(lambda: daemon.status()["leases"] == 0)


def test_loads_that_fill_the_pool_do_not_block_each_other(daemon, simulate):
    engine = simulate(pages=21, delays=[3]).attached()
    stems = [fresh_prompt(6 * BLOCK + 1) for _ in range(4)]
    for stem in stems:
        engine.serve(stem)
    engine.forget()
    requests = [engine.add(stem + fresh_prompt(6 * BLOCK)) for stem in stems]
    engine.drain()
    assert [engine.cached_tokens(request) for request in requests] == [6 * BLOCK] * 4


@both_schedulers
def test_a_requests_hit_figures_count_only_what_arrived(daemon, simulate, run_ahead):
    engine = simulate(delays=[1], run_ahead=run_ahead).attached()
    prompt = fresh_prompt(8 * BLOCK + 5)
    asked = {"extra_args": {"kv_transfer_params": {"kvcache_report": True}}}

    def figures(local_blocks=0, bad_block=None):
        engine.serve(prompt[: local_blocks * BLOCK + 1])
        if bad_block is not None:
            engine.fail_load(bad_block)
        request = engine.add(prompt, sampling=asked)
        engine.drain()
        report = engine.outputs[request.request_id][-1].kv_transfer_params["kvcache_report"]
        cached = report["local_tokens"] + report["loaded_tokens"]
        assert engine.cached_tokens(request) == engine.skipped(request) == cached
        return report["local_tokens"] / BLOCK, report["loaded_tokens"] / BLOCK

    assert [figures(), figures(), figures(3)] == [(0, 0), (0, 8), (3, 5)]
    assert [figures(0, block) for block in (0, 4, 7)] == [(0, 0), (0, 4), (0, 7)]
    assert [figures(3, block) for block in (0, 2)] == [(3, 0), (3, 2)]
    assert engine.outputs[engine.complete(prompt).request_id][-1].kv_transfer_params is None


@pytest.mark.parametrize(
    "params",
    [
        {"kvcache_store": False},
        {"kvcache_store": "?"},
        {"kvcache_stor": False},
        {"KVCache-Store": False},
        {"lmcache.skip_save": True},
    ],
    ids=str,
)
def test_a_request_that_opts_out_stores_nothing_but_still_loads(daemon, simulate, params):
    engine, prompt = simulate().attached(), fresh_prompt(4 * BLOCK + 1)
    engine.serve(prompt, 2 * BLOCK, params=params)
    assert daemon.status()["stored_bytes"] == 0
    assert [engine.serve(prompt), engine.serve(prompt, params=params)] == [0, 4 * BLOCK]


def test_an_unknown_key_is_logged_and_other_connectors_keys_are_left_alone(
    daemon, simulate, warnings
):
    engine, prompt = simulate().attached(), fresh_prompt(4 * BLOCK + 1)
    keys = ["kvcache_stor\n", "do_remote_decode", "kvcache_report"]
    assert [engine.serve(prompt, params={key: False}) for key in keys] == [0, 0, 4 * BLOCK]
    (warning,) = warnings
    assert "'kvcache_stor\\n'" in warning


def test_counts_equal_those_of_a_miss_a_half_hit_and_a_full_hit(daemon, simulate):
    engine, prompt = simulate(ranks=2).attached(), fresh_prompt(8 * BLOCK + 1)
    connector, counted = engine.scheduler.connector, []
    take, connector.get_kv_connector_stats = connector.get_kv_connector_stats, lambda: None
    for tokens in (prompt[: 4 * BLOCK + 1], prompt, prompt):
        engine.serve(tokens)
        counted.append(take())
    totals = counted[0].aggregate(counted[1]).aggregate(counted[2]).reduce()
    assert totals.pop("kvcache_load_seconds") > 0
    saved = totals.pop("kvcache_saved_seconds", 0)
    expected = {"lookups": 3, "loads": 2, "loaded_tokens": 12 * BLOCK, "stored_tokens": 8 * BLOCK}
    assert totals == {f"kvcache_{name}": count for name, count in expected.items()}
    assert connector._scheduler.stats.prefill_rate.tokens_per_second > 0
    eventually(lambda: daemon.status()["loaded_tokens"] == 12 * BLOCK)
    status = daemon.status()
    assert (status["looked_up_blocks"], status["hit_blocks"]) == (20, 12)
    assert status["saved_seconds"] == pytest.approx(saved, abs=1e-3)


@pytest.mark.parametrize(("has_run", "loaded", "steps"), [(0, {"a"}, 2), (1, {"a"}, 1), (0, (), 1)])
def test_only_an_empty_step_that_ended_a_load_is_followed_at_once(has_run, loaded, steps):
    results = [({0: "first"}, has_run), ({0: "second"}, True)]
    core = SimpleNamespace(step=iter(results).__next__, output_queue=queue.SimpleQueue())
    core.scheduler = SimpleNamespace(finished_recving_kv_req_ids=loaded)
    step_after_load.install(core, MethodWrappers())
    assert core.step() == results[steps - 1]
    sent = [core.output_queue.get() for _ in range(core.output_queue.qsize())]
    assert sent == [(0, "first")] * (steps - 1)
