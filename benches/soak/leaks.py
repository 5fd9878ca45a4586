"""What the daemon and the surviving engine hold when they are idle."""

import dataclasses
import time
from pathlib import Path

import psutil

from benches.common.errors import BenchError
from benches.soak.deployment import STEP_TOKENS, Deployment
from harness.engine import Engine

_POOL_FILE = "memfd:kvcache-pool"
# Some growth is allowed, since allocators keep the memory that a larger batch once needed.
_ENGINE_GROWTH_MIB = 48
_DAEMON_GROWTH_MIB = 8


@dataclasses.dataclass(frozen=True)
class Resources:
    descriptors: int
    pool_segments: int
    private_mib: float

    @classmethod
    def of(cls, process: psutil.Process) -> "Resources":
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        segments = {line.split()[4] for line in maps if _POOL_FILE in line}
        memory = process.memory_info()
        return cls(process.num_fds(), len(segments), round((memory.rss - memory.shared) / 2**20, 1))


def warm_up(engine: Engine) -> None:
    """Runs each size of step once. vLLM's CPU backend caches a kernel for each, like a leak."""
    for tokens in range(1, STEP_TOKENS + 1):
        engine.complete([tokens] * tokens, 1)


def idle_resources(deployment: Deployment, engines: int) -> dict[str, Resources]:
    """Call with no traffic. Fails if a lease, a session or a page is still held."""

    def is_clean() -> bool:
        status = deployment.daemon.status()
        return bool(status["leases"] == 0 and len(status["clients"]) == 2 * engines)

    deployment.daemon.wait_until(is_clean, "every lease and dead session to end", 15)
    usage = "vllm:kv_cache_usage_perc"
    deployment.survivor.wait_until(
        lambda: deployment.survivor.metric(usage) == 0, "every page to be freed", 15
    )
    deployment.survivor.reset_prefix_cache()
    processes = {
        "daemon": psutil.Process(deployment.daemon.pid),
        "scheduler": deployment.survivor.processes("EngineCore")[0],
        "worker": deployment.survivor.processes("Worker")[0],
    }
    # This lets the connection of the last status call close.
    time.sleep(1)
    held = {name: Resources.of(process) for name, process in processes.items()}
    # An engine's scheduler and worker each have two connections.
    own = held["daemon"].descriptors - 4 * engines
    return {**held, "daemon": dataclasses.replace(held["daemon"], descriptors=own)}


def compare(before: dict[str, Resources], after: dict[str, Resources]) -> None:
    for name, early in before.items():
        late = after[name]
        allowed = _DAEMON_GROWTH_MIB if name == "daemon" else _ENGINE_GROWTH_MIB
        if (
            late.descriptors > early.descriptors
            or late.pool_segments > early.pool_segments
            or late.private_mib > early.private_mib + allowed
        ):
            raise BenchError(f"a leak in the {name}: {early} became {late}")
