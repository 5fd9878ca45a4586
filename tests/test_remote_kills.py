"""Two daemons write overlapping prompts to one store, and are killed at seeded points."""

import contextlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcache_connector.client import DaemonError
from tests.hosts import BLOCK, BLOCK_BYTES, contents
from tests.stores import s3_client
from tests.support import eventually, fresh_prompt

ROUNDS, TRUNK, BRANCH = 10, 200, 60


def stored_bytes(kind, store):
    if kind == "folder":
        return store.used_bytes()
    if kind == "valkey":
        return int(store.call("DBSIZE")) * BLOCK_BYTES
    client = s3_client(store)
    assert not client.list_multipart_uploads(Bucket="blocks").get("Uploads")
    listed = client.list_objects_v2(Bucket="blocks", Prefix=f"{store.prefix}/")
    return sum(own["Size"] for own in listed["Contents"])


def write_until_killed(host, url, args, prompt, seconds):
    own, pages = host(url, "32MiB", args), contents(prompt)
    with contextlib.suppress(DaemonError):
        own.client.store(prompt, pages)
    time.sleep(seconds)
    own.daemon.kill()


def kill_writers(host, url, args):
    """Returns the prompts. Those of a round have one trunk, and branch off it at any block."""
    chance, prompts, reader = random.Random(20), [], host(url, "1MiB", args)
    with ThreadPoolExecutor(2) as threads:
        for turn in range(ROUNDS):
            trunk = prompts[-1] if turn % 2 else fresh_prompt(TRUNK * BLOCK)
            cuts = [chance.randrange(TRUNK // 2, TRUNK) for _ in range(2)]
            pair = [trunk[: cut * BLOCK] + fresh_prompt(BRANCH * BLOCK) for cut in cuts]
            flags = [*args, f"--compression={chance.choice(['on', 'off'])}"]
            waits = [chance.uniform(0, 0.25) ** 2 for _ in pair]
            writes = zip(pair, waits, strict=True)
            for write in [
                threads.submit(write_until_killed, host, url, flags, *own) for own in writes
            ]:
                write.result()
            prompts += pair
            # Each load checks its bytes.
            assert all(reader.load(prompt) <= len(prompt) // BLOCK for prompt in pair)
    return prompts


@pytest.mark.parametrize("kind", ["valkey", "s3", "folder"])
def test_killed_writers_leave_no_wrong_byte_and_little_litter(request, host, kind):
    store = request.getfixturevalue(kind)
    args = ["--remote-size=1GiB"] if kind == "folder" else []
    prompts = kill_writers(host, store.url, args)
    healer, reader = host(store.url, "256MiB", args), host(store.url, "256MiB", args)
    for prompt in prompts:
        healer.serve(prompt)
    eventually(lambda: all(reader.load(own) * BLOCK == len(own) for own in prompts), 60)
    blocks = len({row for prompt in prompts for row in contents(prompt)[:, 0].tolist()})
    # Each kill may leave its unfinished files in a folder, until they are evicted or expire.
    unfinished = sum(map(len, prompts)) // BLOCK if kind == "folder" else 0
    assert stored_bytes(kind, store) < (1.25 * blocks + unfinished) * BLOCK_BYTES


def test_what_killed_writers_leave_in_a_folder_counts_against_its_size_and_expires(host, folder):
    args = ["--remote-size=8MiB"]
    kill_writers(host, folder.url, args)
    # The second of two simultaneous writers makes its room only after it has created its file.
    assert folder.used_bytes() <= 1.1 * (8 << 20)
    leftovers = [*folder.path.glob("kvcache/v2/tmp/*"), *folder.path.glob("kvcache/v2/usage/*")]
    assert len(leftovers) > ROUNDS
    for path in leftovers:
        os.utime(path, (time.time() - 601,) * 2)
    own = host(folder.url, args=args)
    assert host(folder.url, args=args).load(own.publish(50)) == 50
    assert not any(path.exists() for path in leftovers)
    assert folder.used_bytes() <= 8 << 20
