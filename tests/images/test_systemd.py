"""The unit under systemd itself, installed by the guide's commands."""

import json
import re

import pytest

from tests.deploy.chart import ROOT
from tests.images import bases
from tests.images.podman import CommandError, podman
from tests.support import eventually

SETTINGS = "/etc/kvcache/kvcache.toml"


def install_commands():
    """The guide's first block of commands for systemd, up to the one that starts the unit."""
    section = (ROOT / "docs/guides/deploy.md").read_text().partition("\n## systemd\n")[2]
    *install, start = re.search(r"(^    .*\n)+", section, re.MULTILINE)[0].splitlines()
    return "\n".join(install), start


@pytest.fixture
def host(run, daemon_image, tmp_path):
    (dist := tmp_path / "dist").mkdir()
    built = run(daemon_image, "--version")
    podman("cp", f"{built.name}:/usr/local/bin/kvcache", dist / "kvcache-x86_64-linux")
    # systemd needs SYS_ADMIN to apply the unit's ProtectSystem and the like.
    host = run(
        *["--systemd=always", "--cap-add=SYS_ADMIN", "--network=none", "--memory=1g"],
        *[f"--volume={dist}:/src/dist:ro", f"--volume={ROOT / 'deploy'}:/src/deploy:ro"],
        *["--workdir=/src", bases.systemd()],
    )
    booted = "until systemctl is-active --quiet multi-user.target; do sleep 0.2; done"
    host.exec("timeout", "120", "sh", "-c", booted)
    yield host
    print(host.exec("journalctl", "--unit=kvcache"))


def test_systemd_starts_reloads_restarts_and_stops_the_daemon(host):
    def show(key):
        return host.exec("systemctl", "show", "kvcache", "--value", f"--property={key}").strip()

    def status(user="engine"):
        command = ["kvcache", "status", "--json", "--socket=/run/kvcache/kvcache.sock"]
        return json.loads(host.exec("runuser", "-u", user, "--", *command))

    install, start = install_commands()
    host.exec("sh", "-ec", install)
    # The settings and the drop-in that the files offer for a disk tier and a shared folder.
    host.exec("sed", "-Ei", r"s/^# (\w+ = )/\1/; s/[0-9]+[GT]iB/64MiB/", SETTINGS)
    host.exec("install", "-d", "-o", "kvcache", "/mnt/shared")
    drop_ins = "/etc/systemd/system/kvcache.service.d"
    host.exec("install", "-D", "-m", "644", "-t", drop_ins, "deploy/systemd/shared-folder.conf")
    host.exec("useradd", "--groups=kvcache", "engine")
    host.exec("sh", "-ec", start)

    first = status()
    assert str(first["pid"]) == show("MainPID")
    assert {name: tier["fault"] for name, tier in first["tiers"].items()} == dict.fromkeys(
        ("dram", "disk", "remote"), ""
    )
    with pytest.raises(CommandError, match=r"(?i)permission"):
        status("nobody")
    mounts = json.loads(host.exec("findmnt", "--json", "--list", f"--task={first['pid']}"))
    modes = {mount["target"]: mount["options"][:2] for mount in mounts["filesystems"]}
    assert [modes[path] for path in ("/", "/var/cache/kvcache", "/mnt/shared")] == [
        "ro",
        "rw",
        "rw",
    ]

    host.exec("systemctl", "reload", "kvcache")
    second = status()
    assert second["took_over"]
    assert str(second["pid"]) == show("MainPID") != str(first["pid"])

    host.exec("sed", "-i", "1i not TOML", SETTINGS)
    with pytest.raises(CommandError, match="failed"):
        host.exec("systemctl", "reload", "kvcache")
    assert (status()["pid"], show("ActiveState"), show("NRestarts")) == (
        second["pid"],
        "active",
        "0",
    )
    host.exec("sed", "-i", "1d", SETTINGS)

    host.exec("systemctl", "kill", "--signal=KILL", "kvcache")
    eventually(lambda: (show("NRestarts"), show("ActiveState")) == ("1", "active"), 60)
    assert not status()["took_over"]

    host.exec("systemctl", "reload", "kvcache")
    host.exec("systemctl", "stop", "kvcache")
    assert (show("ActiveState"), show("Result")) == ("inactive", "success")
    # A daemon that is killed leaves its sockets behind.
    assert host.exec("ls", "/run/kvcache") == ""
    assert "not our child" not in host.exec("journalctl", "--unit=kvcache")
