"""Resets, pauses and weight updates in a running engine."""

import threading

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from kvcache_connector.client import checksum
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.identity import adapters, contents
from tests.simulated_caches import FULL, STATE, WINDOW
from tests.simulation import BLOCK, LOADING, OLDEST, both_schedulers
from tests.support import eventually, fresh_prompt, write_adapter

HIT = 4 * BLOCK
PROMPT = fresh_prompt(HIT + 5)
DONE = RequestStatus.FINISHED_LENGTH_CAPPED


def write_in_place(worker):
    worker.model.weight.data[3, 4] += 1


def repack(worker):
    worker.model.repacked = torch.nn.Parameter(torch.empty(0))


UPDATES = {
    "in place": write_in_place,
    "repacked": repack,
    "load_weights": lambda worker: worker.model.load_weights([]),
    "reload_weights": lambda worker: worker.reload_weights(),
    "update_weights": lambda worker: worker.update_weights(),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("order", ["reset after", "reset before", "in a pause", "unannounced"])
def test_after_an_update_old_entries_miss_and_new_ones_hit(daemon, simulate, update, order):
    engine, longer = simulate(ranks=2).attached(), PROMPT + fresh_prompt(HIT)
    engine.serve(PROMPT)
    engine.weights += 1
    if order != "reset after":
        engine.forget()
    if order == "in a pause":
        engine.pause()
    if order.startswith("reset"):
        engine.collective_rpc(UPDATES[update])
    else:
        UPDATES[update](engine.model_executor.workers[1])
    if order in ("reset after", "unannounced"):
        engine.forget()
    request = engine.add(longer)
    if order == "in a pause":
        engine.resume_scheduler()
    engine.drain()
    assert [engine.skipped(request), engine.serve(longer)] == [0, 2 * HIT]
    assert simulate(ranks=2).attached().serve(longer) == HIT


def test_an_update_from_another_thread_is_never_stored_under_the_old_keys(daemon, simulate):
    engine = simulate(engine_args={"enable_prefix_caching": False}).attached()
    engine.serve(PROMPT)
    engine.model_executor.workers[0].model.load_weights([])
    engine.weights += 1
    longer = PROMPT + fresh_prompt(HIT)
    requests = []
    for _ in range(3):
        requests.append(engine.add(longer))
        engine.drain()
    assert [engine.skipped(requests[0]), engine.skipped(requests[2])] == [0, 2 * HIT]
    assert simulate().attached().serve(longer) == HIT


@pytest.mark.parametrize("moment", ["at start", "after a reply", "after a reset"])
def test_an_engine_in_the_callers_process_checks_whenever_it_has_been_idle(
    daemon, simulate, monkeypatch, moment
):
    simulate(engine_args={"enable_prefix_caching": False}).attached().serve(PROMPT)
    monkeypatch.setattr(engine_config, "runs_in_callers_process", lambda: True)
    engine = simulate(engine_args={"enable_prefix_caching": False}).attached()
    if moment != "at start":
        assert engine.serve(PROMPT) == HIT
    if moment == "after a reset":
        engine.forget()
    write_in_place(engine.model_executor.workers[0])
    engine.weights += 1
    request = engine.add(PROMPT)
    engine.drain()
    assert engine.skipped(request) == 0


def test_untouched_weights_keep_their_hits_and_plain_serving_never_reads_them(daemon, simulate):
    engine = simulate().attached()
    engine.serve(PROMPT)
    engine.collective_rpc(lambda worker: None)
    assert engine.serve(PROMPT) == HIT
    calls = len(engine.model_executor.calls)
    engine.add(fresh_prompt(HIT), max_tokens=20)
    engine.drain()
    assert len(engine.model_executor.calls) == calls


def test_old_pages_in_vllms_own_cache_are_not_stored_after_an_update(daemon, simulate, warnings):
    engine = simulate().attached()
    engine.serve(PROMPT)
    engine.collective_rpc(write_in_place)
    for _ in range(3):
        request = engine.add(PROMPT)
        engine.drain()
        assert engine.skipped(request) == HIT
    assert any("reset it, and stores resume" in warning for warning in warnings)
    engine.weights += 1
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_the_checksum_sees_changes_that_cancel_in_a_sum(dtype):
    weights = torch.arange(50 * 63.0).remainder(97).view(50, 63).to(dtype)
    swapped, last, stepped = weights.clone(), weights.clone(), weights.clone()
    swapped[0], swapped[32] = weights[32], weights[0]
    last[-1, -1] = 0
    stepped.view(torch.uint8).view(-1)[[8, 16]] += torch.tensor([1, 255], dtype=torch.uint8)
    variants = [weights, swapped, last, stepped, weights.T, weights.view(-1)[1:], weights[0, 1]]
    assert len({checksum.of([variant]) for variant in variants}) == len(variants)
    assert checksum.of([weights.clone()]) == checksum.of([weights])


@both_schedulers
@pytest.mark.parametrize("caches", [[FULL], [FULL, WINDOW, STATE]][: 1 if OLDEST else 2], ids=len)
@pytest.mark.parametrize("pauses", [False, True], ids=["running", "paused"])
def test_a_reset_succeeds_whatever_is_in_flight(daemon, simulate, run_ahead, caches, pauses):
    if OLDEST and run_ahead and pauses:
        pytest.skip("vLLM 0.19 hangs a request that is paused at its last token, connector or not")
    options = {"caches": caches, "pages": 256, "run_ahead": run_ahead}
    engine = simulate(ranks=2, delays=[1, 4], **options).attached()
    states = set()
    for steps in range(1, 10):
        cached = [fresh_prompt(HIT + 5) for _ in range(3)]
        for prompt in cached:
            engine.serve(prompt)
        engine.forget()
        requests = [engine.announce(prompt, 9) for prompt in [fresh_prompt(HIT), *cached]]
        for _ in range(steps):
            engine.step()
        states |= {request.status for request in requests}
        engine.abort(requests.pop())
        if pauses:
            engine.pause()
        assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.wipe()
        engine.resume_scheduler()
        engine.drain()
        assert {request.status for request in requests} == {DONE}
        assert engine.serve(cached[0]) == HIT
    assert {LOADING, RequestStatus.RUNNING} <= states
    eventually(lambda: daemon.status()["leases"] == 0)


def test_a_reset_straight_after_a_reply_succeeds_and_its_blocks_are_stored(daemon, simulate):
    engine = simulate(delays=[10**9]).attached()
    request = engine.announce(PROMPT)
    engine.step_until(request.is_finished)
    assert engine.scheduler.reset_prefix_cache()
    engine.wipe()
    engine.drain()
    assert simulate().attached().serve(PROMPT) == HIT


class InMemory(LoRARequest):
    """A request with the adapter's tensors in memory, as training frameworks make them."""


@pytest.mark.parametrize("kind", [LoRARequest, InMemory])
def test_an_adapter_that_the_worker_took_from_elsewhere_is_not_cached(
    daemon, simulate, tmp_path, kind
):
    x, y = (str(write_adapter(tmp_path / name, name.encode())) for name in "xy")
    engine, lora, longer = simulate().attached(), LoRARequest("a", 1, x), PROMPT + fresh_prompt(HIT)
    load = engine.model_executor.workers[0].model_runner.lora_manager._load_adapter
    load(lora)
    assert [engine.serve(PROMPT, lora_request=lora) for _ in range(2)] == [0, HIT]
    load(kind("a", 1, y if kind is LoRARequest else x))
    assert engine.serve(longer, variant="swapped", lora_request=lora) == 0
    assert simulate().attached().serve(longer, lora_request=lora) == HIT


def test_an_adapters_files_that_hang_hold_up_no_other_request(
    daemon, simulate, tmp_path, monkeypatch
):
    lora, thawed = LoRARequest("a", 1, str(write_adapter(tmp_path / "x", b"x"))), threading.Event()
    engine, scan = simulate().attached(), adapters.scan
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "scan", lambda own: thawed.wait(30) and scan(own))
        patch.setattr(contents, "_TIMEOUT_S", 30)
        adapted, plain = engine.add(PROMPT, lora_request=lora), engine.add(fresh_prompt(HIT))
        engine.step_until(plain.is_finished)
        assert not adapted.is_finished()
        patch.setattr(contents, "_TIMEOUT_S", 0)
        engine.drain()
    assert adapted.status == DONE
    thawed.set()
    eventually(lambda: engine.serve(PROMPT, lora_request=lora) == HIT)
