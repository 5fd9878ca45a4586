"""A dead, frozen or full daemon costs only hits, and no page is reused while a copy touches it."""

import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.capacity import check_decode_capacity
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand

from harness.daemon import Daemon
from kvcache_connector import _native
from kvcache_connector.client.transfers import TransferQueue
from tests.fake_gpu import FakeGpu
from tests.sglang.simulation import Scheduler
from tests.support import eventually, fresh_prompt, frozen, idle_status

LENGTH, HIT = 257, 256
HYBRID = "window and state"


def free_slots(engine):
    return engine.on_each(lambda rank: rank.pools.allocator.available_size())


def step(engine, seconds):
    for _ in range(int(seconds / 0.01)):
        engine.on_each(lambda rank: rank.cache.check_hicache_events())
        time.sleep(0.01)


def is_attached(daemon, clients):
    return len(daemon.status()["clients"]) == clients


@pytest.mark.parametrize("kind", ["full attention", HYBRID])
def test_caching_starts_when_a_daemon_does(simulate, socket, tmp_path, warnings, kind):
    engine, prompt = simulate(kind, ranks=2), fresh_prompt(LENGTH)
    assert [engine.serve(prompt), engine.reload(prompt)] == [0, 0]
    assert "serving uncached until a daemon answers" in warnings[0]
    with Daemon(socket, "32MiB", tmp_path / "log") as daemon:
        eventually(lambda: is_attached(daemon, 3))
        assert [engine.reload(prompt), engine.reload(prompt)] == [0, HIT]


@pytest.mark.parametrize("kind", ["full attention", HYBRID])
def test_a_prefix_that_the_daemon_has_lost_is_stored_again(simulate, socket, tmp_path, kind):
    prompt = fresh_prompt(LENGTH)
    with Daemon(socket, "32MiB", tmp_path / "first.log") as daemon:
        engine = simulate(kind, ranks=2)
        engine.serve(prompt[:129])
        daemon.kill()
    with Daemon(socket, "32MiB", tmp_path / "second.log") as daemon:
        eventually(lambda: is_attached(daemon, 3))
        assert [engine.serve(prompt), engine.reload(prompt)] == [128, HIT]


def test_a_frozen_daemon_delays_a_request_only_briefly(daemon, simulate):
    engine, prompt = simulate(ranks=2, linker={"lookup_timeout_ms": 70}), fresh_prompt(LENGTH)
    engine.serve(prompt)
    with frozen(daemon):
        started = time.monotonic()
        assert [engine.reload(prompt) for _ in range(3)] == [0, 0, 0]
        assert time.monotonic() - started < 10
    eventually(lambda: engine.reload(prompt) == HIT)


@pytest.mark.parametrize("kind", ["full attention", HYBRID])
def test_a_load_whose_daemon_dies_is_recomputed(daemon, simulate, kind):
    engine, prompt = simulate(kind, ranks=2), fresh_prompt(LENGTH)
    engine.serve(prompt)
    engine.flush()
    request = engine.add(prompt)
    eventually(lambda: daemon.status()["lookups"] == 2)
    daemon.kill()
    assert engine.run(request) == 0


def test_a_full_pool_keeps_what_fits(simulate, socket, tmp_path):
    with Daemon(socket, "2MiB", tmp_path / "log") as daemon:
        engine, prompts = simulate(), [fresh_prompt(LENGTH) for _ in range(48)]
        assert {engine.serve(prompt) for prompt in prompts} == {0}
        hits = [engine.reload(prompt) for prompt in reversed(prompts)]
        assert 0 < sum(hits) < HIT * len(prompts)
        assert idle_status(daemon)["leases"] == 0


@pytest.mark.parametrize("kind", ["full attention", HYBRID])
def test_an_aborted_load_keeps_its_pages_until_it_has_stopped(daemon, simulate, kind):
    engine, prompt = simulate(kind, ranks=2), fresh_prompt(LENGTH)
    engine.serve(prompt)
    engine.flush()
    unused, request = free_slots(engine), engine.add(prompt)
    eventually(lambda: daemon.status()["lookups"] == 2)
    with frozen(daemon):
        step(engine, 0.05)
        engine.abort(request)
        step(engine, 0.1)
        assert free_slots(engine) != unused
    engine.on_each(Scheduler.settle)
    assert free_slots(engine) == unused
    assert engine.serve(prompt) == HIT


def test_a_flush_waits_for_the_copies_in_flight(daemon, simulate):
    engine, prompts = simulate(), [fresh_prompt(LENGTH) for _ in range(20)]
    for prompt in prompts:
        assert engine.run(engine.add(prompt)) == 0
        engine.add(prompts[0])
        engine.flush()  # This overwrites every page.
    assert [engine.reload(prompt) for prompt in prompts] == [HIT] * len(prompts)


def begin(work, engine, daemon):
    """Leaves that work pending on every rank. Returns the request that waits for it, if any."""
    prompt = fresh_prompt(LENGTH)
    engine.run(engine.add(prompt))
    request = None
    if work != "store":
        engine.on_each(Scheduler.settle)
        if work == "load":
            engine.flush()
        # A lookup locks the hit in SGLang's own cache.
        request = engine.add(prompt + fresh_prompt(16))
        eventually(lambda: daemon.status()["lookups"] == 2)
    while work == "load" and not engine.ranks[0].cache.linker.prefetch_size("kv"):
        engine.on_each(lambda rank: rank.cache.check_hicache_events())
    assert all(rank.has_copies for rank in engine.ranks)
    return request


@pytest.mark.parametrize("work", ["store", "lookup", "load"])
@pytest.mark.parametrize(
    ("control", "hit"),
    [
        *(("UpdateWeightFromDiskReqInput", 0), ("EndWeightUpdateReqInput", 0)),
        *(("FlushCacheReqInput", HIT), ("ReleaseMemoryOccupationReqInput", HIT)),
        *(("CheckpointReqInput", HIT), ("PdRoleSwitchReqInput", HIT)),
        ("UpdateCacheLinkerReqInput", HIT),
    ],
)
def test_no_copy_keeps_sglang_from_being_idle(daemon, simulate, work, control, hit):
    engine = simulate(ranks=2)
    request = begin(work, engine, daemon)
    engine.send(control, tags=None)
    assert not any(rank.has_copies for rank in engine.ranks)
    if request is not None:  # It stays queued through a flush, as in a paused engine.
        engine.flush()
        engine.on_each(lambda rank: rank.waiting_queue.append(request[rank.rank]))
        assert engine.run(request) == hit


@pytest.mark.parametrize("work", ["store", "lookup", "load"])
@pytest.mark.parametrize("kind", ["full attention", HYBRID])
def test_a_running_request_can_have_the_pages_of_any_copy(daemon, simulate, kind, work):
    engine = simulate(kind, ranks=2)
    (unused,) = set(free_slots(engine))
    request = begin(work, engine, daemon)

    def can_decode(rank):
        return check_decode_capacity(rank.cache, rank.pools.allocator, num_tokens=unused)

    assert engine.on_each(can_decode) == [True, True]  # SGLang aborts the request otherwise.
    assert request is None or engine.run(request) == HIT


@pytest.mark.parametrize("work", ["store", "lookup", "load"])
def test_a_new_request_can_have_the_recurrent_state_of_any_copy(daemon, simulate, work):
    engine = simulate("state")
    (rank,) = engine.ranks
    slots = rank.pools.allocator.state_slots
    unused = slots.available_size()
    begin(work, engine, daemon)
    rank.cache.evict_for_alloc(KVDemand(state_slots=unused))
    assert slots.available_size() == unused  # SGLang's scheduler crashes otherwise.


def test_a_running_request_does_not_wait_for_a_slow_tier(
    simulate, socket, tmp_path, valkey, monkeypatch
):
    flags, prompt = [f"--remote={valkey.url}", "--remote-timeout=30s"], fresh_prompt(LENGTH)
    with Daemon(socket, "32MiB", tmp_path / "first.log", args=flags):
        simulate().serve(prompt)
    with Daemon(socket, "32MiB", tmp_path / "second.log", args=flags), ExitStack() as stack:
        engine, submit = simulate(), TransferQueue.submit
        (rank,), (unused,) = engine.ranks, free_slots(engine)

        def freeze_and_submit(*args):
            stack.enter_context(frozen(valkey))
            submit(*args)

        monkeypatch.setattr(TransferQueue, "submit", freeze_and_submit)
        engine.add(prompt)
        eventually(lambda: step(engine, 0.05) or rank.cache.linker.prefetch_size("kv") == HIT)
        step(engine, 0.1)
        assert rank.cache.linker.prefetch_size("kv") == HIT
        started = time.monotonic()
        assert check_decode_capacity(rank.cache, rank.pools.allocator, num_tokens=unused)
        assert time.monotonic() - started < 3  # A stalled load ends by itself after 5 s.


def test_a_load_goes_on_if_eviction_makes_enough_room(daemon, simulate):
    engine = simulate()
    begin("load", engine, daemon)
    (rank,), (free,) = engine.ranks, free_slots(engine)
    rank.cache.evict_for_alloc(KVDemand(full_tokens=free))
    assert rank.cache.linker.prefetch_size("kv") == HIT


def test_only_one_store_is_tried_while_there_is_no_daemon(simulate, socket, tmp_path, monkeypatch):
    engine, prompt, batches = simulate(), fresh_prompt(LENGTH), []
    submit = TransferQueue.submit
    monkeypatch.setattr(TransferQueue, "submit", lambda *args: batches.append(submit(*args)))
    for end in range(17, LENGTH + 1, 16):
        engine.serve(prompt[:end])
    assert len(batches) == 1
    with Daemon(socket, "32MiB", tmp_path / "log") as daemon:
        eventually(lambda: is_attached(daemon, 2))
        prompt += fresh_prompt(16)
        assert [engine.serve(prompt), engine.reload(prompt)] == [HIT, HIT + 16]


@pytest.mark.parametrize("kind", ["full attention", "MLA and state"])
def test_an_engine_on_two_hosts_loads_what_both_have(daemon, simulate, socket, tmp_path, kind):
    prompt = fresh_prompt(LENGTH)
    with Daemon(socket.with_name("other"), "32MiB", tmp_path / "other.log") as other:
        engine = simulate(kind, ranks=2, sockets=[socket, other.socket])
        assert [engine.serve(prompt), engine.reload(prompt)] == [0, HIT]
        assert all(idle_status(own)["loaded_bytes"] > 0 for own in (daemon, other))
    assert engine.reload(prompt) == 0


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    return FakeGpu(tmp_path_factory.mktemp("fake-gpu"))


@pytest.mark.parametrize("kind", ["full attention", "MLA with an indexer", HYBRID])
def test_gpu_copies_wait_for_the_forward_pass(daemon, simulate, runtime, monkeypatch, kind):
    """The GPU is a fake driver, whose model stream the test can stall."""
    current = [SimpleNamespace(cuda_stream=0)]

    class Entered:
        def __init__(self, stream):
            self._stream = stream

        def __enter__(self):
            current.append(self._stream)

        def __exit__(self, *_):
            current.pop()

    layout = _native.Layout
    monkeypatch.setenv("KVCACHE_GPU_DRIVER", str(runtime.library))
    monkeypatch.setattr(torch.cuda, "stream", Entered)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current[-1])
    monkeypatch.setattr(
        _native, "Layout", lambda tensors, pages: layout(list(map(runtime.adopt, tensors)), pages)
    )
    engine, prompt = simulate(kind, forward_stream=runtime.stream), fresh_prompt(LENGTH)
    (rank,) = engine.ranks
    monkeypatch.setattr(rank, "write", runtime.queue_write)
    with runtime.stalled():
        assert engine.run(engine.add(prompt)) == 0
        step(engine, 0.2)
        assert rank.cache.linker.pending_offloads
    engine.on_each(Scheduler.settle)
    engine.flush()
    with runtime.stalled():
        request = engine.add(prompt)
        step(engine, 0.2)
        assert rank.cache.linker.prefetches
    assert engine.run(request) == HIT
