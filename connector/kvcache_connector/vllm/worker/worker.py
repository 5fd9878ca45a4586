"""Starts the loads and stores of each step in one vLLM worker, and reports how they ended."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from vllm.config import VllmConfig

from kvcache_connector import _native
from kvcache_connector.client import host
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.jobs import KEY_BYTES, Job, Load, Store
from kvcache_connector.client.log import warn_once
from kvcache_connector.client.namespaces import RankInfo
from kvcache_connector.client.parts import RankGroup, anchor_of
from kvcache_connector.client.transfers import Outcome, Route, TransferQueue
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import kv_groups, versions
from kvcache_connector.vllm.compat.kv_groups import KVGroup
from kvcache_connector.vllm.identity import facts
from kvcache_connector.vllm.messages import StepJobs, StepReport
from kvcache_connector.vllm.settings import Settings
from kvcache_connector.vllm.worker.live_weights import LiveWeights
from kvcache_connector.vllm.worker.relay import LookupRelay

# Only a long load from a slow tier comes near this, since a stalled copy is given up sooner.
_FINISH_TIMEOUT_S = 60.0


class ConnectorWorker:
    weights: LiveWeights | None = None
    """It is set by the scheduler's first RPC, which comes before any job."""

    def __init__(
        self, config: VllmConfig, settings: Settings, tensors: Mapping[str, Any], kv_cache: Any
    ) -> None:
        groups, layers = kv_groups.read(kv_cache), versions.paged_tensors(tensors)
        self.config, self.settings, self.rank = config, settings, engine_config.rank()
        self._layouts = _layouts(groups, layers, kv_cache.num_blocks)
        if (first := next(filter(None, self._layouts), None)) is None:
            raise NotCacheable("one of its ranks has no KV tensors")
        engine_name = engine_config.engine_name(config)
        self.relay = LookupRelay(settings, engine_name, self.rank, kv_cache.num_blocks)
        name = f"{engine_name} rank {self.rank}"
        self._transfers = TransferQueue.for_rank(settings, name, first, self.rank)
        self._held, self._numa_node = self._held_groups(groups), first.numa_node
        self._facts = facts.of_rank(config, layers, [group.specs for group in groups])
        self._facts["runs"] = [layout and layout.run_bytes for layout in self._layouts]
        # torch calls an AMD GPU "cuda" too, and the encoding of FP8 depends on the GPU.
        self._facts["gpu"] = first.gpu_name
        self.writes_drafts = engine_config.writes_draft_kv(config, self.rank)
        # With one full-attention group, vLLM can keep the pages that precede a failed one.
        # Otherwise a load fails as a whole.
        self._reports_bad_pages = len(groups) == 1 and groups[0].is_full_attention
        # A load need not wait for queued GPU work that cannot touch its pages. That work can touch
        # them if a window frees pages early, a draft model writes them late, or vLLM zeroes them.
        self._loads_may_overtake = (
            self._reports_bad_pages
            and config.speculative_config is None
            and not kv_cache.needs_kv_cache_zeroing
            and versions.frees_pages_after_their_last_step()
        )
        if self._loads_may_overtake:
            self._transfers.let_loads_overtake()

        self._step = StepJobs()
        self._forward_has_failed = False
        self._loads_left: Counter[str] = Counter()
        self._loaded_requests: set[str] = set()
        self._failed_requests: set[str] = set()
        self._bad_pages: set[int] = set()
        self._report = StepReport()

    def _held_groups(self, groups: list[KVGroup]) -> list[RankGroup]:
        parallel, held = self.config.parallel_config, []
        is_first_of_stage = self.rank % parallel.tensor_parallel_size == 0
        for group, layout in zip(groups, self._layouts, strict=True):
            page_bytes = layout.page_bytes if layout else 0
            if page_bytes > sum(spec.page_size_bytes for spec in group.specs.values()):
                raise NotCacheable("the KV tensors are larger than their pages")
            splits_tokens = group.may_split_tokens and parallel.decode_context_parallel_size > 1
            is_replica = group.is_replicated and not (splits_tokens or is_first_of_stage)
            held.append(RankGroup(page_bytes, is_replica))
        return held

    def describe(self) -> RankInfo:
        own_host = host.identify(self.settings.socket)
        return RankInfo(self._held, self._facts, self._numa_node, own_host, self.rank)

    def begin_step(self, jobs: StepJobs) -> None:
        """Starts the loads. The step's forward pass uses none of their pages."""
        if jobs is self._step:
            return
        if self._step.stores:  # vLLM abandoned the previous step, and did not say so.
            self.note_failed_forward()
            self.start_stores()
        self._report.weights_are_updated = self.weights is not None and self.weights.is_updated
        self._step = jobs
        self._transfers.begin_serving()
        self.relay.send(jobs.lookups, jobs.parts)
        if jobs.loads:
            self._loads_left.update(load.request_id for load in jobs.loads)
            self._submit(jobs.loads)
        if jobs.write_backs:
            self._submit(jobs.write_backs)
        if not jobs.runs_model:
            self.start_stores()

    def start_stores(self) -> None:
        """Call it once the forward pass has written the step's KV, or on a GPU has been queued."""
        stores, self._step.stores = self._step.stores, []
        if stores:
            self._submit(stores)

    def note_failed_forward(self) -> None:
        """Stops all stores for good, since later steps build on pages that were never written."""
        warn_once("a forward pass did not finish, so this engine stores nothing more")
        self._forward_has_failed = True

    def check_weights(self) -> bool:
        """Whether the weights have changed since the last check."""
        have_changed = self.weights is None or self.weights.check()
        if have_changed and self._loads_may_overtake:
            # An update can give the pages new memory, so the next load must wait for its zeroing.
            self._transfers.let_loads_overtake()
        return have_changed

    def finish_copies(self, jobs: StepJobs) -> bool:
        """Starts `jobs`, and waits for all copies. Returns whether they ended in time."""
        self.begin_step(jobs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._collect(_FINISH_TIMEOUT_S, self._transfers.any_running)
        return not self._transfers.any_running()

    def take_loaded_requests(self) -> set[str]:
        """The requests whose loads have ended. Call it before the other `take_` methods."""
        # Only a step's first call waits, since vLLM may also poll between steps.
        timeout, self._step.timeout_s = self._step.timeout_s, 0
        self._collect(timeout, self._has_reason_to_wait)
        loaded, self._loaded_requests = self._loaded_requests, set()
        return loaded

    def take_failed_requests(self, loaded: set[str]) -> set[str]:
        failed = self._failed_requests & loaded
        self._failed_requests -= failed
        return failed

    def take_bad_pages(self) -> set[int]:
        pages, self._bad_pages = self._bad_pages, set()
        return pages

    def take_report(self) -> StepReport | None:
        report = self._report
        report.lookups = self.relay.take_answers()
        has_stores = report.ranks_done or report.write_backs_done
        if not (has_stores or report.lookups or report.weights_are_updated):
            return None
        self._report = StepReport()
        return report

    def _submit(self, jobs: Sequence[Job]) -> None:
        """Submits this rank's jobs as one batch. The jobs that it does not copy end at once."""
        parts, batch, routes = self._step.parts, [], {}
        # Full attention goes first, since its blocks are the parents of the sparse blocks.
        for job in sorted(jobs, key=lambda job: job.part):
            part = parts[job.part]
            shard, is_store = part.shards[self.rank], isinstance(job, Store)
            if not self._allows(job):
                self._record(Outcome(job, 0))
            elif shard is None or (is_store and not part.is_stored_by(self.rank)):
                self._record(Outcome(job, len(job.keys) // KEY_BYTES))  # Another rank copies it.
            elif not job.keys:
                self._record(Outcome(job, 0))  # The hit ends where a chunk of attention does.
            else:
                if job.part not in routes:
                    copies = range(part.kind.pages_held)
                    layouts = [self._layouts[group] for group in part.groups for _ in copies]
                    namespace = part.namespace.to_native()
                    routes[job.part] = Route(namespace, shard, layouts, part.kind.is_sparse)
                batch.append(self._without_foreign_parent(job) if part.kind.is_sparse else job)
        try:
            if batch:
                self._transfers.submit(batch, routes)
        except RuntimeError as error:
            for job in batch:
                self._record(Outcome(job, 0, str(error)))

    def _without_foreign_parent(self, job: Job) -> Job:
        """A sparse block cannot name a parent that another rank may not have stored yet."""
        parts = self._step.parts
        anchor = anchor_of(parts, parts[job.part])
        if isinstance(job, Load) or anchor is None or parts[anchor].is_stored_by(self.rank):
            return job
        return job._replace(parent=parts[job.part].namespace.digest)

    def _allows(self, job: Job) -> bool:
        if self.weights is None or self.weights.is_updated:
            return False
        if job.adapter is not None and not self.weights.was_read_from(job.adapter):
            warn_once("an adapter is not cached: vLLM has not read it from its request's files")
            return False
        return isinstance(job, Load) or not self._forward_has_failed

    def _has_reason_to_wait(self) -> bool:
        """A load that has ended is reported at once, unless no step may follow."""
        has_news = self._loaded_requests and not self._step.is_last
        return not has_news and self._transfers.any_running(count_write_backs=False)

    def _collect(self, timeout: float, should_wait: Callable[[], bool]) -> None:
        """Records the jobs that have ended, and waits up to `timeout` seconds for the others."""
        deadline = time.monotonic() + timeout
        while self._transfers.any_running():
            left = max(0.0, deadline - time.monotonic()) if timeout and should_wait() else 0.0
            for outcome in self._transfers.take_outcomes(left):
                self._record(outcome)
            if left == 0:
                break

    def _record(self, outcome: Outcome) -> None:
        job, blocks, error = outcome
        if error is not None:
            warn_once(f"a {type(job).__name__.lower()} failed: {error}")
        is_complete = blocks * KEY_BYTES == len(job.keys)
        if isinstance(job, Store):
            report = self._report
            done, incomplete = report.ranks_done, report.incomplete
            if job.is_write_back:
                done, incomplete = report.write_backs_done, report.incomplete_write_backs
            done[job.id] += 1
            if not is_complete:
                incomplete.add(job.id)
            return
        if self._reports_bad_pages:
            self._bad_pages.update(job.pages[blocks:])
        elif not is_complete:
            self._failed_requests.add(job.request_id)
        self._loads_left[job.request_id] -= 1
        if self._loads_left[job.request_id] == 0:
            del self._loads_left[job.request_id]
            self._loaded_requests.add(job.request_id)


def _layouts(
    groups: list[KVGroup], layers: Mapping[str, list[Any]], pages: int
) -> list[_native.Layout | None]:
    """Where the pages of each KV group lie. None if this rank has none of them to copy."""
    if missing := [name for group in groups for name in group.specs if name not in layers]:
        raise NotCacheable(f"vLLM did not register the cache of {missing[0]}")
    by_group = [[tensor for name in group.specs for tensor in layers[name]] for group in groups]
    covered = {tensor.data_ptr() for tensors in by_group for tensor in tensors}
    for name, tensors in layers.items():
        # A layer may be in no group, but only if it shares the tensor of a layer that is in one.
        if any(tensor.data_ptr() not in covered for tensor in tensors):
            raise NotCacheable(f"the cache of {name} is in no KV group")
    for group in filter(lambda group: group.is_reusable, groups):
        for name, spec in group.unknown_layers().items():
            if (
                sum(tensor.nbytes for tensor in layers[name])
                < pages * spec.unpadded_page_size_bytes
            ):
                raise NotCacheable(f"the tensor of {name} covers only a part of its pages")
    try:
        return [
            _native.Layout(tensors, pages) if tensors and group.is_reusable else None
            for group, tensors in zip(groups, by_group, strict=True)
        ]
    except (ValueError, RuntimeError) as error:
        raise NotCacheable(str(error)) from error
