import contextlib
import tempfile
import uuid
from pathlib import Path

import pytest

from harness import small_models
from harness.daemon import Daemon
from harness.process import free_port
from harness.stores import Seaweed, Valkey, join_cluster
from kvcache_connector.client import Client, log
from tests import mock_s3
from tests.stores import SharedFolder

SHAPE = small_models.Shape(layers=2, heads=2, context=4096, hidden=128)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("model"), SHAPE)


@pytest.fixture
def daemon(socket, tmp_path):
    with Daemon(socket, "32MiB", tmp_path / "daemon.log") as running:
        yield running


@pytest.fixture
def simulate(model, socket):
    """Starts simulated engines on `socket`."""
    from tests.simulation import Simulation, make_config

    started = []

    def start(*, model=model, engine_args=None, transfer=None, kind=Simulation, **options):
        config = make_config(model, socket, transfer=transfer, **(engine_args or {}))
        started.append(kind(config, **options))
        return started[-1]

    yield start
    for simulation in started:
        simulation.close()


@pytest.fixture
def plain_cpu(monkeypatch):
    """On a CPU with bf16 instructions, vLLM changes two settings that a namespace covers."""
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    monkeypatch.delenv("VLLM_SSM_CONV_STATE_LAYOUT", raising=False)


@pytest.fixture
def warnings(monkeypatch):
    """Collects the connector's warnings without a log handler, which vLLM would remove at start."""
    messages = []
    log.warn_once.cache_clear()
    monkeypatch.setattr(
        log.logger, "warning", lambda text, *args, **_: messages.append(text % args)
    )
    return messages


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def start_daemon(stack):
    def start(url, dram="16MiB", args=()):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        args = ["--remote", url, *args]
        env = {"KVCACHE_REMOTE_SIZE": f"{SharedFolder.SIZE}B"} if url.startswith("file:") else {}
        return stack.enter_context(Daemon(folder / "s", dram, folder / "log", args=args, env=env))

    return start


@pytest.fixture
def host(stack, start_daemon):
    from tests.hosts import NAMES, Host

    def start(*arguments, **options):
        daemon = start_daemon(*arguments, **options)
        return Host(daemon, stack.enter_context(Client(daemon.socket, **NAMES)))

    return start


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path / "valkey") as server:
        yield server


@pytest.fixture
def cluster(stack, tmp_path):
    buses = [free_port() for _ in range(3)]
    nodes = [
        stack.enter_context(
            Valkey(tmp_path / str(bus), ["--cluster-enabled", "yes", "--cluster-port", str(bus)])
        )
        for bus in buses
    ]
    join_cluster(nodes, buses)
    return nodes[0]


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    from tests.hosts import NAMES, Host

    folder = tmp_path_factory.mktemp("s3")
    with Seaweed(folder) as server:
        # SeaweedFS takes seconds over its first S3 write, so that write is made here.
        with (
            tempfile.TemporaryDirectory() as name,
            Daemon(
                Path(name, "s"), "1MiB", folder / "log", args=["--remote", server.url]
            ) as daemon,
            Client(daemon.socket, **NAMES) as client,
        ):
            Host(daemon, client).publish(1)
        yield server
        server.kill()


@pytest.fixture
def s3(seaweed):
    """Each test gets a prefix of its own in one SeaweedFS server."""
    seaweed.prefix = uuid.uuid4().hex
    return seaweed


@pytest.fixture
def bucket():
    with mock_s3.serving() as serving:
        yield serving


@pytest.fixture
def folder(tmp_path):
    return SharedFolder(tmp_path / "shared folder")
