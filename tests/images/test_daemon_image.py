"""The daemon's image, by itself."""

import json
from pathlib import Path

import pytest

from tests.images.containers import MIB, UNPRIVILEGED
from tests.images.podman import CommandError, podman
from tests.support import eventually


def test_the_health_check_follows_the_daemon(run, daemon_image):
    daemon = run(*UNPRIVILEGED, "--read-only", daemon_image, "serve", "--dram=16MiB")
    daemon.wait_for_daemon()
    assert daemon.is_healthy()
    daemon.exec("rm", "/run/kvcache/kvcache.sock")
    assert not daemon.is_healthy()


def test_the_default_pool_follows_the_memory_limit(run, daemon_image):
    daemon = run(*UNPRIVILEGED, "--memory=512m", daemon_image)
    daemon.wait_for_daemon()
    daemon.assert_confined(65532, 512 * MIB)
    assert daemon.status()["tiers"]["dram"]["capacity_bytes"] == 128 * MIB
    assert daemon.stop() == 0


def test_a_pool_over_the_memory_limit_is_refused(daemon_image):
    with pytest.raises(CommandError, match="memory limit of 256 MiB"):
        podman("run", "--rm", "--memory=256m", daemon_image, "serve", "--dram=1GiB", timeout=120)


def test_the_daemon_serves_where_mbind_is_refused(run, daemon_image, tmp_path):
    """podman's profile allows mbind. Docker's and containerd's do so only with CAP_SYS_NICE."""
    default = podman("info", "--format={{.Host.Security.SECCOMPProfilePath}}").strip()
    profile = json.loads(Path(default).read_text())
    for rule in profile["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name != "mbind"]
    (stricter := tmp_path / "seccomp.json").write_text(json.dumps(profile))

    def log(*flags):
        daemon = run(*UNPRIVILEGED, *flags, daemon_image, "serve", "--dram=64MiB", "--numa-nodes=0")
        daemon.wait_for_daemon()
        eventually(lambda: "DRAM pool ready" in daemon.log())
        return daemon.log()

    assert "CAP_SYS_NICE" not in log()
    assert "give the daemon CAP_SYS_NICE" in log(f"--security-opt=seccomp={stricter}")
