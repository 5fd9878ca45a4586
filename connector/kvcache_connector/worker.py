"""The connector's side in one vLLM worker: it hands jobs to native threads, and reports them."""

import itertools
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector import _native, vllm_facts
from kvcache_connector.errors import NotCacheable
from kvcache_connector.log import warn_once
from kvcache_connector.messages import Load, RankInfo, StepJobs, Store, StoreReport
from kvcache_connector.settings import Settings


class WorkerSide:
    def __init__(
        self, config: VllmConfig, settings: Settings, tensors: Mapping[str, Any], pages: int
    ) -> None:
        try:
            layout = _native.Layout(list(tensors.values()), pages)
        except ValueError as error:
            raise NotCacheable(str(error)) from error
        facts = {**vllm_facts.rank_facts(config, tensors), "runs": layout.run_bytes}
        self.info = RankInfo(page_bytes=layout.page_bytes, facts=facts)
        rank = vllm_facts.rank()
        name = f"{vllm_facts.engine_name(config)} rank {rank}"
        self._worker = _native.Worker(settings.socket, name, layout, rank, settings.copy_threads)
        self._ids = itertools.count()
        self._running: dict[int, Load | Store] = {}
        self._step = StepJobs()
        self._loaded_requests: set[str] = set()
        self._bad_pages: set[int] = set()
        self._report = StoreReport(Counter(), set())

    def begin_step(self, jobs: StepJobs) -> None:
        """Loads start before the forward pass, which uses none of their pages."""
        if jobs is self._step:
            return
        self._step = jobs
        if jobs.loads and jobs.namespace is not None:
            namespace = _native.Namespace(*jobs.namespace)
            for load in jobs.loads:
                self._worker.load(self._track(load), namespace, load.keys, load.pages)

    def start_stores(self) -> None:
        """Call once the forward pass has written the step's KV."""
        stores, self._step.stores = self._step.stores, []
        if stores and self._step.namespace is not None:
            namespace = _native.Namespace(*self._step.namespace)
            for store in stores:
                job = self._track(store)
                self._worker.store(job, namespace, store.parent, store.keys, store.pages)

    def take_loaded_requests(self) -> set[str]:
        """Also collects what the other `take_` methods return."""
        deadline = time.monotonic() + self._step.patience_s
        while self._running:
            patience = max(0.0, deadline - time.monotonic())
            for job, blocks, error in self._worker.take_outcomes(patience):
                self._record(self._running.pop(job), blocks, error)
            if patience == 0 or self._loaded_requests:
                break
        loaded, self._loaded_requests = self._loaded_requests, set()
        return loaded

    def take_bad_pages(self) -> set[int]:
        pages, self._bad_pages = self._bad_pages, set()
        return pages

    def take_store_report(self) -> StoreReport | None:
        if not self._report.ranks_done:
            return None
        report, self._report = self._report, StoreReport(Counter(), set())
        return report

    def _track(self, job: Load | Store) -> int:
        self._running[number := next(self._ids)] = job
        return number

    def _record(self, job: Load | Store, blocks: int, error: str | None) -> None:
        if error is not None:
            warn_once(f"a {type(job).__name__.lower()} failed: {error}")
        if isinstance(job, Load):
            self._loaded_requests.add(job.request_id)
            self._bad_pages.update(job.pages[blocks:])
        else:
            self._report.ranks_done[job.id] += 1
            if blocks < len(job.pages):
                self._report.incomplete.add(job.id)
