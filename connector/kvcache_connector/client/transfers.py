"""Hands batches of loads and stores to the native copy threads, and collects their outcomes."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kvcache_connector import _native
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.jobs import Job, Load, NativeJob
from kvcache_connector.client.log import logger, warn_once
from kvcache_connector.client.settings import DEFAULT_TIMEOUT_MS, FIRST_ATTACH_TIMEOUT_S, Settings


class Route(NamedTuple):
    """Where the blocks of one part lie, in the daemon and in this process."""

    namespace: _native.Namespace
    shard: int
    layouts: Sequence[_native.Layout | None]
    """For each block, a job lists one page of each layout. None marks a group of another rank."""
    is_sparse: bool = False


class Outcome(NamedTuple):
    job: Job
    blocks: int
    """How many of the job's leading blocks were copied."""
    error: str | None = None


class PinCost(NamedTuple):
    """How much of the pool is pinned for a GPU, and what pinning it took."""

    host_bytes: int
    gpu_bytes: int
    seconds: float


class TransferQueue:
    """One device's connection to the daemon. It is the only user of `_native.Worker`."""

    def __init__(
        self,
        socket: Path,
        name: str,
        layout: _native.Layout,
        rank: int = 0,
        threads: int | None = None,
        gpu_copies: str = "auto",
    ) -> None:
        """`layout` picks the device. Raises RuntimeError if no way to copy works on that GPU."""
        self._worker = _native.Worker(socket, name, layout, threads, gpu_copies)
        self._rank = rank
        self._loads_overtake = False
        self._load_fence: _native.Fence | None = None
        self._ids = itertools.count()
        self._running: dict[int, Job] = {}

    @classmethod
    def for_rank(
        cls, settings: Settings, name: str, layout: _native.Layout, rank: int
    ) -> "TransferQueue":
        """An engine's queue, which is ready before its next graph capture. Raises NotCacheable."""
        try:
            queue = cls(
                settings.socket, name, layout, rank, settings.copy_threads, settings.gpu_copies
            )
        except RuntimeError as error:
            raise NotCacheable(f"even the plainest GPU copy does not work: {error}") from error
        queue.prepare_gpu(FIRST_ATTACH_TIMEOUT_S)
        queue.set_call_timeout(max(settings.lookup_timeout_ms, DEFAULT_TIMEOUT_MS) / 1e3)
        return queue

    def prepare_gpu(self, timeout: float) -> None:
        """Maps the pool for the GPU, if there is one. That must not overlap a graph capture."""
        if (paths := self._worker.gpu_paths) is not None:
            logger.info("kvcache: rank %d copies on %s", self._rank, paths)
            self._worker.prepare_gpu(timeout)
            self._log_warnings()

    def wait_for_daemon(self, timeout: float) -> None:
        """Raises DaemonError if there is none after `timeout` seconds."""
        self._worker.check_attached(timeout)

    def set_call_timeout(self, seconds: float) -> None:
        """A job fails if the daemon takes longer than about this to answer."""
        self._worker.set_timeout(seconds)

    def begin_serving(self) -> None:
        """Call it once the engine has captured its graphs."""
        self._worker.begin_serving()

    def cut_jobs_short(self) -> None:
        """The running jobs take only what DRAM has, and so end without waiting for a lower tier."""
        self._worker.cut_jobs_short()

    def let_loads_overtake(self) -> None:
        """The caller promises that GPU work queued from now on never touches a load's pages.

        The next load still waits for all queued work, and later loads only for that same work.
        """
        self._loads_overtake, self._load_fence = True, None

    def pin_cost(self) -> PinCost:
        return PinCost(*self._worker.pin_cost())

    def any_running(self, count_write_backs: bool = True) -> bool:
        return any(
            count_write_backs or isinstance(job, Load) or not job.is_write_back
            for job in self._running.values()
        )

    def submit(self, jobs: Sequence[Job], routes: Mapping[int, Route]) -> None:
        """Starts the jobs in order. `routes` has an entry for each job's part.

        On a GPU they wait for the work that is queued on torch's current stream. If the driver
        cannot arrange that, this raises RuntimeError, and no job starts.
        """
        fence = self._fence(jobs)
        parts = {i: _native.Part(r.shard, r.layouts, r.is_sparse) for i, r in routes.items()}
        numbered = {next(self._ids): job for job in jobs}
        batch = []
        for number, job in numbered.items():
            namespace, part = routes[job.part].namespace, parts[job.part]
            store = () if isinstance(job, Load) else (job.parent, job.is_write_back)
            batch.append(NativeJob(number, namespace, part, job.keys, job.pages, *store))
        self._worker.submit(batch, fence)
        self._running |= numbered

    def take_outcomes(self, timeout: float) -> list[Outcome]:
        """Returns the jobs that have ended. It waits up to `timeout` seconds for the first."""
        if not (ended := self._worker.take_outcomes(timeout)):
            return []
        self._log_warnings()
        # A job is unknown if Ctrl-C came just as it was submitted.
        known = (outcome for outcome in ended if outcome[0] in self._running)
        return [Outcome(self._running.pop(job), blocks, error) for job, blocks, error in known]

    def _fence(self, jobs: Sequence[Job]) -> "_native.Fence | None":
        if not (self._loads_overtake and all(isinstance(job, Load) for job in jobs)):
            return self._worker.fence()
        self._load_fence = self._load_fence or self._worker.fence()
        return self._load_fence

    def _log_warnings(self) -> None:
        for warning in self._worker.take_warnings():
            warn_once(warning)
