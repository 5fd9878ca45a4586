"""The faults that the soak injects. Each returns once its cause has been removed."""

import itertools
import random
import sys
from collections.abc import Callable

from benches.common.errors import BenchError
from benches.soak.deployment import POOL_BYTES, Deployment
from benches.soak.tier_faults import TierFaults
from benches.soak.traffic import Traffic
from harness.process import Process, frozen

Fault = Callable[[], bool]
"""Injects a fault, and returns whether that was possible at this moment."""

_LONG_OUTAGE_S = 60
# Some freezes are shorter, and some longer, than the 2 s after which a client gives up its session.
_FREEZES_S = (3.0, 0.3, 1.5, 8.0)
_CATCH_ATTEMPTS = 100
_RESET = "/reset_prefix_cache?reset_running_requests=true"


class Faults:
    def __init__(
        self, deployment: Deployment, traffic: Traffic, rng: random.Random, seconds: float
    ) -> None:
        self._deployment, self._traffic, self._rng = deployment, traffic, rng
        outages = [0.1, min(_LONG_OUTAGE_S, seconds / 20)]
        self._outages_s = itertools.chain(outages, itertools.cycle([0.1, 2, 0.1, 5]))
        self._freezes_s = itertools.cycle(_FREEZES_S)
        self.without_restarts: list[Fault] = [
            self.freeze_the_daemon,
            self.reset_the_cache,
            self.update_weights,
            self.pause_the_engines,
            self.freeze_a_worker,
            self.kill_a_worker,
            self.fill_the_pool,
        ]
        tiers = TierFaults(deployment, traffic)
        self.all = [self.kill_the_daemon, *self.without_restarts, self.restart_the_daemon]
        self.all += [tiers.fill_the_disk, tiers.restart_the_store]

    def kill_the_daemon(self) -> bool:
        self._deployment.daemon.kill()
        self._traffic.watch(next(self._outages_s))
        self._deployment.start_daemon()
        return True

    def restart_the_daemon(self) -> bool:
        self._deployment.daemon.stop()
        if (status := self._deployment.daemon.returncode) != 0:
            raise BenchError(f"the daemon ended with status {status} on SIGTERM")
        self._deployment.start_daemon()
        return True

    def freeze_the_daemon(self) -> bool:
        with frozen(self._deployment.daemon):
            self._traffic.watch(next(self._freezes_s))
        return True

    def reset_the_cache(self) -> bool:
        """Resets vLLM's cache while requests run. vLLM fails the reset if any page stays held."""
        for _ in range(5):
            self._deployment.survivor.post(_RESET)
            self._traffic.watch(self._rng.uniform(0, 0.3))
        return True

    def pause_the_engines(self) -> bool:
        """Only the victim's pause clears the connector's cache, after which it shares no blocks."""
        deployment = self._deployment
        victim = [(deployment.victim, "true")] if deployment.victim_serves.is_set() else []
        for engine, clears in [(deployment.survivor, "false"), *victim]:
            engine.post(f"/pause?mode=keep&clear_cache={clears}")
            engine.post(_RESET)
            self._traffic.watch(self._rng.uniform(0, 1))
            engine.post("/resume")
        return True

    def update_weights(self) -> bool:
        """The victim serves the survivor's prompts with other weights, and then its own again."""
        deployment = self._deployment
        if not deployment.victim_serves.is_set():
            return False
        deployment.victim_updates += 1
        for factor, seconds in (("2", 4), ("0.5", 0)):
            deployment.victim.post("/collective_rpc", {"method": "scale_weights", "args": [factor]})
            deployment.victim.post(_RESET)
            self._traffic.watch(seconds)
        deployment.victim_updates += 1
        return True

    def freeze_a_worker(self) -> bool:
        """A store in progress stalls, while the survivor is sent the same prompts."""
        if serves := self._deployment.victim_serves.is_set():
            with frozen(self._deployment.victim.processes("Worker")[0]):
                self._traffic.watch(self._rng.uniform(1, 4))
        return serves

    def kill_a_worker(self) -> bool:
        if serves := self._deployment.victim_serves.is_set():
            self._deployment.victim_serves.clear()
            self._deployment.victim.processes("Worker")[0].kill()
            self._traffic.watch(2)
            self._deployment.replace_victim()
        return serves

    def fill_the_pool(self) -> bool:
        """Another client fills the pool, freezes while it is copying all of it, and is killed."""
        deployment = self._deployment
        command = [sys.executable, "-m", "benches.gpu.copier", str(deployment.socket), "cpu"]
        with Process([*command, str(POOL_BYTES), "0"], deployment.log("copier")) as copier:
            copier.wait_until(lambda: "copying" in copier.log_text(), "its first copy", 120)
            for _ in range(_CATCH_ATTEMPTS):
                self._traffic.watch(self._rng.uniform(0.01, 0.1))
                with frozen(copier):
                    if self._copier_holds_the_pool():
                        self._traffic.watch(3)
                        copier.kill()
                        return True
        return False

    def _copier_holds_the_pool(self) -> bool:
        status = self._deployment.daemon.status()
        own = [model for model in status["models"] if model["name"] == "copier"]
        most = any(2 * model["cached_tokens"] > model["capacity_tokens"] for model in own)
        return most and bool(status["leases"])
