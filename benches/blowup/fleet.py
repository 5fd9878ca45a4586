"""Starts and stops each arm's vLLM, all with the same settings."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benches.blowup import probe
from benches.blowup.models import Model
from benches.blowup.server import Server
from benches.blowup.target import ENGINE, HBM, HOLD, KVCACHE, LMCACHE, Target
from benches.common import peers
from benches.common.backend import Backend
from benches.common.errors import BenchError
from harness.daemon import Daemon, connector_config
from harness.engine import Engine
from harness.process import Process

CPU = "cpu"
# vLLM's default on ROCm is ROCM_ATTN, which it refuses to use with any connector.
ATTENTION_BACKENDS = {CPU: "CPU_ATTN", "cuda": "FLASH_ATTN", "rocm": "TRITON_ATTN"}

_START_TIMEOUT_S = 3600
_ENGINE_OVERHEAD_BYTES = 2 << 30
_ROOT = Path(__file__).resolve().parents[2]


def platform() -> str:
    if "cpu" in metadata.version("vllm"):
        return CPU
    return "rocm" if "rocm" in metadata.version("torch") + metadata.version("vllm") else "cuda"


@functools.cache
def gpus(platform: str) -> list[str]:
    if platform == CPU:
        return []
    # A child process asks, so that this process holds no GPU memory.
    code = "from torch.cuda import *\nfor i in range(device_count()): print(get_device_name(i))"
    child = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    if not child.stdout:
        raise BenchError(f"this vLLM is built for {platform}, and torch finds no GPU")
    return child.stdout.splitlines()


@dataclass(frozen=True)
class Setup:
    """What every engine of a fleet is started with."""

    platform: str
    model: Model
    max_model_len: int
    tp: int
    attention_backend: str
    pool_tokens: int | None
    """The size of vLLM's own cache on a CPU. On a GPU, `gpu_mem` decides it."""
    gpu_mem: float | None
    dram_gpu_mem: float | None
    dram_gib: float
    hbm_bytes: int | None
    vllm_args: tuple[str, ...]

    def fits_together(self, names: Sequence[str]) -> bool:
        if self.pool_tokens is None:
            return len(names) == 1
        engine = self.pool_tokens * self.model.kv_bytes_per_token + _ENGINE_OVERHEAD_BYTES * self.tp
        dram = sum(name != ENGINE for name in names) * self.dram_gib * 2**30
        return bool(len(names) * engine + dram < psutil.virtual_memory().available)

    def describe(self) -> dict[str, Any]:
        described = {**vars(self), "vllm_args": list(self.vllm_args), "gpus": gpus(self.platform)}
        del described["model"]
        return described | {
            "dtype": self.model.dtype,
            "kv_bytes_per_token": self.model.kv_bytes_per_token,
        }

    def engine_args(self, arm: str) -> list[str]:
        args = [
            f"--dtype={self.model.dtype}",
            f"--max-model-len={self.max_model_len}",
            f"--tensor-parallel-size={self.tp}",
            f"--attention-backend={self.attention_backend}",
            f"--scheduler-cls={probe.__name__}.scheduler",
            "--served-model-name=model",
            "--enable-prefix-caching",
            "--disable-uvicorn-access-log",
        ]
        if self.pool_tokens is not None:
            pool_bytes = self.pool_tokens * self.model.kv_bytes_per_token
            args.append(f"--kv-cache-memory-bytes={pool_bytes // self.tp}")
        else:
            share = self.gpu_mem if arm == ENGINE else self.dram_gpu_mem
            args.append(f"--gpu-memory-utilization={share}")
        return [*args, *self.vllm_args]


@dataclass(frozen=True)
class Fleet:
    targets: dict[str, Target]
    cpu_users: list[Process]
    """The processes that share the CPU with the arm that is being measured."""


def attach(urls: dict[str, str]) -> Fleet:
    return Fleet({arm: Target(arm, Server(url)) for arm, url in urls.items()}, [])


@contextlib.contextmanager
def start(setup: Setup, names: Sequence[str], logs: Path) -> Iterator[Fleet]:
    with contextlib.ExitStack() as stack:
        # The sockets are not under `logs`, whose path can be too long for a socket's name.
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blowup-")))
        started = {name: _start_arm(stack, setup, name, sockets, logs / name) for name in names}
        fleet = Fleet({}, [])
        for name, (engine, backend) in started.items():
            engine.wait_until_serving(_START_TIMEOUT_S)
            for line in engine.log_text().splitlines():
                if "CACHING IS OFF" in line:
                    raise BenchError(f"the {name} arm would measure nothing: {line}")
            daemon = backend.server if isinstance(backend.server, Daemon) else None
            log = logs / name / "probe.jsonl"
            fleet.targets[name] = Target(name, Server(engine.url), daemon, log)
            if setup.platform == CPU:
                fleet.cpu_users.extend(filter(None, [engine, backend.server]))
        yield fleet


def _start_arm(
    stack: contextlib.ExitStack, setup: Setup, name: str, sockets: Path, logs: Path
) -> tuple[Engine, Backend]:
    logs.mkdir(parents=True, exist_ok=True)
    (logs / "probe.jsonl").write_bytes(b"")
    backend = stack.enter_context(_backend(setup, name, sockets / f"{name}.sock", logs))
    path = [str(_ROOT), backend.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))]
    env = {
        **backend.env,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // setup.tp)),
        probe.FILE_VARIABLE: str((logs / "probe.jsonl").resolve()),
    }
    engine = Engine(
        setup.model.path,
        logs / "vllm.log",
        args=setup.engine_args(name),
        connector=backend.connector,
        env=env,
        eager=setup.platform == CPU,
        wait=False,
    )
    return stack.enter_context(engine), backend


@contextlib.contextmanager
def _backend(setup: Setup, name: str, socket: Path, logs: Path) -> Iterator[Backend]:
    if name == ENGINE:
        yield Backend()
    elif name in (KVCACHE, HOLD, HBM):
        dram = f"{round(setup.dram_gib * 1024)}MiB"
        args = [f"--hbm={setup.hbm_bytes}B"] if name == HBM else []
        with Daemon(socket, dram, logs / "kvcache.log", args=args) as daemon:
            yield Backend(daemon, connector_config(socket, hold_followers=name == HOLD))
    elif name == LMCACHE:
        with peers.lmcache(logs, setup.dram_gib, bursts=True) as backend:
            yield backend
    else:
        settings = {"cpu_bytes_to_use": round(setup.dram_gib * 2**30)}
        connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
        yield Backend(connector={**connector, "kv_connector_extra_config": settings})
