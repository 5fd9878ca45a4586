"""The soak's processes: a daemon and two engines.

The "survivor" engine must serve correctly throughout. The "victim" engine has its worker frozen and
killed, and its weights changed.
"""

import contextlib
import itertools
import threading
from pathlib import Path

from benches.common.errors import BenchError
from harness import small_models
from harness.daemon import Daemon, connector_config
from harness.engine import Engine

SHAPE = small_models.Shape(layers=2, heads=2, context=2048, hidden=128)
BLOCK = 128
BLOCK_BYTES = BLOCK * SHAPE.kv_bytes_per_token
ENGINE_BLOCKS = 48
WORKING_SET_BLOCKS = 4 * ENGINE_BLOCKS
# The pool is smaller than the working set, so that the daemon evicts all the time.
POOL_BYTES = 3 * ENGINE_BLOCKS * BLOCK_BYTES
# This is not a multiple of the block size, so the chunks of a prefill end inside blocks.
STEP_TOKENS = 200

_ENGINE_ARGS = (
    "--dtype=float32",
    f"--kv-cache-memory-bytes={ENGINE_BLOCKS * BLOCK_BYTES}",
    f"--max-num-batched-tokens={STEP_TOKENS}",
    "--max-num-seqs=96",
    "--disable-uvicorn-access-log",
    "--worker-extension-cls=benches.soak.in_worker.WeightUpdates",
)


class Deployment(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.socket = folder, folder / "kvcache.sock"
        self._model = small_models.write(folder / "model", SHAPE)
        self._logs = itertools.count()
        self.survivor = self._start_engine("survivor")
        self.victim = self._start_engine("victim")
        self.victim_serves = threading.Event()
        self.victim_updates = 0
        """Counts the victim's weight updates. While it is odd, its replies are not checked."""
        self.daemon: Daemon

    def log(self, name: str) -> Path:
        return self.folder / f"{next(self._logs):03}-{name}.log"

    def start_daemon(self, *flags: str) -> None:
        daemon = Daemon(self.socket, f"{POOL_BYTES}B", self.log("daemon"), args=flags)
        self.daemon = self.enter_context(daemon)

    def replace_victim(self) -> None:
        self.victim.kill()
        self.victim = self._start_engine("victim")

    def route_to_victim(self) -> None:
        """Lets traffic reach a new victim, if it has started."""
        if self.victim.returncode is not None:
            raise BenchError(f"an engine died unexpectedly; see {self.victim.log}")
        if not self.victim_serves.is_set() and self.victim.is_healthy():
            self.victim_serves.set()

    def reloaded_tokens(self) -> float:
        """The tokens that the survivor has reloaded. Loads that failed do not count."""
        return self.survivor.metric("vllm:prompt_tokens_by_source", source="external_kv_transfer")

    def _start_engine(self, name: str) -> Engine:
        engine = Engine(
            str(self._model),
            self.log(name),
            args=_ENGINE_ARGS,
            connector=connector_config(self.socket) | {"kv_load_failure_policy": "fail"},
            env={"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])},
            wait=False,
        )
        return self.enter_context(engine)
