"""Lets vLLM reset its own prefix cache at any moment, as it can without a connector.

vLLM refuses a reset while any page is held. Copies hold pages, and when there is a connector, so
does a step in flight. So the workers first finish both, and the pages are then given back.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.messages import StepJobs
from kvcache_connector.vllm.scheduler.stores import StorePlanner
from kvcache_connector.vllm.scheduler.write_back import WriteBack
from kvcache_connector.vllm.worker import rpc


class PageReleaser:
    def __init__(
        self, core: Any, parts: Sequence[Part], stores: StorePlanner, write_back: WriteBack | None
    ) -> None:
        self._scheduler, self._executor = core.scheduler, core.model_executor
        self._parts, self._stores = parts, stores
        self._holders: list[StorePlanner | WriteBack] = [stores, *filter(None, [write_back])]
        self._aborted: list[Request] = []

    def note_aborted_load(self, request: Request) -> None:
        """vLLM keeps such a request, and its pages, until every rank has reported the load."""
        self._aborted = [*self._still_aborting(), request]

    def release_all(self, loading: Sequence[Request]) -> bool:
        """Returns whether it freed the pages. The workers still report their copies later."""
        scheduler, aborted = self._scheduler, self._still_aborting()
        deferred = getattr(scheduler, "deferred_frees", [])
        is_copying = any(holder.holds_pages() for holder in self._holders)
        # While requests are running, the reset fails anyway.
        if scheduler.running or not (loading or aborted or deferred or is_copying):
            return False
        jobs = StepJobs(self._parts, stores=self._stores.take_planned(), runs_model=False)
        if not all(self._executor.collective_rpc(rpc.finish_copies, args=(jobs,))):
            return False
        if loading or aborted:
            self._executor.collective_rpc(rpc.forget_bad_pages)
        for holder in self._holders:
            holder.release_pages()
        for request in aborted:
            scheduler.kv_cache_manager.free(request)
        for request in loading:
            self._undo_load(request)
        for _, pages in deferred:
            scheduler.kv_cache_manager.block_pool.free_blocks(reversed(pages))
        deferred.clear()
        return True

    def _undo_load(self, request: Request) -> None:
        """Leaves the request as vLLM would after a load that failed entirely."""
        self._scheduler.kv_cache_manager.free(request)
        request.num_computed_tokens = 0
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self._scheduler.failed_recving_kv_req_ids.add(request.request_id)
        versions.recount_queued_work(self._scheduler, request)

    def _still_aborting(self) -> list[Request]:
        known = self._scheduler.requests
        return [request for request in self._aborted if known.get(request.request_id) is request]
