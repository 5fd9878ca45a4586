"""The compose files, the systemd unit and the release workflow, each read by its own tool."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from socket import AF_UNIX, SOCK_DGRAM
from socket import socket as Socket

import psutil
import pytest

from harness.daemon import connector_config
from harness.process import Process, free_port, installed_program
from harness.tools import tool
from tests.deploy.chart import ROOT

SYSTEMD = ROOT / "deploy/systemd"


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def compose(vendor, **variables):
    file = ROOT / f"deploy/compose/{vendor}.yaml"
    return run(tool("docker-compose"), "-f", file, "config", "--format=json", env=variables)


@pytest.mark.parametrize("vendor", ["nvidia", "rocm"])
def test_compose_joins_vllm_to_the_daemon(vendor):
    result = compose(vendor, MODEL="a/model", DRAM="64GiB", ENGINE_ARGS="-tp 2")
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    daemon, vllm = services["kvcache"], services["vllm"]
    dockerfile = Path(vllm["build"]["context"], vllm["build"]["dockerfile"]).read_text()
    assert f" AS {vllm['build']['target']}\n" in dockerfile
    socket = Path(re.search("KVCACHE_SOCKET=(.*)", dockerfile)[1])
    assert json.loads(vllm["entrypoint"][-1].partition("=")[2]) == connector_config(socket)
    assert vllm["command"] == ["a/model", "-tp", "2"]
    assert daemon["environment"]["KVCACHE_DRAM"] == "64GiB"
    for service in (daemon, vllm):
        assert not {"ipc", "pid", "privileged"} & service.keys()
        assert {v["target"]: v["source"] for v in service["volumes"]}[
            str(socket.parent)
        ] == "socket"
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
    assert ("rocm" in vllm["build"]["args"]["ENGINE_IMAGE"]) == (vendor == "rocm")
    assert ("/dev/kfd" if vendor == "rocm" else "nvidia") in json.dumps(vllm)


def test_compose_asks_for_a_model():
    result = compose("nvidia")
    assert result.returncode != 0
    assert "set MODEL" in result.stderr


def test_the_workflows_pass_actionlint():
    result = run(tool("actionlint"), *ROOT.glob(".github/workflows/*.yml"))
    assert (result.returncode, result.stdout) == (0, "")


@pytest.fixture
def unit(tmp_path):
    """The unit, with the program and its settings where this checkout has them."""
    text = (SYSTEMD / "kvcache.service").read_text()
    text = text.replace("/usr/local/bin/kvcache", str(installed_program("kvcache")))
    (tmp_path / "kvcache.service").write_text(text.replace("/etc/kvcache", str(tmp_path)))
    return tmp_path / "kvcache.service"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(unit):
    (drop_ins := unit.with_suffix(".service.d")).mkdir()
    settings = (SYSTEMD / "shared-folder.conf").read_text()
    (drop_ins / "shared-folder.conf").write_text(re.sub(r"# (\w+=)", r"\1", settings))
    result = run("systemd-analyze", "verify", unit)
    # An unknown key is only a warning.
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_units_commands_start_and_reload_the_daemon(unit, socket, tmp_path):
    def command(key):
        line = re.search(f"^{key}=(.*)", unit.read_text().replace("\\\n", " "), re.MULTILINE)[1]
        return shlex.split(line.replace("$$", "$"))

    def announced():
        fields = {}
        while "READY" not in fields:
            fields |= dict(line.split("=", 1) for line in manager.recv(4096).decode().split())
        return int(fields["MAINPID"])

    # With the settings that the file offers in comments.
    settings = re.sub(r"# (\w+ = )", r"\1", (SYSTEMD / "kvcache.toml").read_text())
    settings = re.sub(r"\d+[GT]iB", "64MiB", settings).replace("9400", str(free_port()))
    settings = settings.replace("/var/cache/kvcache", str(tmp_path / "disk"))
    settings = settings.replace("/mnt/shared", str(tmp_path / "shared"))
    (tmp_path / "kvcache.toml").write_text(settings)
    env = {"KVCACHE_SOCKET": str(socket), "NOTIFY_SOCKET": f"{socket}.notify"}
    env["KVCACHE_SOCKET_GROUP"] = str(os.getegid())
    socket.parent.chmod(0o750)
    with Socket(AF_UNIX, SOCK_DGRAM) as manager:
        manager.bind(env["NOTIFY_SOCKET"])
        manager.settimeout(60)
        with Process(command("ExecStart"), tmp_path / "old.log", env=env) as old:
            assert announced() == old.pid
            env["MAINPID"] = str(old.pid)

            (tmp_path / "kvcache.toml").write_text("not TOML")
            with Process(command("ExecReload"), tmp_path / "bad.log", env=env) as reload:
                reload.wait_until(lambda: reload.returncode == 1, "the reload to fail")
            assert old.returncode is None

            (tmp_path / "kvcache.toml").write_text(settings)
            with Process(command("ExecReload"), tmp_path / "new.log", env=env) as reload:
                new = psutil.Process(announced())
                reload.wait_until(lambda: old.returncode == reload.returncode == 0, "the reload")
                assert "--takeover" in new.cmdline()
                status = run(installed_program("kvcache"), "status", "--json", "--socket", socket)
                assert {"dram", "disk", "remote"} <= json.loads(status.stdout)["tiers"].keys()
