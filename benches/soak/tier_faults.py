"""Faults of the lower tiers. Each has a daemon of its own, and waits for its tier to heal."""

import resource
import time
from collections.abc import Callable
from typing import Any

import psutil

from benches.common.errors import BenchError
from benches.soak.deployment import BLOCK_BYTES, POOL_BYTES, Deployment
from benches.soak.traffic import Traffic
from harness.stores import Valkey

_HEAL_S = 45


class TierFaults:
    def __init__(self, deployment: Deployment, traffic: Traffic) -> None:
        self._deployment, self._traffic = deployment, traffic

    def fill_the_disk(self) -> bool:
        """A limit on the size of files refuses writes as a full disk does, and needs no root."""
        self._restart_daemon(f"--disk={self._deployment.folder}/disk", f"--disk-size={POOL_BYTES}B")
        self._wait_for("disk", "writes", lambda tier: tier["stored_bytes"] > 0)
        daemon = psutil.Process(self._deployment.daemon.pid)
        usual = daemon.rlimit(resource.RLIMIT_FSIZE)
        daemon.rlimit(resource.RLIMIT_FSIZE, (BLOCK_BYTES // 2, usual[1]))
        self._wait_for("disk", "a fault", lambda tier: tier["fault"])
        self._traffic.watch(3)
        daemon.rlimit(resource.RLIMIT_FSIZE, usual)
        self._wait_until_healed("disk")
        return True

    def restart_the_store(self) -> bool:
        folder = self._deployment.folder / "valkey"
        with Valkey(folder) as store:
            self._restart_daemon(f"--remote={store.url}")
            self._wait_for("remote", "writes", lambda tier: tier["stored_bytes"] > 0)
            store.kill()
        self._wait_for("remote", "a fault", lambda tier: tier["fault"])
        with Valkey(folder, port=store.port):
            self._wait_until_healed("remote")
        return True

    def _wait_until_healed(self, name: str) -> None:
        """Waits until the tier is written and read again, then restarts the daemon without it."""
        old = self._deployment.daemon.status()["tiers"][name]

        def is_healed(tier: dict[str, Any]) -> bool:
            figures = ("stored_bytes", "loaded_bytes")
            return not tier["fault"] and all(tier[figure] > old[figure] for figure in figures)

        self._wait_for(name, "writes and reads after its fault", is_healed)
        self._restart_daemon()

    def _wait_for(self, name: str, what: str, test: Callable[[dict[str, Any]], Any]) -> None:
        deadline = time.monotonic() + _HEAL_S
        while not test(self._deployment.daemon.status()["tiers"][name]):
            if time.monotonic() > deadline:
                raise BenchError(f"the {name} tier had no {what} within {_HEAL_S} s")
            self._traffic.watch(0.3)

    def _restart_daemon(self, *flags: str) -> None:
        self._deployment.daemon.stop()
        self._deployment.start_daemon(*flags)
