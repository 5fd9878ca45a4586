"""The hardware and software that a result was measured on."""

import hashlib
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import kvcache_connector
from benches.common import peers

_PACKAGE_PREFIXES = ("kvcache", "vllm", "lmcache", "mooncake")


def hardware() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage")
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "kernel": platform.release(),
        "transparent_huge_pages": {
            setting.name: setting.read_text().strip() for setting in huge_pages.glob("*enabled")
        },
    }


def fastest_dtype() -> str:
    """Without native bfloat16, a CPU can take minutes over one 4k-token prompt in it."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if flags & {"avx512_bf16", "amx_bf16", "bf16"} else "float32"


def kvcache_build() -> str:
    """A hash of the connector's and the daemon's code, since the version seldom changes."""
    folder = Path(kvcache_connector.__file__).parent
    files = sorted([*folder.rglob("*.py"), *folder.glob("*.so")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in metadata.distributions(path=[*sys.path, str(peers.FOLDER)]):
        if package.name == "torch" or package.name.startswith(_PACKAGE_PREFIXES):
            found[package.name] = package.version
    return found
