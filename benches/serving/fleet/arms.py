"""The caches that are compared. Each is given room for the same number of blocks."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benches.serving.fleet.traffic import ENGINES
from harness import small_models
from harness.stores import Valkey

SHAPE = small_models.Shape(layers=1, heads=2, context=2560)
BLOCK_TOKENS = 32
BLOCK_BYTES = BLOCK_TOKENS * SHAPE.kv_bytes_per_token
FLEET_DRAM_BYTES = 2 << 20


@dataclass(frozen=True)
class Arm:
    engines: int
    dram_bytes: int
    daemon_args: list[str]
    stored_bytes: Callable[[], int] | None = None
    """How much the remote store holds, if there is one."""
    after_turn: Callable[[], None] = lambda: None


@contextlib.contextmanager
def _one_pool(policy: str, _scratch: Path, blocks: int) -> Iterator[Arm]:
    yield Arm(1, blocks * BLOCK_BYTES, [f"--policy={policy}"])


@contextlib.contextmanager
def _folder(scratch: Path, blocks: int) -> Iterator[Arm]:
    (shared := scratch / "shared").mkdir()

    def stored_bytes() -> int:
        total = 0
        for path in shared.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
        return total

    args = [f"--remote=file://{shared}", f"--remote-size={blocks * BLOCK_BYTES}B"]
    yield Arm(ENGINES, FLEET_DRAM_BYTES, [*args, "--compression=off"], stored_bytes)


@contextlib.contextmanager
def _valkey(samples: int, scratch: Path, blocks: int) -> Iterator[Arm]:
    """Valkey evicts the oldest of `samples` random keys. Its default is 5."""
    args = ["--maxmemory-policy", "allkeys-lru", "--maxmemory-samples", str(samples)]
    with Valkey(scratch / "valkey", args) as server:
        is_limited = False

        def limit_once_full() -> None:
            """`maxmemory` also counts padding and buffers, so it is set from what is in use."""
            nonlocal is_limited
            if not is_limited and (keys := int(server.call("DBSIZE"))) >= blocks:
                (used,) = re.findall(r"used_memory:(\d+)", server.call("INFO", "memory"))
                server.call("CONFIG", "SET", "maxmemory", str(int(used) * blocks // keys))
                is_limited = True

        yield Arm(
            ENGINES,
            FLEET_DRAM_BYTES,
            [f"--remote={server.url}", "--compression=off"],
            lambda: int(server.call("DBSIZE")) * BLOCK_BYTES,
            limit_once_full,
        )


ARMS: dict[str, Callable[[Path, int], contextlib.AbstractContextManager[Arm]]] = {
    "one-learned": partial(_one_pool, "learned"),
    "one-lru": partial(_one_pool, "lru"),
    "fleet-folder": _folder,
    "fleet-valkey": partial(_valkey, 64),
    "fleet-valkey-5": partial(_valkey, 5),
}
