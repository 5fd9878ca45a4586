"""Runs of blocks in a bucket or a shared folder: few requests, shared prefixes, and damage."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.daemon import Daemon
from tests.hosts import BLOCK, BLOCK_BYTES, clear, contents
from tests.support import eventually, fresh_prompt

LONG = 100_000 // BLOCK
RAW = ["--compression=off"]


@pytest.fixture(params=["s3", "folder"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("turns", "reads_max"), [(1, 100), (50, 200)])
def test_a_long_prompt_takes_few_requests(host, s3, turns, reads_max):
    first, second = host(s3.url, "256MiB", RAW), host(s3.url, "256MiB")
    prompt, before = fresh_prompt(LONG * BLOCK), s3.requests()
    pages = contents(prompt)
    for turn in range(1, turns + 1):
        end = len(prompt) * turn // turns
        first.client.lookup(prompt[:end])
        # An engine stores a prompt in the chunks in which it computes it.
        for stored in (*range(2048, end if turns == 1 else 0, 2048), end):
            assert first.client.store(prompt[:stored], pages) == stored
        first.wait_for_writes()
    assert first.tier()["stored_bytes"] == LONG * BLOCK_BYTES
    first.daemon.stop()
    written = s3.requests()
    assert second.load(prompt) == LONG
    second.daemon.stop()
    assert turns > 1 or 0 < written - before <= 100
    assert 0 < s3.requests() - written <= reads_max


def test_prompts_that_branch_inside_a_pack_share_it(host, store):
    hosts, shared = [host(store.url, "64MiB") for _ in range(3)], fresh_prompt(30 * BLOCK)
    prompts = [shared[: cut * BLOCK] + fresh_prompt(10 * BLOCK) for cut in (30, 20, 25)]
    for own, prompt in zip(hosts, prompts, strict=True):
        # Without a lookup, the host sends all of its blocks to the tier.
        own.client.store(prompt, contents(prompt))
        own.wait_for_writes()
    assert [own.tier()["stored_bytes"] // BLOCK_BYTES for own in hosts] == [40, 10, 10]
    for own in hosts:
        own.daemon.stop()
    last = host(store.url)
    assert [last.load(prompt) for prompt in prompts] == [40, 30, 35]
    assert clear(last.daemon, "--all") == 60


def test_a_conversation_that_moves_between_hosts_writes_each_block_once(host, store):
    hosts, prompt = [host(store.url, "64MiB") for _ in range(3)], []
    for turn in range(9):
        own, history = hosts[turn % 3], len(prompt) // BLOCK
        prompt = prompt + fresh_prompt((3 if turn else 300) * BLOCK)
        assert own.load(prompt) == history
        own.serve(prompt)
        own.wait_for_writes()
    assert sum(own.tier()["stored_bytes"] for own in hosts) == 324 * BLOCK_BYTES


def test_a_conversation_of_many_short_turns_hits_whole_in_a_distant_bucket(host, bucket):
    first, prompt = host(bucket.url), []
    for turn in range(30):
        prompt = first.serve(prompt + fresh_prompt(4 * BLOCK))
        eventually(lambda turn=turn: len(bucket.blocks()) > turn)
    first.wait_for_writes()
    # One round trip for each turn would take longer than a lookup may.
    second, bucket.latency = host(bucket.url), 0.06
    assert second.load(prompt) == 120


def test_a_load_goes_on_from_the_middle_of_a_pack_after_a_takeover(host, bucket, stack):
    prompt, own = host(bucket.url, "64MiB").publish(600), host(bucket.url, "4MiB")
    pages, bucket.latency = torch.zeros_like(contents(prompt)), 0.03
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(own.client.load, prompt, pages)
        eventually(lambda: pages[0, 0] != 0)
        socket, log = own.daemon.socket, own.daemon.log.with_name("new")
        own.daemon = stack.enter_context(Daemon(socket, "4MiB", log, args=["--takeover"]))
        assert load.result() == len(prompt)
    assert torch.equal(pages, contents(prompt))


def generate(own, blocks):
    """Stores one block at a time after a prompt, as an engine does while it generates."""
    prompt = own.serve(fresh_prompt(BLOCK))
    for _ in range(blocks):
        time.sleep(0.04)
        prompt += fresh_prompt(BLOCK)
        own.client.store(prompt, contents(prompt))
    return prompt


def test_generated_blocks_are_packed_together(host, folder):
    own = host(folder.url, args=["--remote-size=1GiB"])
    prompt = generate(own, 20)
    own.wait_for_writes()
    assert len(folder.packs()) <= 5
    assert host(folder.url).load(prompt) == 21


def test_blocks_that_wait_for_their_pack_survive_a_stop_and_a_takeover(host, folder, stack):
    stopped, replaced = host(folder.url), host(folder.url)
    first = generate(stopped, 4)
    stopped.daemon.stop()
    second, old = generate(replaced, 4), replaced.daemon
    log = old.log.with_name("new")
    replaced.daemon = stack.enter_context(Daemon(old.socket, "16MiB", log, args=["--takeover"]))
    eventually(lambda: "remote tier: file://" in log.read_text())
    replaced.wait_for_writes()
    assert replaced.tier()["capacity_bytes"] == folder.SIZE
    third = host(folder.url)
    assert [third.load(first), third.load(second)] == [5, 5]


def test_a_block_that_the_disk_has_lost_comes_from_the_middle_of_a_pack(host, store, tmp_path):
    disk = ["--disk", str(tmp_path / "disk"), "--disk-size=16MiB", *RAW]
    first = host(store.url, args=disk)
    prompt = first.publish(20)
    first.daemon.stop()
    for data in (tmp_path / "disk").glob("*.data"):
        with data.open("r+b") as file:
            file.seek(5 * BLOCK_BYTES)
            file.write(b"?" * BLOCK_BYTES)
    second = host(store.url, args=disk)
    eventually(lambda: second.daemon.status()["tiers"]["disk"]["blocks"] == 20)
    assert second.load(prompt) == 20
    assert second.tier()["loaded_bytes"] > 0


DAMAGES = {
    "a value": lambda pack: pack[:-9] + b"?" + pack[-8:],
    "a key": lambda pack: pack[:20] + bytes([pack[20] ^ 1]) + pack[21:],
    "the count": lambda pack: pack[:8] + b"\xff" * 8 + pack[16:],
    "a length": lambda pack: pack[:48] + b"\xff" * 8 + pack[56:],
    "cut short": lambda pack: pack[:-100],
    "emptied": lambda _: b"",
}


@pytest.mark.parametrize("compression", ["off", "on"])
def test_a_damaged_pack_is_a_miss_and_is_written_again(host, bucket, compression):
    first, prompts = host(bucket.url, args=[f"--compression={compression}"]), {}
    for name in DAMAGES:
        prompts[name] = first.publish(6), bucket.blocks()[-1]
    first.daemon.stop()
    second, third = host(bucket.url), host(bucket.url)
    for name, (prompt, pack) in prompts.items():
        bucket.objects[pack] = DAMAGES[name](bucket.objects[pack])
        assert second.load(prompt) < 6, name
        second.serve(prompt)
    eventually(lambda: all(third.load(prompt) == 6 for prompt, _ in prompts.values()), 30)
    assert "serving without" not in second.daemon.log_text()


def test_single_blocks_of_version_1_hit_and_go_on_in_packs(host, valkey, bucket):
    """An uncompressed value in Valkey has the name and the bytes of an object of version 1."""
    prompt = host(valkey.url, args=RAW).publish(300)
    for name in valkey.call("KEYS", "*").split():
        bucket.objects[f"/bucket/{name}"] = valkey.get(name)
    singles = set(bucket.objects)
    # This pool keeps none of the prompt's end, so that stays in single objects.
    first = host(bucket.url, "1MiB", RAW)
    assert first.load(prompt) == 300
    first.daemon.stop()

    second, longer = host(bucket.url, "64MiB", RAW), prompt + fresh_prompt(10 * BLOCK)
    assert second.load(longer) == 300
    second.serve(longer)
    eventually(lambda: host(bucket.url).load(longer) == 310)

    def packed_bytes():
        return sum(len(bucket.objects[name]) for name in set(bucket.objects) - singles)

    eventually(lambda: packed_bytes() > 310 * BLOCK_BYTES)
    second.daemon.stop()
    for name in singles:
        del bucket.objects[name]
    assert host(bucket.url).load(longer) == 310
