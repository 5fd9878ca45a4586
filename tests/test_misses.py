"""Where each request's tokens came from, why the rest missed, and what the operator is told."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from harness.daemon import Daemon
from harness.process import installed_program
from tests.simulated_caches import FULL, STATE
from tests.simulation import BLOCK, PAGE_BYTES, refused_on_oldest
from tests.support import eventually, fresh_prompt

HIT = 10 * BLOCK


def prompt():
    return fresh_prompt(HIT + 5)


def report_of(engine, request):
    return engine.outputs[request.request_id][-1].kv_transfer_params["kvcache_report"]


def report(engine, tokens, params=None, **fields):
    params, variant = {"kvcache_report": True, **(params or {})}, fields.get("cache_salt") or ""
    return report_of(engine, engine.complete(tokens, params=params, variant=variant, **fields))


def miss(engine, tokens, params=None, **fields):
    return report(engine, tokens, params, **fields)["miss"]


def reported(daemon, requests):
    eventually(lambda: daemon.status()["total"]["requests"] == requests)
    return daemon.status()


def kvcache(daemon, *arguments):
    command = [installed_program("kvcache"), *arguments, "--socket", daemon.socket]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_new_prompt_a_longer_one_a_whole_hit_and_a_short_one(daemon, simulate):
    engine, first = simulate().attached(), prompt()
    assert miss(engine, first) == {"reason": "new", "at": 0}
    assert miss(engine, first + prompt()) == {"reason": "new", "at": HIT}
    assert report(engine, first) == {
        "local_tokens": 0,
        "loaded_tokens": HIT,
        "tiers": {"dram": HIT, "disk": 0, "remote": 0},
        "miss": None,
    }
    assert miss(engine, [1, 2]) == {"reason": "partial_block", "at": 0}
    total = reported(daemon, 4)["total"]
    assert total["prompt_tokens"] == 4 * len(first) + 2
    assert (total["loaded_tokens"], total["misses"]["new"]) == (2 * HIT, 2 * HIT)


def test_only_a_salted_request_is_told_of_a_changed_prefix_and_only_by_its_own_salt(
    daemon, simulate
):
    engine, document = simulate().attached(), prompt()

    def stamped(length, salt):
        return miss(engine, fresh_prompt(length) + document, cache_salt=salt)

    new = {"reason": "new", "at": 0}
    assert [stamped(4, None), stamped(9, None), stamped(4, "a"), stamped(4, "b")] == [new] * 4
    assert stamped(16, "a") == {"reason": "changed_prefix", "at": 0, "changed_tokens": 16}
    status = reported(daemon, 5)
    assert [(own["reason"], own["requests"]) for own in status["causes"][:2]] == [
        ("new", 3),
        ("changed_prefix", 2),
    ]
    text = kvcache(daemon, "explain").stdout
    assert "missed as changed_prefix, in 2 requests" in text
    assert "tokens change. Move the changing text to the end." in text


def test_a_prompt_that_waited_in_the_queue_is_not_taken_for_one_seen_before(daemon, simulate):
    engine, unstored = simulate().attached(), prompt()
    assert miss(engine, unstored, {"kvcache_store": False})["reason"] == "new"
    engine.forget()
    requests = [
        engine.announce(own, params={"kvcache_report": True}) for own in (prompt(), unstored)
    ]
    time.sleep(0.6)  # Each is then looked up again.
    engine.drain()
    assert [report_of(engine, own)["miss"]["reason"] for own in requests] == ["new", "not_stored"]
    assert daemon.status()["lookups"] == 5


def test_the_advised_pool_keeps_what_was_evicted(simulate, socket, tmp_path):
    def run(pool_bytes):
        with Daemon(socket, f"{pool_bytes}B", tmp_path / "log", args=["--policy=lru"]) as daemon:
            engine, first = simulate().attached(), prompt()
            for tokens in (first, *(prompt() for _ in range(19))):
                engine.serve(tokens)
            return miss(engine, first), reported(daemon, 21)["causes"]

    evicted, causes = run(128 * PAGE_BYTES)
    assert evicted == {"reason": "evicted", "at": 0, "pool_bytes": 200 * PAGE_BYTES}
    assert "A pool of 100 KiB" in causes[1]["advice"]
    assert run(-(-evicted["pool_bytes"] // 4096) * 4096)[0] is None


def test_a_clear_a_failed_load_an_outage_and_a_restart(daemon, simulate, socket, tmp_path):
    engine, first = simulate(delays=[0]).attached(), prompt()
    for salt in (None, "a"):
        miss(engine, first, cache_salt=salt)
    assert kvcache(daemon, "clear", "--all").returncode == 0
    assert miss(engine, first, cache_salt="a") == {"reason": "cleared", "at": 0}
    assert miss(engine, first) == {"reason": "new", "at": 0}
    engine.fail_load(4)
    assert miss(engine, first) == {"reason": "unavailable", "at": 4 * BLOCK}
    assert reported(daemon, 5)["total"]["misses"]["cleared"] == 2 * HIT
    daemon.stop()
    assert miss(engine, first) == {"reason": "unavailable", "at": 0}
    with Daemon(socket, "1MiB", tmp_path / "log") as restarted:
        assert reported(restarted, 1)["total"]["misses"]["unavailable"] == HIT
        assert miss(engine, first) == {"reason": "evicted", "at": 0, "pool_bytes": None}


def test_a_request_that_may_not_use_the_cache(daemon, simulate):
    engine, first = simulate().attached(), prompt()
    engine.serve(first)
    assert miss(engine, first, sampling={"prompt_logprobs": 0})["reason"] == "uncacheable"


@refused_on_oldest
def test_a_recurrent_model_that_has_no_state_where_prompts_part(daemon, simulate):
    engine, shared = simulate(caches=[FULL, STATE]).attached(), fresh_prompt(3 * BLOCK)
    misses = [miss(engine, shared + fresh_prompt(2 * BLOCK)) for _ in range(3)]
    assert [tuple(own.values()) for own in misses] == [("new", 0), ("no_state", 0), ("new", 96)]


def test_the_host_that_has_the_least_gives_the_reason(daemon, simulate, socket, stack, tmp_path):
    other = Path(stack.enter_context(tempfile.TemporaryDirectory()), "s")
    second = stack.enter_context(Daemon(other, "1MiB", tmp_path / "log"))
    engine, first = simulate(ranks=2, sockets=[socket, other]).attached(), prompt()
    assert miss(engine, first, cache_salt="a") == {"reason": "new", "at": 0}
    kvcache(second, "clear", "--all")
    misses = [miss(engine, first, cache_salt="a") for _ in range(2)]
    assert misses == [{"reason": "cleared", "at": 0}, None]


def test_each_tier_is_credited_with_its_own_tokens(simulate, socket, tmp_path, valkey):
    first, remote = prompt(), ["--remote", valkey.url]
    both = [*remote, f"--disk={tmp_path}/disk", "--disk-size=8MiB"]
    for blocks, flags in ((10, remote), (7, both)):
        with Daemon(socket, "1MiB", tmp_path / "log", args=flags) as daemon:
            simulate().attached().serve(first[: blocks * BLOCK + 1])
            reported(daemon, 1)  # It would otherwise be reported to the next daemon.
    with Daemon(socket, "1MiB", tmp_path / "log", args=both) as daemon:
        engine = simulate().attached()
        engine.serve(first[: 3 * BLOCK + 1])
        engine.serve(first[: BLOCK + 1])
        request = engine.add(first, params={"kvcache_report": True})
        engine.drain()
        found = report_of(engine, request)
        assert found["local_tokens"] == BLOCK
        assert found["tiers"] == {"dram": 2 * BLOCK, "disk": 4 * BLOCK, "remote": 3 * BLOCK}
        assert reported(daemon, 3)["total"]["tiers"]["disk"] == (3 + 4) * BLOCK


def test_hits_in_vllms_own_cache_do_not_count_for_kvcache(daemon, simulate):
    assert "Supplied by kvcache: unknown" in kvcache(daemon, "status").stdout
    engine, first = simulate().attached(), fresh_prompt(HIT + 1)
    engine.serve(first)
    engine.serve(first)
    for _ in range(8):
        engine.add(first)
        engine.drain()
    assert reported(daemon, 10)["hit_blocks"] == 9 * 10
    headline = "Supplied by kvcache: 10.0%. By the engine's own cache: 79.8%. Computed: 10.3%."
    for command in (["status"], ["top", "--once"], ["explain"]):
        assert headline in kvcache(daemon, *command).stdout


def test_the_prefill_rate_outlasts_the_engine_and_is_unknown_until_measured(
    simulate, socket, tmp_path
):
    flags, first = [f"--disk={tmp_path}/disk", "--disk-size=8MiB"], prompt()
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags) as daemon:
        engine = simulate().attached()
        request = engine.add(first)
        engine.step_until(lambda: request.num_computed_tokens > 0)
        time.sleep(1)  # A slow prefill, so that a load saves time.
        engine.drain()
        eventually(lambda: daemon.status()["models"][0]["prefill_tokens_per_second"])
        engine.close()
        assert simulate().attached().serve(first) == HIT
        eventually(lambda: daemon.status()["saved_seconds"] > 0)
        assert daemon.status()["unestimated_tokens"] == 0
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags) as daemon:
        assert simulate().attached().serve(first) == HIT
        eventually(lambda: daemon.status()["unestimated_tokens"] == HIT)
        assert "Prefill saved (estimate): unknown" in kvcache(daemon, "top", "--once").stdout


def test_a_request_is_found_by_its_id(daemon, simulate):
    engine = simulate().attached()
    request, _ = engine.complete(prompt()), engine.complete(prompt())
    reported(daemon, 2)
    (found,) = daemon.explain("--request", request.request_id)["requests"]
    assert [(own["reason"], own["at"], own["tokens"]) for own in found["misses"]] == [
        ("new", 0, HIT),
        ("partial_block", HIT, 5),
    ]
    assert (
        "computed from token 0: new" in kvcache(daemon, "explain", "--request", found["id"]).stdout
    )
    for flag in ("--request=r", "--model=r"):
        refused = kvcache(daemon, "explain", flag)
        assert (refused.returncode, '"r"' in refused.stderr) == (1, True)


def test_two_engines_that_share_nothing_are_told_which_setting_differs(daemon, simulate):
    def with_secret(config):
        config.load_config.model_loader_extra_config = {"token": "hunter2"}

    simulate().attached().serve(prompt())
    # Reports are batched, and a late one would make this namespace the one that was used last.
    reported(daemon, 1)
    simulate().attached()
    assert daemon.explain()["mismatches"] == []
    simulate(engine_args={"dtype": "bfloat16"}, adjust=with_secret).attached().serve(prompt())
    (mismatch,) = daemon.explain()["mismatches"]
    differing = {own["name"]: own["values"] for own in mismatch["settings"]}
    assert differing["dtype"] == ["torch.bfloat16", "torch.float32"]
    assert "model_loader_extra_config" in differing
    assert "hunter2" not in json.dumps(mismatch)
    assert "share no blocks, because these settings differ" in kvcache(daemon, "explain").stdout


@refused_on_oldest
def test_models_are_listed_by_use_and_under_their_latest_names(simulate, socket, tmp_path):
    def start(name, caches):
        return simulate(caches=caches, engine_args={"served_model_name": name}).attached()

    def names(requests):
        return [model["name"] for model in reported(daemon, requests)["models"]]

    flags = [f"--disk={tmp_path}/disk", "--disk-size=8MiB"]
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags) as daemon:
        hybrid, plain = start("old", [FULL, STATE]), start("plain", [FULL])
        hybrid.serve(prompt())
        assert names(1) == ["old", "old (state)", "plain"]
        plain.serve(prompt() + prompt())
        assert names(2) == ["plain", "old", "old (state)"]
        hybrid.close()
        start("new", [FULL, STATE]).serve(fresh_prompt(BLOCK + 1))
        assert names(3) == ["plain", "new", "new (state)"]
        assert kvcache(daemon, "clear", "--model=new").returncode == 0
        assert daemon.status()["tiers"]["disk"]["blocks"] == 20


def test_totals_settings_and_rates_survive_a_takeover(daemon, simulate, socket, stack, tmp_path):
    for dtype in ("float32", "bfloat16"):
        simulate(engine_args={"dtype": dtype}).attached().serve(prompt())
    reported(daemon, 2)
    eventually(lambda: all(own["prefill_tokens_per_second"] for own in daemon.status()["models"]))
    before = daemon.status()
    new = stack.enter_context(Daemon(socket, "32MiB", tmp_path / "new.log", args=["--takeover"]))
    eventually(lambda: daemon.returncode is not None)
    after = new.status()
    assert (before["took_over"], after["took_over"]) == (False, True)
    assert after["started_at"] > before["started_at"]
    assert after["total"] == before["total"]
    assert all(own["prefill_tokens_per_second"] for own in after["models"])
    assert len(new.explain()["mismatches"]) == 1


@pytest.mark.parametrize("request_id", ["é" * 200, "\x1b[31m<b>"], ids=["long", "markup"])
def test_any_request_id_is_reported_and_stays_text(daemon, simulate, monkeypatch, request_id):
    monkeypatch.setattr("tests.simulation._ids", iter([f"-{request_id}"]))
    simulate().attached().serve(prompt())
    reported(daemon, 1)
    text = kvcache(daemon, "explain", "--request=r").stdout
    assert "Request r-" in text
    assert "\x1b" not in text
