"""A request passes through the phases that `scheduler/request.py` draws, in a simulated engine."""

import collections

import pytest
from vllm.lora.request import LoRARequest

from kvcache_connector.vllm.scheduler.request import RequestState
from tests.simulation import BLOCK, LOADING
from tests.support import fresh_prompt, frozen

PROMPT = fresh_prompt(8 * BLOCK + 5)


@pytest.fixture
def phases(monkeypatch):
    """Gives the phases that a request has had. LOOKING_UP can be left out, as timing decides it."""
    seen = collections.defaultdict(list)

    def record(state, name, value):
        object.__setattr__(state, name, value)
        if name == "phase" and seen[state.request.request_id][-1:] != [value.name]:
            seen[state.request.request_id].append(value.name)

    def of(request, without="LOOKING_UP"):
        return " ".join(name for name in seen[request.request_id] if name != without)

    monkeypatch.setattr(RequestState, "__setattr__", record)
    return of


def test_a_miss_skips_the_load_and_a_hit_does_not(daemon, simulate, phases):
    engine = simulate().attached()
    miss, hit = engine.complete(PROMPT), engine.complete(PROMPT)
    assert engine.skipped(hit) == 8 * BLOCK
    assert phases(miss) == "IDENTIFYING QUEUED ALLOCATING RUNNING FINISHED"
    assert phases(hit) == "IDENTIFYING QUEUED ALLOCATING LOADING RUNNING FINISHED"


def test_a_request_waits_for_a_slow_lookup_and_can_be_aborted_there(daemon, simulate, phases):
    engine = simulate().attached()
    with frozen(daemon):
        request = engine.add(PROMPT)
        engine.step()
        engine.abort(request)
    assert phases(request, without=None) == "IDENTIFYING QUEUED LOOKING_UP FINISHED"


def test_a_request_whose_load_fails_runs_all_the_same(daemon, simulate, phases):
    engine = simulate(delays=[3]).attached()
    engine.serve(PROMPT)
    engine.forget()
    engine.fail_load(0)
    request = engine.add(PROMPT)
    engine.step_until(lambda: request.status == LOADING)
    engine.drain()
    assert phases(request) == "IDENTIFYING QUEUED ALLOCATING LOADING LOAD_FAILED RUNNING FINISHED"


def test_a_preempted_request_queues_again(daemon, simulate, phases):
    engine = simulate(pages=12).attached()
    requests = [engine.add(fresh_prompt(3 * BLOCK - 2), BLOCK + 8) for _ in range(3)]
    engine.drain()
    preempted = next(request for request in requests if request.num_preemptions)
    assert phases(preempted).startswith("IDENTIFYING QUEUED ALLOCATING RUNNING QUEUED ")
    assert phases(preempted).endswith(" RUNNING FINISHED")


def test_a_request_that_no_key_can_describe_is_served_uncached(daemon, simulate, phases, tmp_path):
    engine = simulate().attached()
    request = engine.complete(PROMPT, lora_request=LoRARequest("a", 1, str(tmp_path / "absent")))
    assert phases(request) == "IDENTIFYING UNCACHED FINISHED"
