"""One rank's copies: it hands jobs to native threads, and collects them. It needs no vLLM."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kvcache_connector import _native
from kvcache_connector.errors import NotCacheable
from kvcache_connector.jobs import Load, Namespace, Route, Store
from kvcache_connector.log import logger, warn_once
from kvcache_connector.settings import Settings

_FIRST_ATTACH_S = 1.0


class Copies:
    def __init__(
        self,
        settings: Settings,
        name: str,
        rank: int,
        tensors: Sequence[Any],
        pages: int,
        groups: Sequence[Sequence[Any]] = (),
    ) -> None:
        """A job moves pages of `tensors`, unless its route names some of `groups`."""
        try:
            self.layout = _native.Layout(tensors, pages)
            self.layouts = [_native.Layout(group, pages) if group else None for group in groups]
        except (ValueError, RuntimeError) as error:
            raise NotCacheable(str(error)) from error
        try:
            self._worker = _native.Worker(
                settings.socket, name, self.layout, rank, settings.copy_threads, settings.gpu_copies
            )
        except RuntimeError as error:
            raise NotCacheable(f"even the plainest GPU copy does not work: {error}") from error
        if (paths := self._worker.gpu_paths) is not None:
            logger.info("kvcache: rank %d copies on %s", rank, paths)
            # Now, since vLLM may capture its graphs next, and mapping must not overlap that.
            self._worker.prepare_gpu(_FIRST_ATTACH_S)
            self._log_warnings()
        self._loads_overtake = False
        self._load_fence: _native.Fence | None = None
        self._ids = itertools.count()
        self._running: dict[int, Load | Store] = {}
        self._refused: list[tuple[int, int, str | None]] = []

    def wait_for_daemon(self, timeout: float) -> None:
        self._worker.check_attached(timeout)

    def set_patience(self, seconds: float) -> None:
        """A job fails if the daemon takes longer than about this to answer."""
        self._worker.set_patience(seconds)

    def begin_serving(self) -> None:
        """Call once vLLM has captured its graphs."""
        self._worker.begin_serving()

    def let_loads_overtake(self) -> None:
        """Promises that nothing which is queued on the GPU from now on touches a load's pages.

        The next load still waits for all that is queued, and later ones only for that same work.
        """
        self._loads_overtake, self._load_fence = True, None

    def pin_cost(self) -> tuple[int, int, float]:
        """The pool's bytes that are pinned, and the GPU's bytes and the seconds that this took."""
        return self._worker.pin_cost()

    def any_running(self) -> bool:
        return bool(self._running)

    def start(
        self, namespace: Namespace, jobs: Sequence[Load | Store], route: Route | None = None
    ) -> None:
        """On a GPU the jobs wait for what is queued on torch's current stream."""
        numbered = {next(self._ids): job for job in jobs}
        self._running |= numbered
        try:
            fence = self._fence(jobs)
        except RuntimeError as error:
            self._refused += [(number, 0, str(error)) for number in numbered]
            return
        space, part = _native.Namespace(*namespace), None
        if route is not None:
            layouts = [self.layouts[group] for group in route.groups]
            part = _native.Part(route.shard, layouts, route.is_sparse)
        for number, job in numbered.items():
            if isinstance(job, Load):
                self._worker.load(number, space, job.keys, job.pages, fence, part)
            else:
                self._worker.store(number, space, job.parent, job.keys, job.pages, fence, part)

    def take_ended(self, patience: float) -> Iterator[tuple[Load | Store, int]]:
        """Each job that has ended, with how many of its leading blocks are in place."""
        refused, self._refused = self._refused, []
        if outcomes := refused or self._worker.take_outcomes(patience):
            self._log_warnings()
        for number, blocks, error in outcomes:
            job = self._running.pop(number)
            if error is not None:
                warn_once(f"a {type(job).__name__.lower()} failed: {error}")
            yield job, blocks

    def _fence(self, jobs: Sequence[Load | Store]) -> "_native.Fence | None":
        if not (self._loads_overtake and all(isinstance(job, Load) for job in jobs)):
            return self._worker.fence()
        self._load_fence = self._load_fence or self._worker.fence()
        return self._load_fence

    def _log_warnings(self) -> None:
        for warning in self._worker.take_warnings():
            warn_once(warning)
