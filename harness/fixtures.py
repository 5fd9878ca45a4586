"""The pytest fixtures that every suite has. pyproject.toml loads this module as a plugin."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_vllm_cache(tmp_path_factory: pytest.TempPathFactory) -> None:
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm-cache"))
    os.environ["VLLM_NO_USAGE_STATS"] = "1"


@pytest.fixture
def socket() -> Iterator[Path]:
    """A path for a daemon's socket. One under `tmp_path` can be too long for a socket's name."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "kvcache.sock"
