"""A folder as the remote tier: its size, what it evicts, and whose files it touches."""

import os
import shutil
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.process import installed_program
from tests.hosts import BLOCK, clear
from tests.support import eventually

RAW = ["--compression=off"]


def test_daemons_keep_the_folder_within_its_size_and_delete_only_their_own_files(
    host, folder, tmp_path
):
    hosts = [host(folder.url, "8MiB", RAW) for _ in range(4)]
    hosts[0].publish(1)
    namespace, outside = folder.packs()[0].parent, tmp_path / "outside"
    outside.mkdir()
    foreign = [
        folder.path / "model.bin",
        folder.path / ("a" * 64),
        namespace / "notes.txt",
        namespace / ("A" * 64),
        outside / ("b" * 64),
    ]
    for path in foreign:
        path.write_text("kept")
        os.utime(path, (1, 1))
    (namespace.parent / ("c" * 64)).symlink_to(outside)
    (namespace / ("d" * 64)).symlink_to(foreign[0])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda own: [own.publish(100) for _ in range(8)], hosts))
    latest = hosts[0].publish(100)
    assert 0.85 * folder.SIZE < folder.used_bytes() <= folder.SIZE
    assert host(folder.url).load(latest) == 100
    assert [own.tier()["fault"] for own in hosts] == [""] * 4
    tier = hosts[0].tier()
    assert 0.85 * folder.SIZE < tier["used_bytes"] <= tier["capacity_bytes"] == folder.SIZE

    assert clear(hosts[0].daemon, "--all") > 0
    assert [path.read_text() for path in foreign] == ["kept"] * len(foreign)
    assert (namespace / ("d" * 64)).is_symlink()


@pytest.mark.parametrize("name", ["tmp", "usage"])
def test_a_link_in_place_of_one_of_our_folders_is_a_fault_and_is_not_followed(
    host, folder, tmp_path, name
):
    (outside := tmp_path / "outside").mkdir()
    (outside / ("a" * 64)).write_text("kept")
    os.utime(outside / ("a" * 64), (1, 1))
    (folder.path / "kvcache/v2").mkdir(parents=True)
    (folder.path / "kvcache/v2" / name).symlink_to(outside)
    own = host(folder.url)
    eventually(lambda: f"{name}: not a directory" in own.tier()["fault"])
    assert [path.read_text() for path in outside.iterdir()] == ["kept"]


def test_a_damaged_counter_does_not_lift_the_limit(host, folder):
    own = host(folder.url, args=[*RAW, "--remote-size=8MiB"])
    own.publish(1)
    (folder.path / "kvcache/v2/usage" / ("a" * 64)).write_bytes(struct.pack("<3Q", 0, 1 << 50, 0))
    for _ in range(5):
        own.publish(100)
    assert 7 << 20 < folder.used_bytes() <= 8 << 20


def test_a_prompt_that_another_host_uses_outlasts_newer_ones(host, folder):
    writer, user = host(folder.url, "4MiB", RAW), host(folder.url)
    used = writer.publish(50)
    head, unused = folder.packs()[0], writer.publish(50)
    for _ in range(14):
        before = head.stat().st_mtime_ns
        # A hit in the host's own pool counts as a use too.
        assert user.load(used) == 50
        eventually(lambda before=before: head.stat().st_mtime_ns > before)
        writer.publish(100)
    assert [host(folder.url).load(prompt) for prompt in (used, unused)] == [50, 0]


def test_the_end_of_a_prompt_is_evicted_before_its_start(host, folder):
    own = host(folder.url, "32MiB", RAW)
    prompt = own.publish(600)
    own.daemon.stop()
    # This pool does not keep the prompt, so only the search itself marks the packs.
    assert host(folder.url, "1MiB").load(prompt) == 600
    host(folder.url, "32MiB", RAW).publish(600)
    assert 380 * BLOCK < host(folder.url).client.lookup(prompt) < 450 * BLOCK


def test_a_smaller_size_applies_when_a_daemon_starts(host, folder):
    first = host(folder.url, "64MiB", RAW)
    first.publish(600)
    first.daemon.stop()
    second = host(folder.url, args=["--remote-size=4MiB"])
    eventually(lambda: 0 < second.tier()["used_bytes"] <= 4 << 20)
    assert 0 < folder.used_bytes() <= 4 << 20


def test_a_folder_that_is_missing_or_wiped_is_used_once_it_is_there(host, tmp_path):
    url = (tmp_path / "volume" / "cache").as_uri()
    first = host(url)
    eventually(lambda: str(tmp_path / "volume") in first.tier()["fault"])
    prompt = first.store(4)
    (tmp_path / "volume").mkdir()
    eventually(lambda: host(url).load(prompt) == 4)
    shutil.rmtree(tmp_path / "volume" / "cache" / "kvcache")
    assert host(url).load(first.publish(4)) == 4


@pytest.mark.parametrize(("mode", "pack_mode"), [(0o755, 0o600), (0o775, 0o660), (0o777, 0o660)])
def test_packs_are_private_unless_the_folders_group_may_write(host, folder, mode, pack_mode):
    folder.path.mkdir()
    folder.path.chmod(mode)
    host(folder.url).publish(1)
    (pack,) = folder.packs()
    assert stat.S_IMODE(pack.stat().st_mode) == pack_mode
    for own in pack.parents[:3]:
        assert own.stat().st_mode & 0o777 == pack_mode | pack_mode >> 2 & 0o110


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--remote=file:///mnt/shared", "needs --remote-size"),
        ("--remote=file:///mnt/shared --remote-size=1KiB", "at least 1 MiB"),
        ("--remote=file://mnt/shared --remote-size=1GiB", "three slashes"),
        ("--remote=valkey://127.0.0.1:1 --remote-size=1GiB", "maxmemory"),
        ("--remote-size=1GiB", "needs --remote"),
    ],
)
def test_bad_settings_are_refused(socket, flags, cause):
    command = [installed_program("kvcache"), "serve", "--dram=1MiB", "--socket", socket]
    result = subprocess.run(
        [*command, *flags.split()], capture_output=True, text=True, timeout=30, check=False
    )
    assert result.returncode != 0
    assert cause in result.stderr
