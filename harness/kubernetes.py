"""A real Kubernetes control plane on loopback. It has no node, so its pods never start."""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.process import Process, free_port, is_listening
from harness.tools import tool

_START_TIMEOUT_S = 300


class ApiError(RuntimeError):
    """The API server refused a request, with this status and message."""


class ApiServer(Process):
    """kube-apiserver with its default admission plugins, which include Pod Security."""

    def __init__(self, folder: Path, etcd_url: str) -> None:
        self._token, port = secrets.token_hex(), free_port()
        self._url, self._certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        key, tokens = folder / "accounts.key", folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        flags = {
            "etcd-servers": etcd_url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-account-issuer": self._url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/16",
        }
        command = [tool("kube-apiserver", "kubernetes-server"), *_words(flags)]
        super().__init__(command, folder / "apiserver.log")
        self._wait_until_ready(self._is_ready, "it to be ready", _START_TIMEOUT_S)
        self.kubeconfig = folder / "kubeconfig"
        self._write_kubeconfig()

    def call(self, path: str, body: object = None) -> Any:
        """Gets `path`, or posts `body` to it. An unknown field is an error."""
        request = urllib.request.Request(
            f"{self._url}{path}?fieldValidation=Strict",
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"},
        )
        https = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self._certificate)
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
        try:
            with opener.open(request, timeout=60) as reply:
                is_json = reply.headers.get_content_type() == "application/json"
                return json.load(reply) if is_json else reply.read()
        except urllib.error.HTTPError as error:
            raise ApiError(f"{error.code}: {error.read().decode()}") from None

    def create_namespace(self, level: str) -> str:
        """Makes a namespace that enforces this level of Pod Security, and returns its name."""
        labels = {"pod-security.kubernetes.io/enforce": level}
        metadata = {"generateName": f"{level}-", "labels": labels}
        name: str = self.call("/api/v1/namespaces", {"metadata": metadata})["metadata"]["name"]
        self.call(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
        return name

    def _is_ready(self) -> bool:
        try:
            return bool(self.call("/readyz") == b"ok")
        except (OSError, ApiError):
            return False

    def _write_kubeconfig(self) -> None:
        cluster = {"server": self._url, "certificate-authority": str(self._certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[ApiServer]:
    """etcd, the API server, and the controllers that make the pods of workloads."""
    port, peers = free_port(), f"http://127.0.0.1:{free_port()}"
    clients = f"http://127.0.0.1:{port}"
    flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Process([tool("etcd"), *_words(flags)], folder / "etcd.log"))
        etcd.wait_until(lambda: is_listening(port), "its port")
        server = stack.enter_context(ApiServer(folder, clients))
        flags = {
            "kubeconfig": server.kubeconfig,
            "controllers": "deployment,replicaset,statefulset",
            "leader-elect": "false",
            "secure-port": "0",
            "flex-volume-plugin-dir": folder / "plugins",
        }
        command = [tool("kube-controller-manager", "kubernetes-server"), *_words(flags)]
        stack.enter_context(Process(command, folder / "controllers.log"))
        yield server


def _words(flags: dict[str, object]) -> list[str | Path]:
    return [f"--{name}={value}" for name, value in flags.items()]
