"""The connector's side in one vLLM worker: it starts each step's jobs, and reports them."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector import vllm_facts
from kvcache_connector.copies import Copies
from kvcache_connector.jobs import Load, Store
from kvcache_connector.messages import RankInfo, StepJobs, StoreReport
from kvcache_connector.settings import Settings


class WorkerSide:
    def __init__(
        self, config: VllmConfig, settings: Settings, tensors: Mapping[str, Any], pages: int
    ) -> None:
        rank = vllm_facts.rank()
        name = f"{vllm_facts.engine_name(config)} rank {rank}"
        self._copies = Copies(settings, name, rank, list(tensors.values()), pages)
        layout = self._copies.layout
        facts = {**vllm_facts.rank_facts(config, tensors), "runs": layout.run_bytes}
        # To torch an AMD GPU is "cuda" too, and FP8 has an encoding for each kind.
        facts["gpu"] = layout.gpu_name
        self.info = RankInfo(page_bytes=layout.page_bytes, facts=facts, numa_node=layout.numa_node)
        self._step = StepJobs()
        self._loaded_requests: set[str] = set()
        self._bad_pages: set[int] = set()
        self._report = StoreReport(Counter(), set())

    def begin_step(self, jobs: StepJobs) -> None:
        """Loads start before the forward pass, which uses none of their pages."""
        if jobs is self._step:
            return
        self._step = jobs
        self._copies.begin_serving()
        if jobs.loads and jobs.namespace is not None:
            self._copies.start(jobs.namespace, jobs.loads)

    def start_stores(self) -> None:
        """Call once the forward pass has written the step's KV, or on a GPU has been queued."""
        stores, self._step.stores = self._step.stores, []
        if stores and self._step.namespace is not None:
            self._copies.start(self._step.namespace, stores)

    def take_loaded_requests(self) -> set[str]:
        """Also collects what the other `take_` methods return."""
        deadline = time.monotonic() + self._step.patience_s
        while self._copies.any_running():
            patience = max(0.0, deadline - time.monotonic())
            for job, blocks in self._copies.take_ended(patience):
                self._record(job, blocks)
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

    def _record(self, job: Load | Store, blocks: int) -> None:
        if isinstance(job, Load):
            self._loaded_requests.add(job.request_id)
            self._bad_pages.update(job.pages[blocks:])
        else:
            self._report.ranks_done[job.id] += 1
            if blocks < len(job.pages):
                self._report.incomplete.add(job.id)
