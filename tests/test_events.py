"""KV events, from vLLM's real scheduler. Replaying them must rebuild what can be loaded."""

import subprocess
from types import SimpleNamespace

import msgspec
import pytest
from vllm.config import KVEventsConfig
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from harness.daemon import Daemon, connector_config
from harness.process import installed_program
from kvcache_connector.vllm.scheduler import announcements, events
from tests.router import Router
from tests.simulated_caches import FULL, MLA
from tests.simulation import BLOCK, PAGE_BYTES
from tests.support import eventually, fresh_prompt


@pytest.fixture
def routed(simulate):
    def start(**options):
        config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        engine, router = simulate(engine_args={"kv_events_config": config}, **options), Router()
        engine.scheduler.kv_event_publisher = SimpleNamespace(
            publish=lambda batch: router.apply(msgspec.msgpack.encode(batch))
        )
        return engine.attached(), router

    return start


def settles(engine, condition):
    """An engine publishes only while it steps, so it gets requests of less than a block."""

    def step():
        engine.add(fresh_prompt(3), 1)
        engine.drain()
        return condition()

    eventually(step)


@pytest.mark.parametrize("cache", [FULL, MLA], ids=["full", "mla"])
def test_events_match_vllms_own_and_come_again_after_its_reset(daemon, routed, cache):
    (engine, router), prompt = routed(ranks=2, caches=[cache]), fresh_prompt(4 * BLOCK + 1)
    request = engine.complete(prompt, cache_salt="tenant", variant="tenant")
    settles(engine, lambda: router.tokens(prompt, "CPU") == 4 * BLOCK)
    assert set(router.blocks["CPU"]) == set(map(maybe_convert_block_hash, request.block_hashes))
    assert router.described["CPU"] == router.described["GPU"]
    assert not router.blocks["STORAGE"]

    clears = router.clears
    engine.forget()
    settles(engine, lambda: router.clears > clears and router.tokens(prompt, "CPU") == 4 * BLOCK)

    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    settles(engine, lambda: not router.blocks["CPU"])


def test_a_replay_has_what_each_tier_has_through_eviction_a_restart_and_a_clear(
    socket, tmp_path, routed, monkeypatch
):
    monkeypatch.setattr(events, "_LOCATED_AT_ONCE", 37)
    monkeypatch.setattr(announcements, "_ANNOUNCED_AT_ONCE", 29)
    size = 64 << 10
    args = ["--policy=lru", "--disk", str(tmp_path / "disk"), "--disk-size=256KiB"]
    prompts = [fresh_prompt(5 * BLOCK + 1) for _ in range(2 * size // PAGE_BYTES // 5)]

    def agrees(daemon):
        tiers = daemon.status()["tiers"]
        held = [tiers["dram"]["blocks"], tiers["disk"]["blocks"]]
        return [len(router.blocks["CPU"]), len(router.blocks["STORAGE"])] == held

    with Daemon(socket, f"{size}B", tmp_path / "log", args=args) as daemon:
        settings = connector_config(socket, lookup_timeout_ms=1500, storage_medium="storage")
        engine, router = routed(transfer=settings)
        for prompt in prompts:
            engine.serve(prompt)
        settles(engine, lambda: agrees(daemon))
        evicted = [daemon.status()["tiers"][tier]["evicted_blocks"] for tier in ("dram", "disk")]
        assert min(evicted) > 0
        for prompt in prompts[::-3]:
            settles(engine, lambda: agrees(daemon))
            promised = max(router.tokens(prompt, medium) for medium in ("CPU", "STORAGE"))
            assert engine.serve(prompt) == promised
    settles(engine, lambda: not router.blocks["CPU"] and not router.blocks["STORAGE"])

    with Daemon(socket, f"{size}B", tmp_path / "log", args=args) as daemon:
        settles(engine, lambda: agrees(daemon) and router.blocks["STORAGE"])
        assert router.orphans == 0
        subprocess.check_output(
            [installed_program("kvcache"), "clear", "--all", "--socket", socket]
        )
        settles(engine, lambda: not router.blocks["STORAGE"])


def test_by_default_a_block_on_the_disk_is_announced_as_cpu(socket, tmp_path, routed):
    args, prompt = ["--disk", str(tmp_path / "disk"), "--disk-size=1MiB"], fresh_prompt(BLOCK + 1)
    with Daemon(socket, "1MiB", tmp_path / "log", args=args):
        engine, router = routed()
        engine.serve(prompt)
        settles(engine, lambda: router.blocks["CPU"])
    settles(engine, lambda: not router.blocks["CPU"])
    with Daemon(socket, "1MiB", tmp_path / "log", args=args) as daemon:
        settles(engine, lambda: router.tokens(prompt, "CPU") == BLOCK)
        assert daemon.status()["tiers"]["dram"]["blocks"] == 0
    assert not router.described["STORAGE"]


def test_blocks_after_a_lost_one_are_announced_only_once_it_is_back(
    socket, tmp_path, valkey, routed
):
    args, prompt = ["--remote", valkey.url], fresh_prompt(4 * BLOCK + 1)
    with Daemon(socket, "1MiB", tmp_path / "log", args=args):
        engine, router = routed()
        engine.serve(prompt[: BLOCK + 1])
        eventually(lambda: valkey.call("DBSIZE") == "1")
        first = valkey.call("RANDOMKEY")
        engine.serve(prompt)
        engine.serve(other := fresh_prompt(5 * BLOCK + 1))
        eventually(lambda: valkey.call("DBSIZE") == "9")
    settles(engine, lambda: not router.blocks["CPU"])
    valkey.call("DEL", first)
    with Daemon(socket, "1MiB", tmp_path / "log", args=args):
        settles(engine, lambda: router.tokens(other, "CPU") == 5 * BLOCK)
        assert engine.serve(prompt[: BLOCK + 1]) == 0
        settles(engine, lambda: router.tokens(prompt, "CPU") == 4 * BLOCK)
    assert router.orphans == 0


def test_an_engine_announces_the_blocks_that_it_hits_and_no_others(daemon, simulate, routed):
    other, (engine, router) = simulate().attached(), routed()
    shared, private = fresh_prompt(3 * BLOCK + 1), fresh_prompt(3 * BLOCK + 1)
    assert [other.serve(shared), other.serve(private), engine.serve(shared)] == [0, 0, 3 * BLOCK]
    settles(engine, lambda: router.tokens(shared, "CPU") == 3 * BLOCK)
    assert len(router.blocks["CPU"]) == 3


def test_a_new_block_is_announced_after_the_long_hit_that_it_follows(
    daemon, simulate, routed, monkeypatch
):
    monkeypatch.setattr(events, "_LOCATED_AT_ONCE", 1)
    other, (engine, router) = simulate().attached(), routed()
    first, prompt = fresh_prompt(BLOCK + 1), fresh_prompt(22 * BLOCK + 1)
    other.serve(prompt[: 20 * BLOCK + 1])
    engine.serve(first)
    settles(engine, lambda: router.tokens(first, "CPU") == BLOCK)
    assert engine.serve(prompt) == 20 * BLOCK
    settles(engine, lambda: router.tokens(prompt, "CPU") == 22 * BLOCK)
    depths = [len(tokens) // BLOCK for tokens in router.blocks["CPU"].values()]
    assert depths == [1, *range(1, 23)]
