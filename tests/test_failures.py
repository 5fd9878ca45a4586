"""An absent, dead, frozen or full daemon costs hits, and nothing else."""

import collections
import time
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

from harness.daemon import Daemon, connector_config
from kvcache_connector import _native
from kvcache_connector.vllm.compat import versions
from tests.simulation import BLOCK, OLDEST, PAGE_BYTES
from tests.support import eventually, fresh_prompt, frozen


def begin_reload(engine, prompt):
    """Returns once the scheduler has promised the hit, and before any rank has a lease."""
    engine.serve(prompt)
    engine.forget()
    request = engine.add(prompt)
    engine.step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    return request


def test_an_engine_warns_once_and_attaches_to_each_new_daemon(simulate, socket, tmp_path, warnings):
    engine, prompt = simulate(), fresh_prompt(4 * BLOCK + 1)
    assert [engine.serve(prompt) for _ in range(3)] == [0, 0, 0]
    assert len(warnings) == 1
    assert f"no daemon is listening on {socket}" in warnings[0]
    for _ in range(2):
        with Daemon(socket, "1MiB", tmp_path / "log"):
            eventually(lambda: engine.serve(prompt) == 4 * BLOCK)
        assert engine.serve(prompt) == 0


def test_a_new_cause_of_an_outage_is_logged_once(simulate, monkeypatch, warnings):
    """As when there was no daemon at first, and then one of another version starts."""
    client = mock.Mock()
    client.check_attached.side_effect = _native.DaemonError("no daemon")
    client.search.return_value.wait.side_effect = _native.DaemonError("another version")
    client.duplicates.return_value = client.search.return_value
    monkeypatch.setattr(_native, "Client", lambda *_: client)
    engine, prompt = simulate(), fresh_prompt(4 * BLOCK + 1)
    assert [engine.serve(prompt) for _ in range(3)] == [0, 0, 0]
    assert warnings == [
        f"kvcache: {cause}; serving uncached until a daemon answers"
        for cause in ("no daemon", "another version")
    ]


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_load_from_a_dead_daemon_is_recomputed(daemon, simulate, run_ahead):
    engine = simulate(ranks=2, delays=[2, 6], run_ahead=run_ahead).attached()
    prompt = fresh_prompt(8 * BLOCK + 5)
    leader = begin_reload(engine, prompt)
    follower = engine.add(prompt)
    daemon.stop()
    engine.drain()
    assert leader.status == follower.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert engine.skipped(leader) == 0
    engine.forget()


def test_a_failed_load_is_recomputed_under_the_fail_policy_too(daemon, simulate):
    engine = simulate(delays=[3], transfer={"kv_load_failure_policy": "fail"}).attached()
    request = begin_reload(engine, fresh_prompt(8 * BLOCK + 5))
    daemon.stop()
    engine.drain()
    assert (request.status, engine.skipped(request)) == (RequestStatus.FINISHED_LENGTH_CAPPED, 0)


def test_a_load_whose_tail_was_evicted_keeps_its_head(simulate, socket, tmp_path):
    with Daemon(socket, f"{128 * PAGE_BYTES}B", tmp_path / "log"):
        engine, other = simulate(delays=[3]).attached(), simulate().attached()
        prompt = fresh_prompt(8 * BLOCK + 5)
        engine.serve(prompt)
        engine.forget()
        request = engine.add(prompt)
        engine.step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        time.sleep(1.1)  # The daemon keeps a hit for one second.
        for blocks in (30, 30, 30, 30, 3):
            other.serve(fresh_prompt(blocks * BLOCK))
        engine.drain()
        assert engine.skipped(request) == 5 * BLOCK
        assert engine.serve(prompt) == 8 * BLOCK


def test_a_prompt_larger_than_the_pool_keeps_its_head(simulate, socket, tmp_path):
    with Daemon(socket, f"{128 * PAGE_BYTES}B", tmp_path / "log"):
        engine, prompt = simulate(ranks=8).attached(), fresh_prompt(30 * BLOCK)
        assert [engine.serve(prompt) for _ in range(2)] == [0, 16 * BLOCK]


def test_a_frozen_daemon_costs_only_hits(daemon, simulate, socket, warnings):
    settings = connector_config(socket, lookup_timeout_ms=300)
    engine, prompt = simulate(delays=[2], transfer=settings).attached(), fresh_prompt(8 * BLOCK + 5)
    loading = begin_reload(engine, prompt)
    with frozen(daemon):
        looking_up = engine.add(fresh_prompt(4 * BLOCK))
        engine.step_until(lambda: looking_up.is_finished() and loading.is_finished())
        engine.drain()
        assert engine.skipped(loading) == 0
        engine.forget()
    assert any("counts as a miss" in warning for warning in warnings)
    assert any("a load failed: the daemon is too slow" in warning for warning in warnings)
    eventually(lambda: engine.serve(prompt) == 8 * BLOCK)
    eventually(lambda: daemon.status()["leases"] == 0)


def test_while_one_lookup_is_overdue_no_request_waits_for_another(daemon, simulate, socket):
    engine = simulate(transfer=connector_config(socket, lookup_timeout_ms=50)).attached()
    with frozen(daemon):
        engine.serve(fresh_prompt(4 * BLOCK))
        request = engine.add(fresh_prompt(4 * BLOCK))
        engine.step()
        assert request.is_finished()


def test_a_lease_that_comes_too_late_is_returned_unused(daemon, simulate, socket):
    settings = connector_config(socket, lookup_timeout_ms=300)
    engine, prompt = simulate(delays=[2], transfer=settings).attached(), fresh_prompt(8 * BLOCK + 5)
    request = begin_reload(engine, prompt)
    with frozen(daemon):
        engine.drain()
        engine.forget()
    assert engine.skipped(request) == 0
    eventually(lambda: daemon.status()["hit_blocks"] == 8 and daemon.status()["leases"] == 0)
    assert not engine.tensors.any()
    assert daemon.status()["loaded_bytes"] == 0


def test_a_stalled_store_holds_up_no_request_for_the_same_prompt(daemon, simulate):
    stalled, other = simulate(ranks=2, delays=[0, 10**9]).attached(), simulate(ranks=2).attached()
    prompt = fresh_prompt(4 * BLOCK + 1)
    first = stalled.add(prompt, max_tokens=100)
    stalled.step_until(lambda: first.num_output_tokens > 1)
    eventually(lambda: daemon.status()["stored_bytes"] == 4 * PAGE_BYTES)
    assert [other.serve(prompt), other.serve(prompt)] == [0, 4 * BLOCK]


def test_lookups_that_lead_to_no_load_leave_the_whole_pool_usable(simulate, socket, tmp_path):
    with Daemon(socket, f"{128 * PAGE_BYTES}B", tmp_path / "log") as daemon:
        engine, prompt = simulate().attached(), fresh_prompt(8 * BLOCK + 5)
        engine.serve(prompt)
        for _ in range(1000):
            engine.abort(engine.announce(prompt))
        engine.drain()
        eventually(lambda: daemon.status()["lookups"] == 1001)
        time.sleep(1.1)  # The daemon keeps a hit for one second.
        others = [fresh_prompt(16 * BLOCK + 1) for _ in range(8)]
        assert [engine.serve(other) for other in others * 2] == [0] * 8 + [16 * BLOCK] * 8


@pytest.mark.parametrize("ending", ["done", "wait_for_save", "get_finished", "no call at all"])
def test_pages_of_a_failed_forward_pass_are_not_stored(daemon, simulate, ending):
    """The pages of the step that was queued behind it are not stored either."""
    engine = simulate(engine_args={"max_num_batched_tokens": 2 * BLOCK}).attached()
    (worker,) = engine.workers
    engine.announce(fresh_prompt(8 * BLOCK))
    worker.bind_connector_metadata(engine.scheduler.schedule().kv_connector_metadata)
    if ending == "done":
        worker.wait_for_save()
        eventually(lambda: daemon.status()["stored_bytes"] == 2 * PAGE_BYTES)
    try:
        raise MemoryError
    except MemoryError:
        if ending == "wait_for_save":
            worker.wait_for_save()
        elif ending == "get_finished":
            worker.get_finished(set())
    worker.bind_connector_metadata(engine.scheduler.schedule().kv_connector_metadata)
    worker.wait_for_save()
    reported = collections.Counter()

    def both_stores_ended():
        worker.get_finished(set())
        reported.update(getattr(worker.build_connector_worker_meta(), "ranks_done", ()))
        return len(reported) == 2

    eventually(both_stores_ended)
    assert daemon.status()["stored_bytes"] == (4 * PAGE_BYTES if ending == "done" else 0)


def test_a_slow_daemon_does_not_cost_a_long_prompt_its_place_in_the_queue(daemon, simulate):
    engine = simulate(pages=16).attached()
    running = engine.announce(fresh_prompt(8 * BLOCK), max_tokens=50)
    long, short = engine.announce(fresh_prompt(12 * BLOCK)), engine.add(fresh_prompt(5))
    eventually(lambda: daemon.status()["lookups"] == 2)
    engine.step_until(lambda: running.num_output_tokens > 5)
    with frozen(daemon):
        time.sleep(0.6)  # Its answer is now old enough to be asked for again.
        engine.step()
    assert long.status == short.status == RequestStatus.WAITING


@pytest.mark.skipif(OLDEST, reason="vLLM 0.19 has no such call")
@pytest.mark.parametrize("has_ended", [False, True], ids=["failed", "ended"])
def test_a_poll_starts_stores_only_after_the_forward_pass_has_ended(
    daemon, simulate, monkeypatch, has_ended
):
    monkeypatch.setattr(versions, "POLLS_FOR_TRANSFERS", True)
    engine = simulate().attached()
    engine.announce(fresh_prompt(4 * BLOCK + 1))
    (worker,), jobs = engine.workers, engine.scheduler.schedule().kv_connector_metadata
    worker.bind_connector_metadata(jobs)
    assert jobs.stores
    if has_ended:
        worker.finish_forward()
    worker.get_transfer_results(set())
    assert bool(jobs.stores) != has_ended
