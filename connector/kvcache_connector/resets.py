"""Lets vLLM reset its own cache at any moment, as it can without a connector.

vLLM declines while any page is held. Copies hold pages, and beside a connector so does a step in
flight. So the workers first finish both, and the pages are then given back.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvcache_connector import vllm_versions, worker_calls
from kvcache_connector.messages import StepJobs
from kvcache_connector.parts import Part
from kvcache_connector.stores import Stores
from kvcache_connector.tracked import Tracked


class Resets:
    def __init__(self, core: Any, parts: Sequence[Part], stores: Stores) -> None:
        self.count = 0
        """Those that have succeeded."""
        self._scheduler, self._executor = core.scheduler, core.model_executor
        self._parts, self._stores = parts, stores
        self._aborted: list[Request] = []

    def note_aborted_load(self, request: Request) -> None:
        """vLLM keeps such a request, and its pages, until every rank has reported."""
        self._aborted = [*self._still_aborting(), request]

    def release_pages(self, loading: Sequence[Tracked]) -> None:
        """The workers report these copies in later steps, as usual."""
        scheduler, aborted = self._scheduler, self._still_aborting()
        deferred = getattr(scheduler, "deferred_frees", [])
        # With running requests the reset fails anyway.
        if scheduler.running or not (loading or aborted or deferred or self._stores.holds_pages()):
            return
        jobs = StepJobs(self._parts, stores=self._stores.take_planned(), runs_model=False)
        if not all(self._executor.collective_rpc(worker_calls.finish_copies, args=(jobs,))):
            return
        if loading or aborted:
            self._executor.collective_rpc(worker_calls.forget_bad_pages)
        self._stores.release_pages()
        for request in aborted:
            scheduler.kv_cache_manager.free(request)
        for tracked in loading:
            self._undo_load(tracked)
        for _, pages in deferred:
            scheduler.kv_cache_manager.block_pool.free_blocks(reversed(pages))
        deferred.clear()

    def _undo_load(self, tracked: Tracked) -> None:
        """It leaves the request as a load that failed entirely would."""
        scheduler, request = self._scheduler, tracked.request
        scheduler.kv_cache_manager.free(request)
        request.num_computed_tokens, tracked.loading_pages = 0, []
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            scheduler.failed_recving_kv_req_ids.add(request.request_id)
        vllm_versions.recount_queued_work(scheduler, request)

    def _still_aborting(self) -> list[Request]:
        known = self._scheduler.requests
        return [request for request in self._aborted if known.get(request.request_id) is request]
