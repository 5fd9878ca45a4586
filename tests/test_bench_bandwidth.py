"""`kvcache bench bandwidth --remote` on real stores, which it must leave as they were."""

import json
import os
import signal
import subprocess

import pytest

from harness.process import free_port, installed_program
from harness.stores import Valkey
from tests.stores import s3_client
from tests.support import eventually

SMALL = "--working-set=1MiB --page-sizes=4K --block-size=64KiB --threads=1 --queue-depths=1,4"
USERS_BLOCK = f"kvcache/v1/{'ab' * 32}/{'cd' * 32}"


def command(url, *flags):
    bench = [installed_program("kvcache"), "bench", "bandwidth", *SMALL.split()]
    return [*bench, "--remote", url, *flags]


def study(url, *flags):
    """Returns the whole report, once it has checked the remote tier's part."""
    report = json.loads(subprocess.check_output(command(url, "--samples=6", "--json", *flags)))
    remote = report["tiers"][-1]
    # A round has two passes of 1 MiB, and single loads of 1, 4 and 16 blocks.
    assert remote["tier"] == "remote"
    assert remote["proof"]["loaded_bytes"] == 7 * ((2 << 20) + 21 * (64 << 10))
    assert remote["proof"]["verified_bytes"] == 3 << 20
    return report


@pytest.fixture
def store(tmp_path):
    with Valkey(tmp_path / "valkey") as server:
        server.call("SET", USERS_BLOCK, "kept")
        yield server
        assert server.call("GET", USERS_BLOCK) == "kept"


def test_valkey_serves_every_load_and_the_report_hides_its_password(store, tmp_path):
    store.call("ACL", "SETUSER", "ann", "on", ">hunter2", "~*", "+@all")
    report = study(store.url.replace("//", "//ann:hunter2@"), f"--html={tmp_path / 'html'}")
    assert store.call("KEYS", "*") == USERS_BLOCK
    sent = int(store.call("INFO", "stats").split("total_net_output_bytes:")[1].split()[0])
    assert sent > report["tiers"][-1]["proof"]["loaded_bytes"]
    assert "hunter2" not in json.dumps(report) + (tmp_path / "html").read_text()


def test_s3_keeps_only_the_users_object(s3):
    client, users_key = s3_client(s3), f"{s3.prefix}/{USERS_BLOCK}"
    client.put_object(Bucket="blocks", Key=users_key, Body=b"kept")
    study(s3.url)
    listed = client.list_objects_v2(Bucket="blocks", Prefix=f"{s3.prefix}/")["Contents"]
    assert [own["Key"] for own in listed if own["Size"]] == [users_key]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_no_block(store, socket, number):
    environment = os.environ | {"TMPDIR": str(socket.parent)}
    with subprocess.Popen(command(store.url, "--samples=100000"), env=environment) as bench:
        try:
            eventually(lambda: int(store.call("DBSIZE")) > 16)
        finally:
            bench.send_signal(number)
    if number == signal.SIGKILL:
        eventually(lambda: store.call("DBSIZE") == "1")
    assert store.call("KEYS", "*") == USERS_BLOCK


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("CONFIG SET maxmemory 4mb maxmemory-policy allkeys-lru", "so as to evict nothing"),
        ("ACL SETUSER default -unlink", "SCAN and UNLINK"),
        ("ACL SETUSER default -scan", "SCAN and UNLINK"),
    ],
)
def test_a_store_that_could_be_harmed_is_refused_before_any_write(store, setting, cause):
    store.call(*setting.split())
    result = subprocess.run(command(store.url), capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "cmdstat_set:calls=1," in store.call("INFO", "commandstats")


def test_a_store_that_is_down_is_named():
    url = f"valkey://127.0.0.1:{free_port()}"
    result = subprocess.run(command(url), capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"cannot use {url}" in result.stderr
