"""vLLM's image with the connector: beside the daemon's container, and by itself."""

import json

import pytest

from harness.daemon import connector_config
from harness.process import free_port
from tests.images.containers import (
    BLOCKS,
    ENGINE_ARGS,
    ENGINE_ENV,
    MIB,
    UNPRIVILEGED,
    ContainerEngine,
    assert_reloads,
    store,
)
from tests.images.podman import podman
from tests.support import eventually
from tests.test_real_vllm import ask_afresh

ENGINE_MEMORY = 4096 * MIB
SOCKET = "/run/kvcache/kvcache.sock"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def engine_flags(public_model, port):
    flags = [f"--memory={ENGINE_MEMORY}", "--shm-size=1g", f"--publish=127.0.0.1:{port}:8000"]
    flags += [f"--env={key}={value}" for key, value in ENGINE_ENV.items()]
    return [*UNPRIVILEGED, *flags, f"--volume={public_model}:/model:ro"]


def test_a_prompt_reloads_after_either_container_restarts(
    daemon_image, vllm_image, run, volume, engine_flags, port, tmp_path
):
    socket, disk = volume("socket"), volume("disk")
    daemon = run(
        *[*UNPRIVILEGED, "--read-only", "--memory=512m", "--network=none"],
        *[f"--volume={socket}:/run/kvcache", f"--volume={disk}:/var/cache/kvcache"],
        *[daemon_image, "serve", "--socket-group=65532", "--dram=256MiB"],
        *["--disk=/var/cache/kvcache", "--disk-size=256MiB"],
    )
    daemon.wait_for_daemon()
    # A busy host must not turn a hit into a timeout.
    config = connector_config(SOCKET, lookup_timeout_ms=2000)
    engine = run(
        *[*engine_flags, "--user=2000:0", "--env=HOME=/tmp", "--env=USER=vllm"],
        *[f"--volume={socket}:/run/kvcache:ro", "--group-add=65532", "--entrypoint=kvcache"],
        *[vllm_image, "run", f"--socket={SOCKET}", "--", "vllm", "serve", "/model", *ENGINE_ARGS],
        f"--kv-transfer-config={json.dumps(config)}",
    )
    with ContainerEngine(engine, port, tmp_path) as vllm:
        daemon.assert_confined(65532, 512 * MIB)
        engine.assert_confined(2000, ENGINE_MEMORY)
        for kind in ("pid", "ipc", "mnt", "net"):
            assert daemon.namespace(kind) != engine.namespace(kind)
        # The default seccomp profile refuses io_uring.
        assert "I/O with threads" in daemon.status()["tiers"]["disk"]["location"]
        prompt, local = store(vllm, daemon)

    engine.stop()
    podman("start", engine.name)
    with ContainerEngine(engine, port, tmp_path) as vllm:
        assert_reloads(vllm, daemon, prompt, local, "dram")
        eventually(lambda: daemon.status()["tiers"]["disk"]["blocks"] == BLOCKS)

        assert daemon.stop() == 0
        uncached = ask_afresh(vllm, prompt)
        assert (uncached.cached_tokens, uncached.token_ids) == (0, local.token_ids)

        podman("start", daemon.name)
        daemon.wait_for_daemon()
        eventually(lambda: daemon.status()["tiers"]["disk"]["blocks"] == BLOCKS)
        assert daemon.status()["tiers"]["dram"]["blocks"] == 0
        assert_reloads(vllm, daemon, prompt, local, "disk")


def test_one_container_runs_both(vllm_image, run, engine_flags, port, tmp_path):
    both = run(
        *[*engine_flags, "--entrypoint=kvcache", vllm_image, "run", "--dram=256MiB", "--"],
        *["vllm", "serve", "/model", *ENGINE_ARGS],
    )
    with ContainerEngine(both, port, tmp_path) as vllm:
        both.assert_confined(0, ENGINE_MEMORY)
        assert_reloads(vllm, both, *store(vllm, both), "dram")
    assert both.stop() == 0
