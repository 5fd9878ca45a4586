"""Compressed blocks in real stores, between daemons. Every load checks its bytes."""

import pytest

from tests.hosts import BLOCK, BLOCK_BYTES, clear
from tests.slow_link import far_away
from tests.support import fresh_prompt

ON, OFF = ["--compression=on"], ["--compression=off"]


def compressed_names(valkey):
    return valkey.call("KEYS", "*.z").split()


@pytest.mark.parametrize("kind", ["valkey", "cluster", "s3", "folder"])
def test_a_daemon_in_any_mode_hits_what_another_compressed(request, host, kind):
    url = request.getfixturevalue(kind).url
    writer, reader = host(url, args=ON), host(url, args=OFF)
    prompt = writer.publish(40)
    assert writer.tier()["compression_ratio"] > 1.2
    assert reader.client.lookup(prompt[: 7 * BLOCK] + fresh_prompt(99)) == 7 * BLOCK
    assert reader.load(prompt) == 40
    writer.daemon.stop()  # It would send what it has in use again.
    assert clear(reader.daemon, "--model=m") == 40
    assert host(url).client.lookup(prompt) == 0


def test_a_prompt_of_raw_and_compressed_values_needs_only_the_documented_rights(host, valkey):
    rights = ["on", ">word", "~kvcache/v1/*", "+get", "+set", "+exists"]
    assert valkey.call("ACL", "SETUSER", "least", *rights) == "OK"
    url, prompt = valkey.url.replace("//", "//least:word@"), fresh_prompt(12 * BLOCK)
    for blocks, mode in [(3, OFF), (6, ON), (9, OFF), (12, ON)]:
        own = host(url, args=mode)
        assert own.load(prompt) == blocks - 3
        own.serve(prompt[: blocks * BLOCK])
        own.wait_for_writes()
        assert (own.tier()["fault"], own.tier()["corrupt_blocks"]) == ("", 0)
    assert host(url).load(prompt) == 12
    assert len(compressed_names(valkey)) == 6
    # A release that knows only raw values deletes any other that it finds under a raw name.
    raw = valkey.call("KEYS", f"kvcache/v1/*/{'?' * 64}").split()
    assert [int(valkey.call("STRLEN", name)) for name in raw] == [8 + BLOCK_BYTES] * 6


@pytest.mark.parametrize("damage", [("SETRANGE", "9", "????"), ("APPEND", "?")], ids=str)
def test_a_damaged_compressed_value_is_a_miss_and_is_deleted(host, valkey, damage):
    writer = host(valkey.url, args=ON)
    prompt = writer.publish(1)
    writer.daemon.stop()
    (name,) = compressed_names(valkey)
    valkey.call(damage[0], name, *damage[1:])
    reader = host(valkey.url)
    assert (reader.load(prompt), reader.tier()["corrupt_blocks"]) == (0, 1)
    assert compressed_names(valkey) == []


def test_a_damaged_value_that_cannot_be_deleted_heals_under_its_other_name(host, valkey):
    valkey.call("ACL", "SETUSER", "least", "on", ">word", "~kvcache/*", "+get", "+set", "+exists")
    url = valkey.url.replace("//", "//least:word@")
    writer = host(url, args=OFF)
    prompt = writer.publish(1)
    writer.daemon.stop()
    (name,) = valkey.call("KEYS", f"kvcache/v1/*/{'?' * 64}").split()
    valkey.call("SETRANGE", name, "9", "????")
    healer = host(url, args=ON)
    assert healer.load(prompt) == 0
    healer.serve(prompt)
    healer.wait_for_writes()
    assert host(url).load(prompt) == 1


def test_by_default_a_daemon_starts_to_compress_for_a_slow_store(host, valkey, stack):
    port = stack.enter_context(far_away(valkey.port, 0.01))
    writer = host(f"valkey://127.0.0.1:{port}", "64MiB")
    # The first 16 MiB are written raw, since they are what measures the store.
    prompt = writer.publish(640)
    assert 0 < len(compressed_names(valkey)) <= 640 - 512
    assert host(valkey.url).load(prompt) == 640
