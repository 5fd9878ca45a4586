"""The chart's rendered commands and probes, run with a container's isolation."""

import json
import os
import shutil
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from harness.process import Process, free_port, is_listening
from harness.tools import tool
from tests import network
from tests.deploy.chart import pod, pods, render
from tests.deploy.pod import SHM_BYTES, Identity, Pod, PodEngine
from tests.support import eventually, fresh_prompt, frozen, same
from tests.test_real_vllm import BLOCK, BLOCK_BYTES, LENGTH, ask, ask_afresh, pool_args

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become the chart's users")

POOL_BYTES = 4 * SHM_BYTES
TOKEN, PASSWORD = "a-token-for-the-scraper", "a-password-for-the-store"


def render_here(port, **values):
    http = {"address": "127.0.0.1", "port": port, **values.pop("http", {})}
    return render(dram=f"{POOL_BYTES >> 20} Mi", http=http, **values)


@contextmanager
def serving(home):
    with home.start("kvcache") as daemon:
        daemon.wait_until(lambda: home.probe("kvcache", "startupProbe"), "its start-up probe")
        eventually(lambda: status(home)["tiers"]["dram"]["ready_bytes"] == POOL_BYTES)
        yield daemon


def run_in(home, name, *command):
    return subprocess.check_output(home.command(name, command), text=True, timeout=120)


def status(home):
    return json.loads(run_in(home, "kvcache", "kvcache", "status", "--json"))


def first_process(container):
    (process,) = psutil.Process(container.pid).children()
    return process


def test_vllm_reloads_from_its_sidecar(model, tmp_path):
    engine = {
        "model": "/model",
        "port": free_port(),
        "args": ["--host=127.0.0.1", "--enforce-eager", "--enable-prompt-tokens-details"],
        "connector": {"lookup_timeout_ms": 2000},
        "shm": "",
        # Keeps the worker in the engine's process, as on one GPU. vLLM's queues to one in another
        # process would not fit this /dev/shm, with or without a connector.
        "env": [{"name": "VLLM_ENABLE_V1_MULTIPROCESSING", "value": "0"}],
        "volumes": [{"name": "model", "emptyDir": {}}],
        "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": True}],
    }
    engine["args"] += pool_args(24)
    home = Pod(pod(render_here(free_port(), engine=engine), "Deployment"), tmp_path, tmp_path)
    for file in model.iterdir():
        (home.volumes["model"] / file.name).write_bytes(file.read_bytes())
    home.initialise()
    with serving(home) as daemon, PodEngine(home) as vllm:
        assert home.probe("kvcache", "livenessProbe")
        assert home.probe("vllm", "readinessProbe")
        processes = [first_process(daemon), first_process(vllm)]
        assert [process.uids().effective for process in processes] == [65532, 2000]
        folders = [Path(f"/proc/{process.pid}") for process in processes]
        for kind in ("pid", "ipc", "mnt"):
            spaces = {(each / "ns" / kind).readlink() for each in [*folders, Path("/proc/self")]}
            assert len(spaces) == 3
        for folder in folders:
            assert psutil.disk_usage(str(folder / "root/dev/shm")).total == SHM_BYTES

        prompt = fresh_prompt(LENGTH)
        eventually(lambda: status(home)["models"])
        assert ask(vllm, prompt).cached_tokens == 0
        local = ask(vllm, prompt)
        eventually(lambda: status(home)["stored_bytes"] == 8 * BLOCK_BYTES)
        reloaded = ask_afresh(vllm, prompt)
        assert reloaded.cached_tokens == 8 * BLOCK
        assert same(reloaded, local)
        eventually(lambda: status(home)["loaded_bytes"] == 8 * BLOCK_BYTES)

        limit = home.containers["kvcache"]["resources"]["limits"]["memory"]
        used = processes[0].memory_info()
        assert POOL_BYTES + used.rss - used.shared < int(limit.removesuffix("Mi")) << 20

        # As the first process of its namespace, it gets only the signals that it handles.
        processes[0].terminate()
        daemon.wait_until(lambda: daemon.returncode == 0, "it to stop")
        assert not home.probe("kvcache", "livenessProbe")
        assert ask_afresh(vllm, prompt).token_ids == local.token_ids


@pytest.mark.parametrize("mode", ["sidecar", "node"])
def test_an_engine_on_two_hosts_reloads_from_a_daemon_on_each(mode, model, stack, tmp_path):
    engine = {
        "model": "/model",
        "hosts": 2,
        "args": ["--tensor-parallel-size=2", "--enforce-eager", "--enable-prompt-tokens-details"],
        "connector": {"lookup_timeout_ms": 2000},
        "shm": "1GiB",
        "env": [
            {"name": "OMP_NUM_THREADS", "value": "1"},
            {"name": "TORCH_COMPILE_DISABLE", "value": "1"},
        ],
        "volumes": [{"name": "model", "emptyDir": {}}],
        "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": True}],
    }
    engine["args"] += pool_args(24)
    templates = pods(render_here(9400, mode=mode, engine=engine))
    hosts, homes, daemons = stack.enter_context(network.two_hosts()), [], []
    # test_cluster.py checks that a real controller gives the pods such names and labels.
    labels, dns = (
        {"apps.kubernetes.io/pod-index": "1"},
        {"kvcache-vllm-1.kvcache-hosts": hosts[0].address},
    )
    for host, name in zip(hosts, ["kvcache-vllm", "kvcache-vllm-host1"], strict=True):
        node, identity = tmp_path / name, Identity(f"{name}-1", host.address, labels, dns)
        homes.append(Pod(templates[name]["spec"], node / "engine", node, identity=identity))
        shutil.copytree(
            model, homes[-1].volumes["model"], dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        homes[-1].volumes["model"].chmod(0o755)
        homes[-1].initialise()
        daemons.append(homes[-1])
        if mode == "node":
            daemons[-1] = Pod(templates["kvcache"]["spec"], node / "daemon", node)
            daemons[-1].initialise()
        with host.entered():
            stack.enter_context(serving(daemons[-1]))

    def passes(kind):
        with hosts[1].entered():
            return homes[1].probe("vllm", kind)

    with hosts[1].entered():
        headless = stack.enter_context(homes[1].start("vllm"))
    stack.callback(headless.kill)
    assert not passes("startupProbe")
    with hosts[0].entered(), PodEngine(homes[0]) as vllm:
        assert passes("startupProbe")
        assert passes("livenessProbe")
        prompt = fresh_prompt(LENGTH)
        assert ask(vllm, prompt).cached_tokens == 0
        local = ask(vllm, prompt)
        eventually(lambda: ask_afresh(vllm, prompt).cached_tokens == 8 * BLOCK, timeout=60)
        assert same(ask_afresh(vllm, prompt), local)
        for home in daemons:
            eventually(lambda home=home: status(home)["loaded_bytes"] >= 8 * BLOCK_BYTES)

        # A first host that is only slow must not cost the others a restart, but a dead one must.
        with frozen(first_process(vllm)):
            assert passes("livenessProbe")
        vllm.kill()
        assert not passes("livenessProbe")


@pytest.mark.parametrize("numa", [False, True])
def test_the_daemon_places_its_pool_if_it_may_and_serves_either_way(numa, tmp_path):
    objects = render_here(free_port(), numa=numa, daemon={"args": ["--numa-nodes=0"]})
    home = Pod(pod(objects, "Deployment"), tmp_path, tmp_path)
    home.initialise()
    with serving(home) as daemon:
        daemon.wait_until(lambda: "DRAM pool ready" in daemon.log_text(), "its pool")
        assert ("give the daemon CAP_SYS_NICE" in daemon.log_text()) != numa
        maps = Path(f"/proc/{first_process(daemon).pid}/numa_maps").read_text().splitlines()
        policies = {line.split()[1] for line in maps if "kvcache-pool" in line}
        assert policies == {"prefer:0" if numa else "default"}
        assert run_in(home, "vllm", "python", "-c", _CLIENT, "store").split() == ["64"]


_CLIENT = """
import sys, torch
from kvcache_connector.client import Client

tokens, blocks = list(range(64)), torch.arange(4096, dtype=torch.int32).reshape(4, 1024)
shape = dict(model="m", weights_id="w", block_tokens=16, block_bytes=4096)
with Client("/run/kvcache/kvcache.sock", **shape) as client:
    if sys.argv[1] == "store":
        print(client.store(tokens, blocks))
    else:
        loaded = torch.zeros_like(blocks)
        print(client.load(tokens, loaded), torch.equal(loaded, blocks))
"""


def test_a_nodes_daemon_serves_another_pod_and_restarts_warm(tmp_path):
    port, store_port = free_port(), free_port()
    objects = render_here(
        port,
        mode="node",
        disk={"size": "64MiB"},
        remote={"url": f"valkey://127.0.0.1:{store_port}", "secret": "store"},
        http={"tokenSecret": "scraper"},
    )
    secrets = {"store": {"KVCACHE_REMOTE_PASSWORD": PASSWORD}, "scraper": {"token": TOKEN}}
    home = Pod(pod(objects, "DaemonSet"), tmp_path / "daemon", tmp_path / "node", secrets)
    user = Pod(pod(objects, "Deployment"), tmp_path / "engine", tmp_path / "node")
    user.initialise()
    home.initialise()
    valkey = [tool("valkey-server"), "--bind", "127.0.0.1", "--port", str(store_port)]
    valkey += ["--requirepass", PASSWORD, "--save", "", "--dir", tmp_path]
    with Process(valkey, tmp_path / "valkey.log") as store:
        store.wait_until(lambda: is_listening(store_port), "its port")
        with serving(home):
            assert home.probe("kvcache", "readinessProbe")
            url = f"http://127.0.0.1:{port}/metrics"
            with pytest.raises(urllib.error.HTTPError, match="401"):
                urllib.request.urlopen(url)
            request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
            with urllib.request.urlopen(request) as reply:
                assert b"kvcache_tier_capacity_bytes" in reply.read()
            assert run_in(user, "vllm", "python", "-c", _CLIENT, "store").split() == ["64"]
            eventually(lambda: status(home)["tiers"]["disk"]["blocks"] == 4)
            eventually(lambda: status(home)["tiers"]["remote"]["stored_bytes"] > 0)
    home.initialise()
    with serving(home):
        assert run_in(user, "vllm", "python", "-c", _CLIENT, "load").split() == ["64", "True"]


def test_two_replicas_share_blocks_through_a_volume(tmp_path):
    """The volume is as on a file server: root's, and open to one group."""
    (shared := tmp_path / "node/shared").mkdir(parents=True)
    os.chown(shared, 0, 65532)
    shared.chmod(0o770)
    remote, homes = {"volume": {"hostPath": {"path": "/shared"}}, "size": "64Mi"}, []
    for name in ("first", "second"):
        spec = pod(render_here(free_port(), remote=remote, compression=True), "Deployment")
        homes.append(Pod(spec, tmp_path / name, tmp_path / "node"))
        homes[-1].initialise()
    first, second = homes
    with serving(first), serving(second):
        assert run_in(first, "vllm", "python", "-c", _CLIENT, "store").split() == ["64"]
        eventually(lambda: status(first)["tiers"]["remote"]["stored_bytes"] > 0)
        assert run_in(second, "vllm", "python", "-c", _CLIENT, "load").split() == ["64", "True"]
