"""Real Valkey and S3 servers on loopback."""

import subprocess
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from harness.process import Process, free_port, is_listening
from harness.tools import tool

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Valkey(Process):
    def __init__(self, folder: Path, args: Sequence[str] = (), port: int | None = None) -> None:
        self.port = port or free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)
        command: list[str | Path] = [tool("valkey-server"), "--bind", "127.0.0.1", "--save", ""]
        command += ["--port", str(self.port), "--dir", folder, *args]
        super().__init__(command, folder / "valkey.log")
        self._wait_until_ready(lambda: is_listening(self.port), "Valkey to listen", 60)

    def call(self, *words: str) -> str:
        return self._run(*words).decode().strip()

    def get(self, name: str) -> bytes:
        return self._run("GET", name).removesuffix(b"\n")

    def _run(self, *words: str) -> bytes:
        command = [str(tool("valkey-cli", "valkey-server")), "-h", "127.0.0.1"]
        command += ["-p", str(self.port), *words]
        return subprocess.run(command, capture_output=True, check=True).stdout


def join_cluster(nodes: Sequence[Valkey], bus_ports: Sequence[int]) -> None:
    """Divides the hash slots among `nodes`, and returns once every node serves."""
    for turn, node in enumerate(nodes):
        first, end = (16384 * share // len(nodes) for share in (turn, turn + 1))
        node.call("CLUSTER", "ADDSLOTSRANGE", str(first), str(end - 1))
        node.call("CLUSTER", "SET-CONFIG-EPOCH", str(turn + 1))
    for node in nodes[1:]:
        node.call("CLUSTER", "MEET", "127.0.0.1", str(nodes[0].port), str(bus_ports[0]))
    nodes[0].wait_until(
        lambda: all("cluster_state:ok" in node.call("CLUSTER", "INFO") for node in nodes),
        "the cluster to form",
    )


class Seaweed(Process):
    """SeaweedFS, with one bucket and one pair of keys."""

    KEY = "kvcache-test-key"
    SECRET = "kvcache-test-secret"

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
        command: list[str | Path] = [tool("weed", "seaweedfs"), "server", f"-dir={folder}", "-s3"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=128", "-volume.minFreeSpace=0"]
        command += ["-master.raftHashicorp", "-s3.port.iceberg=0"]
        for name, port in ports.items():
            command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
        self._metrics_port = free_port()
        command += [f"-metricsPort={self._metrics_port}"]
        keys = {"AWS_ACCESS_KEY_ID": self.KEY, "AWS_SECRET_ACCESS_KEY": self.SECRET}
        super().__init__(command, folder / "weed.log", env=keys)
        self.endpoint = f"http://127.0.0.1:{ports['s3']}"
        self.prefix = "prefix"
        # The first write creates the bucket and its volumes, which takes seconds.
        bucket = f"http://127.0.0.1:{ports['filer']}/buckets/blocks/first"
        self._wait_until_ready(lambda: _put(bucket) and is_listening(ports["s3"]), "S3", 120)

    @property
    def url(self) -> str:
        return f"s3://{self.KEY}:{self.SECRET}@blocks/{self.prefix}?endpoint={self.endpoint}"

    def requests(self) -> int:
        """How many S3 requests of any kind the server has answered, by its own count."""
        with _DIRECT.open(f"http://127.0.0.1:{self._metrics_port}/metrics", timeout=20) as reply:
            lines = reply.read().decode().splitlines()
        counters = (line for line in lines if line.startswith("SeaweedFS_s3_request_total{"))
        return sum(int(float(line.split()[-1])) for line in counters)


def _put(url: str) -> bool:
    request = urllib.request.Request(url, b"x" * 4096, method="PUT")
    try:
        with _DIRECT.open(request, timeout=20):
            return True
    except (urllib.error.URLError, TimeoutError):
        return False
