"""`kvcache plan --live`, on the traffic of vLLM's real scheduler."""

import json
import subprocess
import time
from types import SimpleNamespace

import pytest

from harness.daemon import Daemon
from harness.process import ProcessError, installed_program
from tests.simulation import BLOCK, OLDEST, PAGE_BYTES
from tests.support import eventually, fresh_prompt

USERS, TURNS, PAGES = 6, 4, 40
REQUESTS = USERS * TURNS


def chat(engine, pause=0):
    """Each user sends each answer back. Returns the hit rate after the first turn."""
    system = fresh_prompt(2 * BLOCK)
    histories, requests = [system] * USERS, []
    for _ in range(TURNS):
        for user, history in enumerate(histories):
            requests.append(engine.add(history + fresh_prompt(BLOCK + 3), max_tokens=2 * BLOCK))
            engine.drain()
            time.sleep(pause)
            histories[user] = list(requests[-1].all_token_ids)
    counted = requests[USERS:]
    return sum(map(engine.cached_tokens, counted)) / sum(own.num_prompt_tokens for own in counted)


def plan_after(daemon, requests, *flags):
    """Waits for the engine's last report."""

    def has_all():
        try:
            return daemon.plan(*flags)["workload"]["requests"] == requests
        except ProcessError:
            return False

    eventually(has_all)
    return daemon.plan(*flags)


def test_it_predicts_what_a_smaller_cache_then_gives(simulate, socket, tmp_path):
    with Daemon(socket, "8MiB", tmp_path / "log") as daemon:
        engine = simulate(pages=PAGES).attached()
        # The replay keeps the times of arrival, and requests that overlap in it hit differently.
        with_pool = chat(engine, pause=0.1)
        plan = plan_after(daemon, REQUESTS, "--dram=8MiB")
        with pytest.raises(ProcessError, match="give --kv-cache-memory"):
            daemon.plan("--gpu-mem=0.9")
    engine.forget()
    alone = chat(engine)

    assert plan["kv_bytes_per_token"] == PAGE_BYTES // BLOCK
    assert plan["engine_capacity_tokens"] == (PAGES - 1) * BLOCK
    assert plan["live"]["observed"]["hit_rate"] == pytest.approx(with_pool)
    # Only the new message and a partial block are computed, so the answers have hit too.
    assert with_pool > 0.8 > 0.5 > alone
    predicted = [point["hit_rate"]["total"] for point in plan["points"]]
    # vLLM 0.19 evicts cached pages before partial ones, which the planner does not model.
    lost = 0.05 if OLDEST else 0
    assert predicted == pytest.approx([alone + lost, with_pool], abs=0.01)
    assert plan["live"]["present"]["dram_bytes"] == 8 << 20
    assert plan["speeds"]["link"]["source"] == "measured by the daemon"


def test_it_says_what_to_name_and_plans_for_that_engine_alone(simulate, daemon):
    with pytest.raises(ProcessError, match="no engine has finished a request"):
        daemon.plan()
    for name, requests in (("one", 8), ("other", 12)):
        same_id = {"engine_id": "twin"}
        engine = simulate(engine_args={"served_model_name": name}, transfer=same_id).attached()
        for _ in range(requests):
            engine.serve(fresh_prompt(2 * BLOCK))
        plan = plan_after(daemon, requests, "--model", name)
        assert plan["model_name"] == name
        assert "vllm serve MODEL " in plan["flags"]["command"]
    assert any("1 other engine" in note for note in plan["notes"])
    assert daemon.plan("--engine", plan["live"]["engine"])["model_name"] == "other"
    with pytest.raises(ProcessError, match=r"(?s)name one:.*--model other, 12.*--model one, 8"):
        daemon.plan()
    with pytest.raises(ProcessError, match="no such engine"):
        daemon.plan("--model", "third")


def test_only_the_named_model_counts_in_a_trace_of_two(simulate, model, socket, tmp_path):
    trace, prompt = tmp_path / "trace.jsonl", fresh_prompt(4 * BLOCK)
    with Daemon(socket, "8MiB", tmp_path / "log", args=[f"--record-trace={trace}"]):
        for name, requests in ((str(model), 3), ("other", 5)):
            engine = simulate(engine_args={"served_model_name": name}).attached()
            for _ in range(requests):
                engine.serve(prompt + fresh_prompt(BLOCK))

    def workload(*flags):
        command = [installed_program("kvcache"), "plan", "--json", "--gpu=h100", "--dram=1GiB"]
        output = subprocess.check_output([*command, "--model", model, "--trace", trace, *flags])
        return json.loads(output)["workload"]

    assert [workload()["requests"], workload("--trace-model=other")["requests"]] == [3, 5]
    assert workload()["working_set_tokens"] == 4 * BLOCK


def test_an_engine_that_cannot_be_described_is_still_cached(simulate, daemon, monkeypatch):
    from kvcache_connector.vllm.scheduler import description

    monkeypatch.setattr(description, "hit_unit", lambda _: 1 / 0)
    engine, prompt = simulate().attached(), fresh_prompt(2 * BLOCK + 1)
    engine.serve(prompt)
    assert engine.serve(prompt) == 2 * BLOCK
    with pytest.raises(ProcessError, match="no engine has finished a request"):
        daemon.plan()


def test_a_gpu_share_that_vllm_chose_itself_is_reported(simulate, daemon, monkeypatch):
    from kvcache_connector.vllm.scheduler import description

    describe = description._describe

    def on_a_gpu(config, parts, _, core):
        cache = SimpleNamespace(
            gpu_memory_utilization=None,
            resolved_gpu_memory_utilization=1.0,
            kv_cache_memory_bytes=None,
            num_gpu_blocks_override=None,
        )
        executor = SimpleNamespace(collective_rpc=lambda _: [(80 << 30, 1 << 30)])
        config = SimpleNamespace(**vars(config) | {"cache_config": cache})
        core = SimpleNamespace(scheduler=core.scheduler, model_executor=executor)
        return describe(config, parts, "NVIDIA H200", core)

    monkeypatch.setattr(description, "_describe", on_a_gpu)
    engine = simulate().attached()
    for _ in range(12):
        engine.serve(fresh_prompt(2 * BLOCK))
    assert plan_after(daemon, 12)["live"]["present"]["gpu_mem"] == 1.0
