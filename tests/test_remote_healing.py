"""A store that evicts, restarts, fails over, throttles or grants few rights."""

from harness.process import free_port
from harness.stores import Valkey, join_cluster
from tests.hosts import BLOCK, BLOCK_BYTES
from tests.support import eventually, fresh_prompt


def test_a_shared_prefix_stays_in_a_store_that_evicts_and_returns_to_one_that_restarts(
    host, stack, tmp_path
):
    flags = ["--maxmemory", "8mb", "--maxmemory-policy", "allkeys-lru"]
    valkey = stack.enter_context(Valkey(tmp_path, flags))
    first, second, system = host(valkey.url, "64MiB"), host(valkey.url), fresh_prompt(16 * BLOCK)

    def latest_is_shared():
        latest = first.serve(system + fresh_prompt(8 * BLOCK))
        eventually(lambda: first.tier()["queued_blocks"] == 0)
        return second.client.lookup(latest) == len(latest)

    for _ in range(40):
        first.serve(system + fresh_prompt(8 * BLOCK))
    eventually(lambda: "evicted_keys:0" not in valkey.call("INFO", "stats"))
    valkey.kill()
    valkey = stack.enter_context(Valkey(tmp_path, flags, port=valkey.port))
    eventually(latest_is_shared)

    # A hit that stores nothing renews the blocks too.
    valkey.call("FLUSHALL")
    assert first.client.lookup(system) == len(system)
    third = host(valkey.url)
    eventually(lambda: third.client.lookup(system) == len(system))


def test_a_head_is_used_later_than_its_tail(host, valkey):
    own, prompt, names = host(valkey.url), fresh_prompt(4 * BLOCK), []
    for blocks in range(1, 5):
        own.serve(prompt[: blocks * BLOCK])
        eventually(lambda: own.tier()["queued_blocks"] == 0)
        names += {name for name in valkey.call("KEYS", "*").split() if name not in names}

    def idle_seconds():
        return [int(valkey.call("OBJECT", "IDLETIME", name)) for name in names]

    eventually(lambda: (idle := idle_seconds())[0] < idle[1] < idle[3])
    assert own.tier()["stored_bytes"] == 4 * BLOCK_BYTES


def test_a_bucket_that_has_expired_a_head_gets_it_again(host, bucket):
    first, second = host(bucket.url), host(bucket.url)
    prompt = first.publish(1)
    (head,) = bucket.blocks()
    prompt = first.serve(prompt + fresh_prompt(7 * BLOCK))
    first.wait_for_writes()
    del bucket.objects[head]
    first.client.lookup(prompt)
    eventually(lambda: second.client.lookup(prompt) == len(prompt))


def test_a_cluster_is_reached_after_the_node_in_the_url_has_died(host, stack, tmp_path):
    buses, flags = [free_port() for _ in range(4)], ["--cluster-node-timeout", "500"]
    flags += ["--cluster-enabled", "yes", "--repl-diskless-sync-delay", "0"]
    *nodes, replica = (
        stack.enter_context(Valkey(tmp_path / str(bus), [*flags, "--cluster-port", str(bus)]))
        for bus in buses
    )
    join_cluster(nodes, buses)
    replica.call("CLUSTER", "MEET", "127.0.0.1", str(nodes[0].port), str(buses[0]))
    primary = nodes[0].call("CLUSTER", "MYID")
    eventually(lambda: replica.call("CLUSTER", "REPLICATE", primary) == "OK")
    eventually(lambda: "master_link_status:up" in replica.call("INFO", "replication"))
    eventually(lambda: all("slave" in node.call("CLUSTER", "NODES") for node in nodes))
    first, second = host(nodes[0].url), host(nodes[0].url)
    first.publish(8)
    nodes[0].kill()
    eventually(lambda: "role:master" in replica.call("INFO", "replication"), 30)
    prompt = first.store(16)
    eventually(lambda: first.client.lookup(prompt) and second.load(prompt) == 16, 30)


def test_a_valkey_user_needs_only_get_set_and_exists(host, valkey):
    valkey.call("ACL", "SETUSER", "few", "on", ">word", "~kvcache/*", "+get", "+set", "+exists")
    valkey.call("ACL", "SETUSER", "fewer", "on", ">word", "~*", "+get", "+exists")
    first, second, reader = (
        host(valkey.url.replace("//", f"//{user}:word@")) for user in ("few", "few", "fewer")
    )
    prompt = first.publish(8)
    assert [second.load(prompt), reader.load(prompt), first.tier()["fault"]] == [8, 8, ""]
    assert "'set'" in reader.tier()["fault"]
    valkey.call("FLUSHALL")
    first.client.lookup(prompt)
    eventually(lambda: int(valkey.call("DBSIZE")) >= 8)


def test_a_bucket_needs_only_get_and_put_and_a_missing_right_is_named(host, bucket):
    bucket.rights = {"GET", "PUT"}
    first, second = host(bucket.url), host(bucket.url)
    prompt = first.publish(8)
    assert second.client.lookup(prompt + fresh_prompt(BLOCK)) == len(prompt)
    assert [second.load(prompt), first.tier()["fault"], second.tier()["fault"]] == [8, "", ""]
    for rights, missing in (({"GET"}, "s3:PutObject"), ({"PUT"}, "s3:GetObject")):
        bucket.rights = rights
        own = host(bucket.url)
        eventually(lambda own=own, missing=missing: missing in own.tier()["fault"])


def test_a_long_load_outlasts_throttling_and_a_slow_object_and_reads_each_block_once(host, bucket):
    prompt = host(bucket.url, "256MiB").publish(1500)
    # The lookup reads ahead for half of this pool, and the rest passes through.
    second = host(bucket.url, "64MiB", ["--remote-timeout=4s"])
    largest = max(bucket.blocks(), key=lambda name: len(bucket.objects[name]))
    bucket.throttled_share, bucket.delays, bucket.sent_bytes = 0.1, {largest: 3}, 0
    assert second.load(prompt) == 1500
    assert not bucket.delays
    assert second.tier()["loaded_bytes"] == 1500 * BLOCK_BYTES
    assert bucket.sent_bytes < 1.05 * 1500 * BLOCK_BYTES


def test_a_read_that_stalls_is_resumed(host, bucket):
    prompt = host(bucket.url).publish(40)
    second = host(bucket.url, args=["--remote-timeout=500ms"])
    bucket.delays = {max(bucket.blocks(), key=lambda name: len(bucket.objects[name])): 10}
    assert second.load(prompt) == 40
    assert not bucket.delays
    assert "serving without" not in second.daemon.log_text()


def test_a_bucket_without_conditional_writes_works(host, bucket):
    bucket.has_conditions = False
    first, second = host(bucket.url), host(bucket.url)
    assert [second.load(first.publish(8)) for _ in range(2)] == [8, 8]
    assert first.tier()["fault"] == ""


def test_a_damaged_pack_that_cannot_be_deleted_is_replaced(host, bucket):
    bucket.rights = {"GET", "PUT"}
    first = host(bucket.url)
    prompt = first.publish(8)
    first.daemon.stop()
    last = bucket.blocks()[-1]
    bucket.objects[last] = bucket.objects[last][:-1] + b"?"
    second = host(bucket.url)
    assert second.load(prompt) < 8
    assert second.tier()["corrupt_blocks"] == 1
    second.serve(prompt)
    eventually(lambda: host(bucket.url).load(prompt) == 8)


def test_a_pack_that_a_search_did_not_sample_is_missed_only_once(host, bucket):
    first, prompt = host(bucket.url, "64MiB"), []
    for _ in range(6):
        prompt = first.serve(prompt + fresh_prompt(2 * BLOCK))
        first.wait_for_writes()
    hole = [name for name in bucket.blocks() if not name.rsplit("/")[-1].startswith("00")][2]
    prompt = first.serve(prompt + fresh_prompt(1500 * BLOCK))
    first.daemon.stop()
    del bucket.objects[hole]
    second = host(bucket.url, "64MiB")
    assert second.client.lookup(prompt) == len(prompt)
    before_the_hole = second.load(prompt)
    assert 0 < before_the_hole < 12
    assert second.client.lookup(prompt) == before_the_hole * BLOCK
    second.serve(prompt)
    second.wait_for_writes()
    assert 0 < second.tier()["stored_bytes"] <= 512 * BLOCK_BYTES
    assert host(bucket.url, "64MiB").load(prompt) == 1512
