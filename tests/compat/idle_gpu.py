"""Tells an official build of vLLM that the host has H100s, with fakes of NVIDIA's libraries."""

import subprocess
from pathlib import Path

LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")


def build(folder):
    """Returns the environment of a process that finds those libraries."""
    source = Path(__file__).with_suffix(".c")
    for name in LIBRARIES:
        command = ["cc", "-shared", "-fPIC", source, f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(command, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "IDLE_GPU_MAJOR": "9"}
