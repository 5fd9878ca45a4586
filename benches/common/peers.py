"""LMCache in multiprocess mode and Mooncake embedded in the worker, both from `.peers/`."""

import contextlib
import json
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from benches.common.backend import POOL_GIB, Backend
from benches.common.errors import BenchError
from harness.isolation import is_isolated
from harness.process import Process, free_port, is_listening

FOLDER = Path(__file__).resolve().parents[2] / ".peers"
NAMES = ("lmcache", "mooncake")

QUIET_ENVIRONMENT = {
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONHASHSEED": "0",  # Mooncake's keys are vLLM's block hashes, which depend on it.
}

_START_TIMEOUT_S = 300


def require_installed(name: str) -> None:
    if not (FOLDER / name).is_dir():
        raise BenchError(f"{name} is not in {FOLDER}; run benches/install_peers.sh")


@contextlib.contextmanager
def lmcache(folder: Path, pool_gib: float = POOL_GIB, bursts: bool = False) -> Iterator[Backend]:
    env = _environment("lmcache")
    port, http_port = free_port(), free_port()
    shm_name = f"bench_{uuid.uuid4().hex[:12]}"
    command = [sys.executable, str(FOLDER / "bin" / "lmcache"), "server"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--http-host", "127.0.0.1", "--http-port", str(http_port)]
    command += ["--l1-size-gb", str(pool_gib), "--eviction-policy", "LRU"]
    # A pool allocated up front in shared memory keeps KV bytes off the socket.
    command += ["--no-l1-use-lazy", "--supported-transfer-mode", "auto", "--shm-name", shm_name]
    command += ["--disable-observability"]  # Its event bus would add work to every call.
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
            # With one request at a time, waiting for the reply beats polling a step later.
            "lmcache.mp.nonblocking_lookup_status": bursts,
        },
    }
    try:
        with Process(command, folder / "lmcache.log", env=env) as server:
            server.wait_until(
                lambda: is_listening(port) and is_listening(http_port), "LMCache", _START_TIMEOUT_S
            )
            if "Insufficient /dev/shm" in server.log_text():
                raise BenchError(f"LMCache's fast path needs {pool_gib} GiB free in /dev/shm")
            yield Backend(server, connector, env)
    finally:
        for segment in Path("/dev/shm").glob(f"*{shm_name}*"):
            segment.unlink(missing_ok=True)


@contextlib.contextmanager
def mooncake(folder: Path) -> Iterator[Backend]:
    port = free_port()
    config = folder / "mooncake.json"
    env = {
        **_environment("mooncake"),
        "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", FOLDER / "nvidia" / "cuda_runtime" / "lib"),
        "MOONCAKE_CONFIG_PATH": str(config),
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "MC_STORE_MEMCPY": "1",  # The pool is in the worker itself, so copy rather than use TCP.
    }
    settings = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": f"127.0.0.1:{port}",
        "protocol": "tcp",
        "device_name": "",
        "global_segment_size": f"{POOL_GIB}GB",
        "local_buffer_size": "256MB",
    }
    config.write_text(json.dumps(settings))
    command = [str(FOLDER / "mooncake" / "mooncake_master")]
    command += ["--rpc_address=127.0.0.1", f"--rpc_port={port}"]
    command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
    connector = {
        "kv_connector": "MooncakeStoreConnector",
        "kv_role": "kv_both",
        # Names a socket file, which two runs on one host would otherwise share.
        "kv_connector_extra_config": {"lookup_rpc_port": port},
    }
    with Process(command, folder / "mooncake.log", env=env) as master:
        master.wait_until(lambda: is_listening(port), "Mooncake's master", _START_TIMEOUT_S)
        yield Backend(master, connector, env)


def _environment(name: str) -> dict[str, str]:
    require_installed(name)
    if not is_isolated():
        raise BenchError(f"{name} runs only in a network namespace with loopback alone")
    return {**QUIET_ENVIRONMENT, "PYTHONPATH": _prepend("PYTHONPATH", FOLDER)}


def _prepend(variable: str, path: Path) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))
