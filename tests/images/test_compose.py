"""deploy/compose/cpu.yaml, under Docker Compose with podman as its engine."""

import os
import shlex
import urllib.error
import urllib.request

import pytest
import yaml

from harness.process import Process, free_port
from harness.tools import tool
from tests.deploy.chart import ROOT
from tests.images import bases
from tests.images.containers import (
    ENGINE_ARGS,
    ENGINE_ENV,
    Container,
    ContainerEngine,
    assert_reloads,
    store,
)
from tests.images.podman import output

TOKEN = "a-token-for-the-scraper"

# The test's own image names, ports, model and memory limit.
_OVERRIDE = """
services:
  kvcache:
    image: localhost/kvcache-test/compose-kvcache
    ports: !override ["127.0.0.1:{daemon_port}:9400"]
  vllm:
    image: localhost/kvcache-test/compose-vllm
    ports: !override ["127.0.0.1:{engine_port}:8000"]
    volumes: ["{model}:/model:ro"]
    environment: {environment}
    mem_limit: 4g
"""


@pytest.fixture
def docker_host(socket, tmp_path):
    command = ["podman", "system", "service", "--time=0", f"unix://{socket}"]
    with Process(command, tmp_path / "podman.log") as service:
        service.wait_until(socket.exists, "its socket")
        yield f"unix://{socket}"


@pytest.mark.usefixtures("daemon_image", "vllm_image")
def test_compose_builds_both_and_the_cache_outlives_vllm(
    base_images, docker_host, public_model, name, stack, tmp_path
):
    ports = {"daemon_port": free_port(), "engine_port": free_port()}
    environment = yaml.safe_dump(ENGINE_ENV, default_flow_style=True, width=1000)
    override = tmp_path / "override.yaml"
    override.write_text(_OVERRIDE.format(model=public_model, environment=environment, **ports))
    compose = [tool("docker-compose"), "--project-name", name]
    compose += ["--file", ROOT / "deploy/compose/cpu.yaml", "--file", override]
    env = {
        **os.environ,
        **base_images,
        "ENGINE_IMAGE": bases.engine(),
        "DOCKER_HOST": docker_host,
        "DOCKER_BUILDKIT": "0",  # podman has no BuildKit.
        "MODEL": "/model",
        "DRAM": "256MiB",
        "ENGINE_ARGS": shlex.join(ENGINE_ARGS),
        "KVCACHE_HTTP_TOKEN": TOKEN,
    }
    daemon, engine = Container(f"{name}-kvcache-1"), Container(f"{name}-vllm-1")

    stack.callback(output, *compose, "down", "--volumes", "--timeout=0", env=env)
    output(*compose, "up", "--build", "--no-start", env=env)
    with Process([*compose, "up", "--detach"], tmp_path / "compose.log", env=env) as up:
        up.wait_until(daemon.is_healthy, "the daemon's health check", 120)
        up.wait_until(lambda: up.returncode == 0, "vLLM's container", 120)

    with ContainerEngine(engine, ports["engine_port"], tmp_path) as vllm:
        daemon.assert_confined(65532)
        prompt, local = store(vllm, daemon)
    output(*compose, "restart", "vllm", env=env)
    with ContainerEngine(engine, ports["engine_port"], tmp_path) as vllm:
        assert_reloads(vllm, daemon, prompt, local, "dram")

    url = f"http://127.0.0.1:{ports['daemon_port']}/metrics"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(url)
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.urlopen(request) as reply:
        assert b"kvcache_tier_capacity_bytes" in reply.read()
