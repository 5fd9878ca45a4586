"""Two network namespaces that are joined by a cable, and reach nothing else."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

_CLONE_NEWNET = 0x40000000
INTERFACE = "cable"


class NetworkHost(NamedTuple):
    namespace: str
    address: str

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread there. The threads and processes that it then starts stay there."""
        with Path("/proc/thread-self/ns/net").open() as outer:
            with Path("/run/netns", self.namespace).open() as inner:
                _enter(inner)
            try:
                yield
            finally:
                _enter(outer)


@contextlib.contextmanager
def two_hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root, and the ip command of iproute2")
    hosts = [NetworkHost(f"kvcache-{os.getpid()}-{n}", f"192.0.2.{n}") for n in (1, 2)]
    first, second = (host.namespace for host in hosts)
    with contextlib.ExitStack() as made:
        for host in hosts:
            _ip(f"netns add {host.namespace}")
            made.callback(_ip, f"netns delete {host.namespace}")
        _ip(f"link add {INTERFACE} netns {first} type veth peer {INTERFACE} netns {second}")
        for host in hosts:
            _ip(f"-n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                _ip(f"-n {host.namespace} link set {interface} up")
        yield hosts


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
