"""Beside another connector, under vLLM's MultiConnector. tests/models has a real one."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.request import RequestStatus

from harness.daemon import connector_config
from kvcache_connector import KVCacheConnector
from kvcache_connector.vllm.compat import layouts
from tests.other_connector import LAYOUT
from tests.simulation import BLOCK, OLDEST, make_config, refused_on_oldest
from tests.support import eventually, fresh_prompt

HIT = 4 * BLOCK
OTHER = {
    "kv_connector": "OtherConnector",
    "kv_connector_module_path": "tests.other_connector",
    "kv_role": "kv_both",
}


@pytest.fixture(params=[1, -1], ids=["first", "second"])
def both(request, socket):
    children = [connector_config(socket, lookup_timeout_ms=1500), OTHER][:: request.param]
    return {
        "kv_connector": "MultiConnector",
        "kv_connector_module_path": None,
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {"connectors": children},
    }


def test_it_caches_and_only_the_other_connectors_failures_fail_a_request(daemon, simulate, both):
    engine, prompt = simulate(transfer=both, delays=[0]).attached(), fresh_prompt(HIT + 5)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, HIT]

    engine.forget()
    engine.fail_load(block=1)
    ours = engine.announce(prompt)
    # Its prompt is cached too, but a prefiller is waiting to hand it over.
    theirs = engine.add(prompt, params={"do_remote_prefill": True})
    if OLDEST:  # That release would otherwise fail to report it.
        theirs.num_cached_tokens = 0
    engine.drain()
    assert (ours.status, engine.skipped(ours)) == (RequestStatus.FINISHED_LENGTH_CAPPED, BLOCK)
    assert theirs.status == RequestStatus.FINISHED_ERROR


@refused_on_oldest
def test_what_the_other_connector_fails_to_fetch_is_loaded_and_not_counted(daemon, simulate, both):
    engine = simulate(transfer=both | {"kv_load_failure_policy": "recompute"}).attached()
    prompt = fresh_prompt(HIT + 5)
    engine.serve(prompt)
    request = engine.complete(prompt, params={"do_remote_prefill": True})
    # A vLLM that marks a failed load lets that request load from no connector again.
    assert engine.skipped(request) == (0 if hasattr(request, "has_failed_kv_load") else HIT)
    engine.serve([1])
    eventually(lambda: daemon.status()["total"]["prompt_tokens"] == len(prompt) + 1)


def test_the_layout_is_left_to_the_other_connector(model, socket, both, monkeypatch):
    monkeypatch.setattr(layouts, "preferred", lambda _: "BLNHC")
    assert KVCacheConnector.get_required_kvcache_layout(make_config(model, socket)) == "BLNHC"
    config = make_config(model, socket, transfer=both)
    assert MultiConnector.get_required_kvcache_layout(config) == LAYOUT
