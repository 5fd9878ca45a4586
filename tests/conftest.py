import logging
import os
import tempfile
from pathlib import Path

import pytest

from benches import small_models
from benches.daemon import Daemon

SHAPE = small_models.Shape(layers=2, heads=2, context=4096, hidden=128)


@pytest.fixture(scope="session", autouse=True)
def _private_vllm_cache(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm-cache"))
    os.environ["VLLM_NO_USAGE_STATS"] = "1"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("model"), SHAPE)


@pytest.fixture
def socket():
    # Not under tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "kvcache.sock"


@pytest.fixture
def daemon(socket, tmp_path):
    with Daemon(socket, "32MiB", tmp_path / "daemon.log") as running:
        yield running


@pytest.fixture
def simulate(model, socket):
    """Starts simulated engines on `socket`."""
    from tests.simulation import Simulation, make_config

    started = []

    def start(*, model=model, engine_args=None, transfer=None, **options):
        config = make_config(model, socket, transfer=transfer, **(engine_args or {}))
        started.append(Simulation(config, **options))
        return started[-1]

    yield start
    for simulation in started:
        simulation.close()


@pytest.fixture
def warnings():
    """The connector's warnings. vLLM's logger does not propagate, so caplog would miss them."""
    import vllm  # noqa: F401  Its import would remove the handler.

    from kvcache_connector import log

    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.warn_once.cache_clear()
    log.logger.addHandler(handler)
    yield messages
    log.logger.removeHandler(handler)
