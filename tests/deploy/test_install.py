"""Each way to install, used outside the checkout. `make test-install` builds dist/ first."""

import json
import os
import platform
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness.process import Process
from tests.deploy.chart import ROOT

GLIBC = (2, 28)
# These builds share a target folder, so that dependencies compile once. It is not the checkout's
# own, where cargo could mistake what was built from a clone for the working tree's.
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "install"

_MAIN_JOB = """
import sys, torch, kvcache_connector
from kvcache_connector.client import Client

tokens, blocks = list(range(64)), torch.arange(4096, dtype=torch.int32).reshape(4, 1024)
loaded = torch.zeros_like(blocks)
with Client(sys.argv[1], model="m", weights_id="w", block_tokens=16, block_bytes=4096) as client:
    assert client.store(tokens, blocks) == client.lookup(tokens) == 64
    assert client.load(tokens, loaded) == 64
assert torch.equal(loaded, blocks)
print(kvcache_connector.__file__)
"""


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CARGO_TARGET_DIR", str(TARGET))
    # These builds test the packaging. Optimising them would take three times as long.
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_LTO", "off")
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*command):
    return subprocess.check_output(command, text=True)


def built(pattern):
    found = list((ROOT / "dist").glob(pattern))
    assert len(found) == 1, f"run `make dist`: dist/{pattern} matches {len(found)} files"
    return found[0]


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def run_main_job(kvcache, python, socket):
    """Returns where the connector was imported from."""
    serve = [kvcache, "serve", "--socket", socket, "--dram", "32MiB"]
    with Process(serve, Path("daemon.log").resolve()) as daemon:
        daemon.wait_until(Path(f"{socket}.pool").exists, "its sockets")
        connector = run(python, "-c", _MAIN_JOB, socket).strip()
        status = json.loads(run(kvcache, "status", "--socket", socket, "--json"))
    assert status["stored_bytes"] == status["loaded_bytes"] == 4 * 4096
    return Path(connector)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_pip_adds_kvcache_and_changes_nothing_else(source, socket, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    # At a version that no requirement would accept, so that pip would replace them.
    stand_ins = [packages / f"{name}-0.dist-info" for name in ("torch", "vllm")]
    for folder in stand_ins:
        folder.mkdir()
        name = folder.name.partition("-")[0]
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    before = contents(packages)

    patterns = {"wheel": "*.whl", "sdist": "*.tar.gz"}
    what = f"git+{ROOT.as_uri()}" if source == "git" else built(patterns[source])
    run(venv / "bin/pip", "install", "--no-cache-dir", what)
    after = contents(packages)
    assert {path: after.get(path) for path in before} == before
    added = {path.parts[0].partition("-")[0] for path in after.keys() - before.keys()}
    assert added == {"kvcache_sidecar", "kvcache_connector"}
    (entry_points,) = packages.glob("kvcache_sidecar-*/entry_points.txt")
    assert "[sglang.srt.plugins]" in entry_points.read_text()

    # The new environment borrows torch from this one. Python does not follow the .pth files in a
    # borrowed folder, one of which leads to the checkout.
    for folder in stand_ins:
        (folder / "METADATA").unlink()
        folder.rmdir()
    (packages / "lent.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    assert run_main_job(venv / "bin/kvcache", venv / "bin/python", socket).is_relative_to(venv)


@pytest.mark.parametrize("source", ["path", "git"])
def test_cargo_installs_the_daemon(source, socket, tmp_path):
    if source == "path":
        run("git", "clone", "--quiet", ROOT, "clone")
    what = {"path": ["clone/kvcache/cli"], "git": [ROOT.as_uri(), "kvcache-sidecar"]}[source]
    run("cargo", "install", "--locked", "--root", tmp_path, f"--{source}", *what)
    assert [path.name for path in (tmp_path / "bin").iterdir()] == ["kvcache"]
    run_main_job(tmp_path / "bin/kvcache", sys.executable, socket)


def test_the_plain_binary_serves(socket, tmp_path):
    run("install", built("kvcache-*-linux"), "kvcache")
    run_main_job(tmp_path / "kvcache", sys.executable, socket)


def test_the_wheel_and_the_binary_need_only_an_old_glibc():
    wheel = built(f"*-cp310-abi3-manylinux_{GLIBC[0]}_{GLIBC[1]}_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        (module,) = [archive.extract(name) for name in archive.namelist() if ".so" in name]
    for file in (module, built("kvcache-*-linux")):
        needs = run("readelf", "--dynamic", "--version-info", "--wide", file)
        versions = re.findall(r"GLIBC_(\d+)\.(\d+)", needs)
        assert max((int(major), int(minor)) for major, minor in versions) <= GLIBC
        for library in re.findall(r"Shared library: \[(.*)\]", needs):
            assert re.match(r"(libc|libm|libdl|libpthread|librt|libutil|libgcc_s)\.|ld-", library)
