"""Runs a rendered pod's containers as a kubelet would, with bubblewrap for a container engine.

Each has its own PID, IPC and mount namespaces, and the spec's user, capabilities, variables and
volumes. They share their caller's network, and no cgroup limits them. This checkout's environment
stands in for both images.
"""

import errno
import os
import platform
import queue
import re
import struct
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import NamedTuple

import kvcache_connector
from harness import engine
from harness.process import Process, installed_program
from harness.tools import tool
from tests.deploy.chart import containers, named

SHM_BYTES = 64 << 20
_CONNECTOR = Path(kvcache_connector.__file__).parents[1]


class Identity(NamedTuple):
    """What a cluster gives a pod of a StatefulSet."""

    hostname: str
    address: str
    labels: dict
    dns: dict
    """The address of each name that the pod can look up."""


def expand(text, values):
    return re.sub(r"\$\((\w+)\)", lambda found: values.get(found[1], found[0]), text)


def variables(container, labels, address, secrets=None):
    """The variables that a kubelet would make from the container's spec."""
    fields = {f"metadata.labels['{key}']": value for key, value in labels.items()}
    fields["status.podIP"], values = address, {}
    for source in container.get("envFrom", ()):
        values |= secrets[source["secretRef"]["name"]]
    for entry in container.get("env", ()):
        match entry.get("valueFrom"):
            case {"secretKeyRef": secret}:
                values[entry["name"]] = secrets[secret["name"]][secret["key"]]
            case {"fieldRef": field}:
                values[entry["name"]] = fields[field["fieldPath"]]
            case None:
                values[entry["name"]] = expand(entry["value"], values)
    return values


def _refuse_mbind():
    """A seccomp filter, in classic BPF."""
    mbind = {"x86_64": 237, "aarch64": 235}[platform.machine()]
    load, jump_if_equal, give, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    program = [(load, 0, 0, 0), (jump_if_equal, 0, 1, mbind)]
    program += [(give, 0, 0, fail | errno.EPERM), (give, 0, 0, allow)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


class Pod:
    def __init__(self, spec, folder, node, secrets=None, identity=None):
        """`node` stands for the node's root folder."""
        self._identity = identity or Identity("localhost", "127.0.0.1", {}, {})
        self._spec, self._folder, self._secrets = spec, folder, secrets or {}
        self.containers = containers(spec)
        self.volumes = {}
        for name, volume in named(spec["volumes"]).items():
            on_host = volume.get("hostPath")
            path = node / on_host["path"].lstrip("/") if on_host else folder / name
            path.mkdir(parents=True, exist_ok=True)
            if not on_host:
                os.chown(path, 0, spec["securityContext"]["fsGroup"])
                path.chmod(0o2777)
            self.volumes[name] = path
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "seccomp").write_bytes(_refuse_mbind())
        hostname, address, _, dns = self._identity
        names = {"localhost": "127.0.0.1", hostname: address, **dns}
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))

    def initialise(self):
        for container in self._spec["initContainers"]:
            if "restartPolicy" not in container:
                with self.start(container["name"]) as step:
                    step.wait_until(lambda step=step: step.returncode == 0, "it to succeed")

    def start(self, name):
        return Process(self.command(name), self.log(name))

    def log(self, name):
        return self._folder / f"{name}.log"

    def probe(self, name, kind):
        probe = self.containers[name][kind]
        if "exec" in probe:
            command = self.command(name, probe["exec"]["command"])
            return subprocess.run(command, timeout=probe["timeoutSeconds"]).returncode == 0
        get = probe["httpGet"]
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{get['port']}{get['path']}", timeout=5):
                return True
        except OSError:
            return False

    def command(self, name, instead=None):
        """The command line that runs the container, or runs `instead` in one just like it."""
        container = self.containers[name]
        security = self._spec["securityContext"] | container["securityContext"]
        added = [f"+{each.lower()}" for each in security["capabilities"].get("add", ())]
        become = ["setpriv", "--no-new-privs", f"--bounding-set={','.join(['-all', *added])}"]
        become += ["--inh-caps=-all", f"--groups={security['fsGroup']}"]
        become += [f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"]
        env = self._variables(container)
        own = [expand(word, env) for word in container["command"] + container.get("args", [])]
        # As under containerd, mbind is refused unless the bounding set has SYS_NICE.
        seccomp = [] if "+sys_nice" in added else ["--seccomp", "9"]
        return [
            *["sh", "-c", 'exec "$@" 9< "$0"', self._folder / "seccomp"],
            *[
                tool("bwrap", "bubblewrap"),
                *seccomp,
                "--unshare-pid",
                "--unshare-ipc",
                "--as-pid-1",
            ],
            *["--unshare-uts", "--hostname", self._identity.hostname],
            *self._mounts(container, security.get("readOnlyRootFilesystem")),
            *["--chdir", container.get("workingDir", "/"), "--clearenv"],
            *[word for pair in env.items() for word in ("--setenv", *pair)],
            *become,
            *(instead or own),
        ]

    def _mounts(self, container, read_only):
        system = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys"]
        python = [sys.base_prefix, sys.prefix, *(p for p in sys.path if p.endswith("-packages"))]
        image = {path: path for path in system + python}
        # vLLM's image has no connector but the one that the chart gives it.
        if container["name"] != "vllm":
            image |= {_CONNECTOR: _CONNECTOR, "/opt/kvcache/python": _CONNECTOR}
        words = ["--proc", "/proc", "--dev", "/dev"]
        words += ["--perms", "1777", "--size", str(SHM_BYTES), "--tmpfs", "/dev/shm"]
        if not read_only:
            words += ["--perms", "1777", "--dir", "/tmp"]
        # --dir makes each parent open to all, even a stand-in for a home folder that is not.
        for inside, outside in image.items():
            words += ["--dir", Path(inside).parent, "--ro-bind-try", outside, inside]
        words += ["--ro-bind", self._folder / "hosts", "/etc/hosts"]
        for mount in container["volumeMounts"]:
            bind, inside = "--ro-bind" if mount.get("readOnly") else "--bind", mount["mountPath"]
            words += ["--dir", Path(inside).parent, bind, self.volumes[mount["name"]], inside]
        return [*words, "--remount-ro", "/"] if read_only else words

    def _variables(self, container):
        image = {"PATH": f"{installed_program('vllm').parent}:/usr/bin:/bin"}
        if container["name"] == "vllm":
            # As in a cluster, gloo finds its interface by looking up the pod's hostname.
            image |= engine._ENVIRONMENT
            del image["GLOO_SOCKET_IFNAME"]
        _, address, labels, _ = self._identity
        return image | variables(container, labels, address, self._secrets)


class PodEngine(engine.Engine):
    """The pod's vLLM, by the chart's command and not by Engine's own."""

    def __init__(self, pod):
        self._port = pod.containers["vllm"]["ports"][0]["containerPort"]
        self._idle = queue.SimpleQueue()
        Process.__init__(self, pod.command("vllm"), pod.log("vllm"))
        self._wait_until_ready(lambda: pod.probe("vllm", "startupProbe"), "vLLM to start", 600)
