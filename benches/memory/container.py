"""The daemon as the chart runs it: with the rendered arguments, under the rendered memory limit."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benches.common.errors import BenchError
from harness.cgroup import MemoryCgroup, memory_cgroup
from harness.daemon import Daemon
from harness.helm import render
from harness.process import Process, free_port, installed_program

_SAMPLE_INTERVAL_S = 0.005
_START_TIMEOUT_S = 300
# glibc allows 8 arenas a core, and each keeps freed memory. This is the number on a large node.
_ARENAS = {"MALLOC_ARENA_MAX": "1024"}


class Container(Daemon):
    def __init__(
        self, spec: Mapping[str, Any], cgroup: MemoryCgroup, limit_bytes: int, folder: Path
    ) -> None:
        """`folder` has the volumes, so a later container finds what this one stored."""
        self.socket, self._env = folder / "run/kvcache.sock", {}
        self.limit_bytes, self.peak_bytes = limit_bytes, 0
        folder.chmod(0o711)  # The socket's group must be able to reach it.
        args = spec["args"]
        for mount in spec["volumeMounts"]:
            args = [arg.replace(mount["mountPath"], str(folder / mount["name"])) for arg in args]
        env = _ARENAS | {entry["name"]: entry["value"] for entry in spec["env"]}
        env["KVCACHE_SOCKET"] = str(self.socket)
        command = cgroup.command(installed_program("kvcache"), *spec["command"][1:], *args)
        Process.__init__(self, command, folder / "daemon.log", env=env)


@contextlib.contextmanager
def running(values: Mapping[str, Any], folder: Path) -> Iterator[Container]:
    """Raises BenchError if the kernel kills the daemon, whatever else that makes fail."""
    objects = render(**values, http={"address": "127.0.0.1", "port": free_port()})
    (deployment,) = [each for each in objects if each["kind"] == "Deployment"]
    sidecars = deployment["spec"]["template"]["spec"]["initContainers"]
    (spec,) = [each for each in sidecars if each["name"] == "kvcache"]
    limit_mib = int(spec["resources"]["limits"]["memory"].removesuffix("Mi"))
    with memory_cgroup(limit_mib << 20) as cgroup:
        try:
            with (
                Container(spec, cgroup, limit_mib << 20, folder) as daemon,
                _recording_peak(daemon, cgroup),
            ):
                daemon.wait_until(daemon._pool_is_ready, "the DRAM pool", _START_TIMEOUT_S)
                yield daemon
        finally:
            if cgroup.kills():
                raise BenchError(f"the daemon was killed at its limit of {limit_mib} MiB")


@contextlib.contextmanager
def _recording_peak(daemon: Container, cgroup: MemoryCgroup) -> Iterator[None]:
    stop = threading.Event()

    def sample() -> None:
        while not stop.wait(_SAMPLE_INTERVAL_S):
            daemon.peak_bytes = max(daemon.peak_bytes, cgroup.needed_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        stop.set()
        sampler.join()
