"""A disk whose reads hang or fail."""

import subprocess
from pathlib import Path

import pytest

from tests.support import eventually


@pytest.fixture
def faulty(host, valkey, tmp_path, monkeypatch):
    """A host with a disk and a store, which both have two prompts that its DRAM lacks."""
    source, library = Path(__file__).with_name("faulty_reads.c"), tmp_path / "faulty.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    flags = [f"--disk={tmp_path}/disk", "--disk-size=16MiB", "--disk-io=threads"]
    writer = host(valkey.url, args=flags)
    prompts = [writer.publish(20), writer.publish(20)]
    writer.daemon.stop()
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        patch.setenv("HANG_FLAG", str(tmp_path / "hang"))
        patch.setenv("FAIL_FLAG", str(tmp_path / "fail"))
        return host(valkey.url, args=flags), prompts


def disk(own):
    return own.daemon.status()["tiers"]["disk"]


def test_the_store_serves_while_the_disk_hangs_even_what_was_being_read(faulty, tmp_path):
    own, (stuck, other) = faulty
    (tmp_path / "hang").touch()
    assert own.client.lookup(stuck) == len(stuck)
    eventually(lambda: "does not answer" in disk(own)["fault"])
    assert [own.load(stuck), own.load(other), disk(own)["loaded_bytes"]] == [20, 20, 0]
    (tmp_path / "hang").unlink()
    eventually(lambda: not disk(own)["fault"])
    assert own.load(stuck) == 20
    eventually(lambda: own.daemon.status()["tiers"]["dram"]["blocks"] == 40)


def test_a_disk_is_read_again_after_an_error(faulty, tmp_path, valkey):
    own, (first, second) = faulty
    (tmp_path / "fail").touch()
    assert own.load(first) == 20
    eventually(lambda: "Input/output error" in own.daemon.log_text())
    (tmp_path / "fail").unlink()
    valkey.kill()
    eventually(lambda: own.load(second) == 20)
    assert (disk(own)["blocks"], disk(own)["fault"]) == (40, "")
