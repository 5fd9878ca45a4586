"""Decides when a queued request may start its load.

SGLang starts it when the request arrives. In a long queue, each load would then evict the pages of
the one before, or find none free. Requests that share a prefix would also each load it.

Every rank decides alike, since this reads only the queue and the radix cache.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvcache_connector.sglang.engine import Engine


class Turns:
    def __init__(self, engine: Engine, start: Callable[[Any], None]) -> None:
        """`start` looks a request up, and loads its hit."""
        self._engine, self._start = engine, start
        self._held: dict[Any, tuple[Any, Any]] = {}
        """By handle: the request, and the handle of the one whose load it waits for, if any."""
        self._is_full = False
        # A held request could not preempt others, and a prefill engine has a second queue.
        self._may_hold = not (
            context.get_schedule().enable_priority_scheduling
            or context.get_disagg().disaggregation_mode != "null"
        )

    def arrive(self, request: Any) -> None:
        if not self._may_hold or self._is_alone(request):
            self._start(request)
            return
        request.init_next_round_input(self._engine.cache, cow_mamba=False)
        leader = self._leader_of(request)
        # Once any request is held, later ones start in the order in which SGLang admits them.
        if leader is not None or self._held or not self._fits(request):
            self._held[request.cache_request_handle] = request, leader
        else:
            self._start(request)

    def hold_again(self, request: Any) -> None:
        """Gives another turn to a request whose lookup or load was cancelled."""
        if self._may_hold:
            self._held[request.cache_request_handle] = request, None

    def begin_step(self) -> None:
        self._is_full = False
        if self._held:
            queued = (own.cache_request_handle for own in self._engine.scheduler.waiting_queue)
            self._held = {handle: self._held[handle] for handle in queued if handle in self._held}

    def has_started(self, handle: Any) -> bool:
        """Call it when SGLang is about to admit that request. It starts the load if it can."""
        if handle not in self._held:
            return True
        request, leader = self._held[handle]
        if self._is_full or leader in self._engine.cache.linker.prefetches:
            return False
        request.init_next_round_input(self._engine.cache, cow_mamba=False)
        # It follows only one request, so that a burst of misses does not look up one at a time.
        if leader is None and (leader := self._leader_of(request)) is not None:
            self._held[handle] = request, leader
            return False
        self._is_full = not self._fits(request)
        if not self._is_full:
            del self._held[handle]
            self._start(request)
        return not self._is_full

    @property
    def only_loads_are_awaited(self) -> bool:
        """Whether the scheduler could do nothing but spin until a load ends."""
        # Under attention data parallelism, other replicas step together with this one.
        if context.get_parallel().attn_dp_size > 1 or self._engine.is_computing:
            return False
        loading = self._engine.cache.linker.prefetches
        return all(own.cache_request_handle in loading for own in self._started())

    def _started(self) -> list[Any]:
        queue = self._engine.scheduler.waiting_queue
        return [own for own in queue if own.cache_request_handle not in self._held]

    def _is_alone(self, request: Any) -> bool:
        queue = self._engine.scheduler.waiting_queue
        return not self._engine.is_computing and all(own is request for own in queue)

    def _leader_of(self, request: Any) -> Any:
        """The handle of a request that is loading this one's first missing page."""
        start, page = request.prefix_len, self._engine.cache.page_size
        wanted = request.full_untruncated_fill_ids[start : start + page]
        for handle, load in self._engine.cache.linker.prefetches.items():
            other = load.req
            if (
                load.anchor_node_id == request.last_node
                and (other.extra_key, other.cache_salt) == (request.extra_key, request.cache_salt)
                and other.full_untruncated_fill_ids[start : start + page] == wanted
            ):
                return handle
        return None

    def _fits(self, request: Any) -> bool:
        """Whether its pages fit beside those of the running requests and the started ones."""
        cache, ahead = self._engine.cache, self._started()
        if not ahead and not self._engine.is_computing:
            return True
        allocator = cache.token_to_kv_pool_allocator
        free = getattr(allocator, "full_available_size", allocator.available_size)()
        room: int = free + cache.full_evictable_size() + cache.linker.prefetch_size(PoolName.KV)
        return sum(map(_tokens_needed, (request, *ahead))) <= room


def _tokens_needed(request: Any) -> int:
    """Its hit in SGLang's own cache is as of its last match, which came before its load."""
    return int(len(request.full_untruncated_fill_ids) - request.prefix_len)
