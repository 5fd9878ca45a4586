"""The connector's side in one vLLM worker: it starts each step's jobs, and reports them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig

from kvcache_connector import vllm_facts, vllm_groups, vllm_versions
from kvcache_connector.copies import Copies
from kvcache_connector.errors import NotCacheable
from kvcache_connector.jobs import KEY_BYTES, Load, Store
from kvcache_connector.live_weights import LiveWeights
from kvcache_connector.log import warn_once
from kvcache_connector.messages import RankInfo, StepJobs, StoreReport
from kvcache_connector.parts import Part, Share
from kvcache_connector.settings import DEFAULT_TIMEOUT_MS, Settings
from kvcache_connector.vllm_groups import Group

# Only a long load from a slow tier comes near this, since a stalled copy is given up sooner.
_FINISH_PATIENCE_S = 60.0


class WorkerSide:
    weights: LiveWeights | None = None
    """Set by the scheduler's first call, which comes before any job."""

    def __init__(
        self, config: VllmConfig, settings: Settings, tensors: Mapping[str, Any], kv_cache: Any
    ) -> None:
        groups = vllm_groups.groups(kv_cache)
        self._rank = vllm_facts.rank()
        layers = vllm_versions.paged_tensors(tensors)
        by_group = _tensors_by_group(groups, layers)
        name = f"{vllm_facts.engine_name(config)} rank {self._rank}"
        first = next(filter(None, by_group), [])
        self._copies = Copies(settings, name, self._rank, first, kv_cache.num_blocks, by_group)
        self._copies.set_patience(max(settings.lookup_timeout_ms, DEFAULT_TIMEOUT_MS) / 1e3)
        self.info = self._describe(config, groups, layers)
        self.writes_drafts = vllm_facts.writes_draft_kv(config, self._rank)
        # Only then can vLLM keep the pages that came before a bad one.
        self._reports_pages = len(groups) == 1 and not groups[0].kind.is_sparse
        # Windows free pages early, drafts are written late, and zeroing is queued with a step.
        self._gets_idle_pages = (
            self._reports_pages
            and config.speculative_config is None
            and not kv_cache.needs_kv_cache_zeroing
            and vllm_versions.frees_pages_after_their_last_step()
        )
        if self._gets_idle_pages:
            self._copies.let_loads_overtake()

        self._step = StepJobs()
        self._has_failed = False
        self._loads_left: Counter[str] = Counter()
        self._loaded_requests: set[str] = set()
        self._failed_requests: set[str] = set()
        self._bad_pages: set[int] = set()
        self._report = StoreReport()

    def _describe(
        self, config: VllmConfig, groups: list[Group], layers: Mapping[str, list[Any]]
    ) -> RankInfo:
        leads_its_stage = self._rank % config.parallel_config.tensor_parallel_size == 0
        shares = []
        for (kind, specs, is_equal), layout in zip(groups, self._copies.layouts, strict=True):
            page_bytes = layout.page_bytes if layout else 0
            if page_bytes > sum(spec.page_size_bytes for spec in specs.values()):
                raise NotCacheable("the KV tensors are larger than their pages")
            shares.append(Share(kind, page_bytes, is_equal and not leads_its_stage))
        facts = vllm_facts.rank_facts(config, layers, [group.specs for group in groups])
        facts["runs"] = [layout and layout.run_bytes for layout in self._copies.layouts]
        # To torch an AMD GPU is "cuda" too, and FP8 has an encoding for each kind.
        facts["gpu"] = self._copies.layout.gpu_name
        return RankInfo(None, shares, facts, self._copies.layout.numa_node, _host(), self._rank)

    def begin_step(self, jobs: StepJobs) -> None:
        """Loads start before the forward pass, which uses none of their pages."""
        if jobs is self._step:
            return
        if self._step.stores:  # vLLM gave up on the last step without a word.
            self.note_failed_step()
            self.start_stores()
        self._report.weights_are_updated = self.weights is not None and self.weights.is_updated
        self._step = jobs
        self._copies.begin_serving()
        if jobs.loads:
            self._loads_left.update(load.request_id for load in jobs.loads)
            self._start(jobs.loads)
        if not jobs.runs_model:
            self.start_stores()

    def start_stores(self) -> None:
        """Call once the forward pass has written the step's KV, or on a GPU has been queued."""
        stores, self._step.stores = self._step.stores, []
        if stores:
            self._start(stores)

    def note_failed_step(self) -> None:
        """For good: later steps build on pages that were never written."""
        warn_once("a forward pass did not finish, so this engine stores nothing more")
        self._has_failed = True

    def check_weights(self) -> bool:
        """Whether they have changed since the last check."""
        have_changed = self.weights is None or self.weights.check()
        if have_changed and self._gets_idle_pages:
            self._copies.let_loads_overtake()  # An update can give the pages new, zeroed memory.
        return have_changed

    def finish_copies(self, jobs: StepJobs) -> bool:
        """Starts `jobs` too. Returns whether nothing touches a page any more."""
        self.begin_step(jobs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        deadline = time.monotonic() + _FINISH_PATIENCE_S
        while self._copies.any_running():
            if (patience := deadline - time.monotonic()) <= 0:
                return False
            for job, blocks in self._copies.take_ended(patience):
                self._record(job, blocks)
        return True

    def take_loaded_requests(self) -> set[str]:
        """Those whose loads have ended. Also collects what the other `take_` methods return."""
        # Only once in a step, since vLLM may also poll between steps.
        deadline, self._step.patience_s = time.monotonic() + self._step.patience_s, 0
        while self._copies.any_running():
            is_awaited = self._loaded_requests and not self._step.is_last
            patience = 0.0 if is_awaited else max(0.0, deadline - time.monotonic())
            for job, blocks in self._copies.take_ended(patience):
                self._record(job, blocks)
            if patience == 0:
                break
        loaded, self._loaded_requests = self._loaded_requests, set()
        return loaded

    def take_failed_requests(self, loaded: set[str]) -> set[str]:
        failed = self._failed_requests & loaded
        self._failed_requests -= failed
        return failed

    def take_bad_pages(self) -> set[int]:
        pages, self._bad_pages = self._bad_pages, set()
        return pages

    def take_store_report(self) -> StoreReport | None:
        if not (self._report.ranks_done or self._report.weights_are_updated):
            return None
        report, self._report = self._report, StoreReport()
        return report

    def _start(self, jobs: Sequence[Load | Store]) -> None:
        allowed = []
        for job in jobs:
            if self._allows(job):
                allowed.append(job)
            else:
                self._record(job, 0)
        for index, part in enumerate(self._step.parts):
            if not (own := [job for job in allowed if job.part == index]):
                continue
            route = part.route(self._rank)
            if route is None or (isinstance(own[0], Store) and not part.is_stored_by(self._rank)):
                for job in own:
                    self._record(job, len(job.keys) // KEY_BYTES)
            else:
                if part.kind.is_sparse and not self._step.parts[0].is_stored_by(self._rank):
                    own = [_unanchored(job, part) for job in own]
                self._copies.start(part.namespace, own, route)

    def _allows(self, job: Load | Store) -> bool:
        if self.weights is None or self.weights.is_updated:
            return False
        if job.adapter is not None and not self.weights.has_only(job.adapter):
            warn_once("an adapter is not cached: vLLM has not read it from its request's files")
            return False
        return isinstance(job, Load) or not self._has_failed

    def _record(self, job: Load | Store, blocks: int) -> None:
        is_complete = blocks * KEY_BYTES == len(job.keys)
        if isinstance(job, Store):
            self._report.ranks_done[job.id] += 1
            if not is_complete:
                self._report.incomplete.add(job.id)
            return
        if self._reports_pages:
            self._bad_pages.update(job.pages[blocks:])
        elif not is_complete:
            self._failed_requests.add(job.request_id)
        self._loads_left[job.request_id] -= 1
        if self._loads_left[job.request_id] == 0:
            del self._loads_left[job.request_id]
            self._loaded_requests.add(job.request_id)


def _unanchored(job: Load | Store, part: Part) -> Load | Store:
    """For a rank that may be ahead of the one that stores the anchor."""
    return job._replace(parent=part.namespace.digest) if isinstance(job, Store) else job


def _tensors_by_group(groups: list[Group], layers: Mapping[str, list[Any]]) -> list[list[Any]]:
    if missing := [name for group in groups for name in group.specs if name not in layers]:
        raise NotCacheable(f"vLLM did not register the cache of {missing[0]}")
    by_group = [[tensor for name in group.specs for tensor in layers[name]] for group in groups]
    saved = {tensor.data_ptr() for tensors in by_group for tensor in tensors}
    for name, tensors in layers.items():
        # A layer that reads another's KV is in no group.
        if any(tensor.data_ptr() not in saved for tensor in tensors):
            raise NotCacheable(f"the cache of {name} is in no KV group")
    return by_group


def _host() -> str:
    """The same in all containers of a host, unlike its name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return ""
