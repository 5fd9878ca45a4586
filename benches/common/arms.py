"""The systems under comparison, each behind its own vLLM with the same settings."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benches.common import peers
from benches.common.backend import POOL_GIB, Backend
from benches.common.errors import BenchError
from harness.daemon import Daemon, connector_config
from harness.engine import Engine
from harness.process import Process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("float32", "bfloat16")

_MODEL_FILES = ["*.json", "*.txt", "model.safetensors"]
_ENGINE_ARGS = ("--kv-cache-memory-bytes", str(512 << 20), "--disable-uvicorn-access-log")
_ORDINARY_TOKENS = range(1_000, 49_000)


@dataclass(frozen=True)
class Arm:
    engine: Engine
    backend: Backend

    @property
    def processes(self) -> list[Process]:
        server = self.backend.server
        return [self.engine] if server is None else [self.engine, server]


@contextlib.contextmanager
def kvcache(folder: Path) -> Iterator[Backend]:
    socket = folder / "kvcache.sock"
    with Daemon(socket, f"{POOL_GIB}GiB", folder / "kvcache.log") as daemon:
        yield Backend(daemon, connector_config(socket))


BACKENDS: dict[str, Callable[[Path], contextlib.AbstractContextManager[Backend]]] = {
    "kvcache": kvcache,
    "lmcache": peers.lmcache,
    "mooncake": peers.mooncake,
    "none": lambda _: contextlib.nullcontext(Backend()),
}


@contextlib.contextmanager
def start(name: str, dtype: str, threads: int, folder: Path, model: str = MODEL) -> Iterator[Arm]:
    log = folder / f"vllm-{name}.log"
    args = [*_ENGINE_ARGS, "--dtype", dtype]
    with BACKENDS[name](folder) as backend:
        env = {**backend.env, "OMP_NUM_THREADS": str(threads)}
        with Engine(model, log, args=args, connector=backend.connector, env=env) as vllm:
            yield Arm(vllm, backend)


def download_model(name: str = MODEL) -> None:
    try:
        snapshot_download(name, allow_patterns=_MODEL_FILES)
    except OSError as error:
        raise BenchError(f"cannot download {name}: {error}") from error


def random_prompt(rng: random.Random, tokens: int) -> list[int]:
    """Token ids rather than text, for an exact length and no tokenizer in the timings."""
    return rng.choices(_ORDINARY_TOKENS, k=tokens)
