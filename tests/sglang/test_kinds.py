"""Each kind of cache, on SGLang's real radix cache and pools. Every byte of a hit is checked."""

import random

import pytest

from harness.daemon import Daemon, mapped_pool
from tests.sglang.pools import KINDS
from tests.support import eventually, fresh_prompt, idle_status

EVERY_KIND = pytest.mark.parametrize("kind", KINDS)


@EVERY_KIND
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prompt_reloads_whole_and_in_part_and_in_another_engine(
    daemon, simulate, warnings, kind, ranks
):
    engine, prompt = simulate(kind, ranks=ranks), fresh_prompt(257)
    assert engine.serve(prompt[:129]) == 0
    assert engine.serve(prompt) == 128
    assert engine.reload(prompt) == 256
    assert engine.reload(prompt[:129]) == 128
    assert engine.serve(prompt) == 256, "the rest is loaded behind SGLang's own hit"
    assert simulate(kind, ranks=ranks).serve(prompt) == 256
    assert idle_status(daemon)["loaded_bytes"] > 0
    assert [text for text in warnings if "small blocks" not in text] == []


@pytest.mark.parametrize(("kind", "hit"), [("MLA", 192), ("window", 128), ("state", 128)])
def test_a_prompt_that_diverges_hits_up_to_the_last_window_or_state(daemon, simulate, kind, hit):
    engine, prompt = simulate(kind), fresh_prompt(257)
    engine.serve(prompt[:129])
    engine.serve(prompt)
    assert engine.reload(prompt[:200] + fresh_prompt(57)) == hit


@pytest.mark.parametrize(
    ("kind", "shards"), [("full attention", [2]), ("MLA", [1]), ("MLA and state", [1, 2])]
)
def test_ranks_with_the_same_bytes_store_them_once(daemon, simulate, kind, shards):
    simulate(kind, ranks=2).serve(fresh_prompt(129))
    models = sorted(idle_status(daemon)["models"], key=lambda model: model["name"])
    assert [model["shards"] for model in models] == shards


@EVERY_KIND
def test_a_corrupted_page_fails_the_check(daemon, simulate, kind):
    engine, prompt = simulate(kind), fresh_prompt(129)
    engine.serve(prompt)
    with mapped_pool(daemon) as pool:
        pool[:] = bytes(len(pool))
    with pytest.raises(AssertionError, match="wrong bytes"):
        engine.reload(prompt)


@pytest.mark.parametrize("kind", ["full attention", "window", "MLA and state"])
def test_chats_that_outgrow_sglangs_cache_all_hit(daemon, simulate, kind):
    """Other requests evict and reuse pages while loads and stores are in flight."""
    engine, rng = simulate(kind, ranks=2), random.Random(0)
    chats = [fresh_prompt(65) for _ in range(12)]
    for chat in chats:
        engine.serve(chat)
    for turn in range(1, 5):
        rng.shuffle(chats)
        for pair in zip(chats[::2], chats[1::2], strict=True):
            for chat in pair:
                chat += fresh_prompt(16)
            requests = [engine.add(chat) for chat in pair]
            assert [engine.run(request) for request in requests] == [48 + 16 * turn] * 2
    assert idle_status(daemon)["loaded_bytes"] > 0


@pytest.mark.parametrize("kind", ["full attention", "window and state"])
def test_a_queue_that_is_longer_than_sglangs_cache_hits_throughout(daemon, simulate, kind):
    engine, prompts = simulate(kind, ranks=2), [fresh_prompt(321) for _ in range(8)]
    for prompt in prompts:
        engine.serve(prompt)
    engine.flush()
    requests = [engine.add(prompt) for prompt in prompts]
    engine.abort(requests.pop(4))
    assert [engine.run(request) for request in requests] == [320] * 7


def test_requests_that_share_a_prefix_load_it_once(daemon, simulate):
    engine, prompt = simulate(ranks=2), fresh_prompt(129)
    engine.serve(prompt)
    engine.flush()
    requests = [engine.add(prompt + fresh_prompt(3)) for _ in range(4)]
    assert [engine.run(request) for request in requests] == [128] * 4
    status = idle_status(daemon)
    assert status["loaded_bytes"] == status["stored_bytes"]


@pytest.mark.parametrize("kind", ["full attention", "window and state"])
def test_a_hit_comes_from_the_disk_after_the_daemon_restarts(simulate, socket, tmp_path, kind):
    flags, prompt = [f"--disk={tmp_path}/disk", "--disk-size=64MiB"], fresh_prompt(257)
    with Daemon(socket, "32MiB", tmp_path / "first.log", args=flags):
        simulate(kind).serve(prompt)
    with Daemon(socket, "32MiB", tmp_path / "second.log", args=flags) as daemon:
        eventually(lambda: daemon.status()["tiers"]["disk"]["used_bytes"] > 0)
        assert simulate(kind).serve(prompt) == 256


@pytest.mark.parametrize("kind", ["full attention", "window and state"])
def test_a_hit_comes_from_another_hosts_remote_tier(simulate, socket, tmp_path, valkey, kind):
    flags, prompt = [f"--remote={valkey.url}"], fresh_prompt(257)
    with Daemon(socket, "32MiB", tmp_path / "first.log", args=flags):
        simulate(kind).serve(prompt)
    with Daemon(socket, "32MiB", tmp_path / "second.log", args=flags):
        assert simulate(kind).serve(prompt) == 256
