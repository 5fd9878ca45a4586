"""A network namespace with loopback alone.

LMCache reports usage by default, and Mooncake, NIXL and SGLang listen on every interface. So the
benchmarks and the tests run them only in such a namespace.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from harness.process import ProcessError

# This variable holds the identity of the original namespace. A plain flag could be inherited by
# accident, and would then pass for isolation.
_OUTER_NAMESPACE = "KVCACHE_BENCH_OUTER_NETNS"

_SIOCGIFFLAGS = 0x8913
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")


def is_isolated() -> bool:
    entered = os.environ.get(_OUTER_NAMESPACE, _namespace()) != _namespace()
    others = (name for _, name in socket.if_nameindex() if name != "lo")
    # A new namespace can hold the kernel's fallback tunnel devices, which are down.
    return entered and not any(_flags(name) & _IFF_UP for name in others)


def can_isolate() -> bool:
    try:
        _unshare_command()
    except ProcessError:
        return False
    return True


def reexecute_isolated(python_args: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process with `python *python_args` in a new network namespace."""
    if _OUTER_NAMESPACE in os.environ:
        raise ProcessError(f"{_OUTER_NAMESPACE} is set, but this network is not loopback alone")
    command = [*_unshare_command(), sys.executable, *python_args]
    sys.stdout.flush()
    os.execve(command[0], command, {**os.environ, **env, _OUTER_NAMESPACE: _namespace()})


def bring_up_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _flags("lo") | _IFF_UP))


def _unshare_command() -> list[str]:
    problem = "unshare (from util-linux) is not installed"
    if unshare := shutil.which("unshare"):
        for command in ([unshare, "--net"], [unshare, "--net", "--map-root-user"]):
            probe = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
            if probe.returncode == 0:
                return command
            problem = probe.stderr.strip()
    raise ProcessError(
        "LMCache, Mooncake, NIXL and SGLang run only in a network namespace, and none can be "
        f"made: {problem}. Run as root, allow user namespaces, or leave the first two out of --arms"
    )


def _namespace() -> str:
    return str(Path("/proc/self/ns/net").readlink())


def _flags(interface: str) -> int:
    with socket.socket() as handle:
        reply = fcntl.ioctl(handle, _SIOCGIFFLAGS, _IFREQ.pack(interface.encode(), 0))
    return int(_IFREQ.unpack(reply)[1])
