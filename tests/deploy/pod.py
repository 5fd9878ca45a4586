"""Runs a rendered pod's containers as a kubelet would, with bubblewrap for a container engine.

Each has its own PID, IPC and mount namespaces, and the spec's user, capabilities, variables and
volumes. They share this host's network, and no cgroup limits them. This checkout's environment
stands in for both images.
"""

import os
import queue
import sys
import urllib.request
from pathlib import Path

import kvcache_connector
from harness import engine
from harness.process import Process, installed_program
from harness.tools import tool
from tests.deploy.chart import containers, named

SHM_BYTES = 64 << 20
_CONNECTOR = Path(kvcache_connector.__file__).parents[1]


class Pod:
    def __init__(self, spec, folder, node, secrets=None):
        """`node` stands for the node's root folder."""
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
        get = self.containers[name][kind]["httpGet"]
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
        return [
            *[tool("bwrap", "bubblewrap"), "--unshare-pid", "--unshare-ipc", "--as-pid-1"],
            *self._mounts(container, security.get("readOnlyRootFilesystem")),
            *["--chdir", container.get("workingDir", "/"), "--clearenv"],
            *[word for pair in self._variables(container).items() for word in ("--setenv", *pair)],
            *become,
            *(instead or container["command"] + container.get("args", [])),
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
        for mount in container["volumeMounts"]:
            bind, inside = "--ro-bind" if mount.get("readOnly") else "--bind", mount["mountPath"]
            words += ["--dir", Path(inside).parent, bind, self.volumes[mount["name"]], inside]
        return [*words, "--remount-ro", "/"] if read_only else words

    def _variables(self, container):
        variables = {"PATH": f"{installed_program('vllm').parent}:/usr/bin:/bin"}
        if container["name"] == "vllm":
            variables |= engine._ENVIRONMENT
        for source in container.get("envFrom", ()):
            variables |= self._secrets[source["secretRef"]["name"]]
        for entry in container.get("env", ()):
            secret = entry.get("valueFrom", {}).get("secretKeyRef")
            value = self._secrets[secret["name"]][secret["key"]] if secret else entry["value"]
            variables[entry["name"]] = value
        return variables


class PodEngine(engine.Engine):
    """The pod's vLLM, by the chart's command and not by Engine's own."""

    def __init__(self, pod):
        self._port = pod.containers["vllm"]["ports"][0]["containerPort"]
        self._idle = queue.SimpleQueue()
        Process.__init__(self, pod.command("vllm"), pod.log("vllm"))
        self._wait_until_ready(lambda: pod.probe("vllm", "startupProbe"), "vLLM to start", 600)
