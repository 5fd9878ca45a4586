"""Loads and stores under vLLM's real schedulers, with a real daemon."""

import random

import pytest
from vllm.v1.request import RequestStatus

from tests.simulation import BLOCK, PAGE_BYTES
from tests.support import eventually, fresh_prompt

LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS
both_schedulers = pytest.mark.parametrize("run_ahead", [False, True], ids=["sync", "async"])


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
    first = engine.add(fresh_prompt(5), max_tokens=3 * BLOCK)
    engine.drain()
    assert engine.serve([*first.all_token_ids, 1, 2]) == 3 * BLOCK


def test_rejected_drafts_are_never_stored(daemon, simulate):
    ngram = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}
    engine = simulate(engine_args={"speculative_config": ngram}).attached()
    request = engine.add(fresh_prompt(5), max_tokens=4 * BLOCK)
    engine.step_until(lambda: request.num_output_tokens > 0)
    while not request.is_finished():
        engine.draft(request, good=1, bad=3)
        engine.step()
    engine.drain()
    assert engine.computed[request.request_id] > 2 * request.num_tokens
    assert simulate().attached().serve(list(request.all_token_ids)) == 4 * BLOCK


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
    leader, follower = engine.add(prompt), engine.add(prompt)
    engine.step_until(lambda: leader.status == LOADING)
    assert follower.status == RequestStatus.WAITING
    engine.abort(leader)
    engine.step_until(lambda: follower.status == LOADING, timeout=2)
    engine.drain()
    assert engine.skipped(follower) == 8 * BLOCK
    engine.forget()


def holding(socket, hold=True):
    return {"kv_connector_extra_config": {"socket": str(socket), "hold_followers": hold}}


@both_schedulers
@pytest.mark.parametrize("hold", [False, True])
def test_held_followers_start_one_step_after_their_leaders_last_chunk(
    daemon, simulate, socket, run_ahead, hold
):
    engine = simulate(transfer=holding(socket, hold), run_ahead=run_ahead).attached()
    prompt = fresh_prompt(15 * BLOCK + 5)
    leader, *followers = [engine.add(prompt) for _ in range(4)]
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
    leader, follower = engine.add(prompt), engine.add(prompt)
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
    rng = random.Random(seed)
    engine = simulate(pages=24, ranks=2, delays=[2, 7], run_ahead=run_ahead).attached()
    stems = [fresh_prompt(rng.randrange(1, 7 * BLOCK)) for _ in range(8)]
    requests, aborted_while = [], set()
    for _ in range(60):
        prompt = rng.choice(stems) + fresh_prompt(rng.choice([0, 3, BLOCK]))
        requests.append(engine.add(prompt, max_tokens=rng.choice([1, 40, 130])))
        for _ in range(rng.randrange(30)):
            engine.step()
            live = [request for request in requests if not request.is_finished()]
            for victim in live:
                chance = 0.05 if victim.status == LOADING else 0.001
                if victim.status not in aborted_while or rng.random() < chance:
                    aborted_while.add(victim.status)
                    engine.abort(victim)
    engine.drain()
    assert sum(request.num_preemptions for request in requests) > 0
    assert {LOADING, RequestStatus.WAITING, RequestStatus.RUNNING} <= aborted_while
    engine.forget()
    eventually(lambda: daemon.status()["leases"] == 0)

    # Whatever was stored in that turmoil must be right, which the model checks as it reads.
    replay = simulate(ranks=2).attached()
    hits = sum(replay.serve(list(request.all_token_ids)) for request in requests)
    assert hits > 0.5 * sum(request.num_tokens for request in requests)
