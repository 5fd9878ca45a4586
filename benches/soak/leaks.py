"""What the daemon and the surviving engine hold when they are idle."""

import dataclasses
import time
from pathlib import Path

import psutil

from benches.common.errors import BenchError
from benches.soak.deployment import STEP_TOKENS, Deployment
from harness.engine import Engine

_POOL_FILE = "memfd:kvcache-pool"
# For allocators that keep what a larger batch once needed.
_ENGINE_GROWTH_MIB = 48
_DAEMON_GROWTH_MIB = 8


@dataclasses.dataclass(frozen=True)
class Holdings:
    descriptors: int
    pool_segments: int
    private_mib: float

    @classmethod
    def of(cls, process: psutil.Process) -> "Holdings":
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        segments = {line.split()[4] for line in maps if _POOL_FILE in line}
        memory = process.memory_info()
        return cls(process.num_fds(), len(segments), round((memory.rss - memory.shared) / 2**20, 1))


def warm_up(engine: Engine) -> None:
    """vLLM's CPU backend keeps kernels for each size of step, which would pass for a leak."""
    for tokens in range(1, STEP_TOKENS + 1):
        engine.complete([tokens] * tokens, 1)


def at_rest(deployment: Deployment, engines: int) -> dict[str, Holdings]:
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
    time.sleep(1)  # For the last status call's connection to close.
    held = {name: Holdings.of(process) for name, process in processes.items()}
    # An engine's scheduler and worker each have two connections.
    own = held["daemon"].descriptors - 4 * engines
    return {**held, "daemon": dataclasses.replace(held["daemon"], descriptors=own)}


def compare(before: dict[str, Holdings], after: dict[str, Holdings]) -> None:
    for name, early in before.items():
        late = after[name]
        allowed = _DAEMON_GROWTH_MIB if name == "daemon" else _ENGINE_GROWTH_MIB
        if (
            late.descriptors > early.descriptors
            or late.pool_segments > early.pool_segments
            or late.private_mib > early.private_mib + allowed
        ):
            raise BenchError(f"a leak in the {name}: {early} became {late}")
