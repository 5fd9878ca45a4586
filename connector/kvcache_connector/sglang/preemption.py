"""Ends lookups, loads and stores whenever they are in SGLang's way.

Each of them locks pages, and SGLang aborts a running request that finds none free. They also keep
SGLang from counting as idle, and so from flushing its cache after an update of its weights.

Every rank decides alike, since all have the same requests and the same free pages.
"""

from collections.abc import Callable
from typing import Any

from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.sglang.copies import Copies
from kvcache_connector.sglang.engine import Engine
from kvcache_connector.sglang.identity.updates import may_change_weights
from kvcache_connector.sglang.turns import Turns

# SGLang refuses these unless it is idle.
_NEED_IDLE = (
    *("FlushCacheReqInput", "ReleaseMemoryOccupationReqInput", "CheckpointReqInput"),
    *("PdRoleSwitchReqInput", "UpdateCacheLinkerReqInput"),
)


class Preemption:
    def __init__(
        self, engine: Engine, turns: Turns, copies: Copies, wrappers: MethodWrappers
    ) -> None:
        """Make it once the linker is attached."""
        self._engine, self._turns, self._flow = engine, turns, engine.cache.linker
        self._copies, self._is_polling = copies, False
        wrappers.around(engine.scheduler, "_process_input_request", self._process)
        wrappers.around(engine.cache, "evict_for_alloc", self._evict)
        wrappers.around(self._flow, "check_prefetch_events", self._poll)

    @property
    def _has_work(self) -> bool:
        return bool(self._flow.prefetches or self._flow.pending_offloads)

    def _process(self, process: Callable[[Any], None], request: Any) -> None:
        needs_idle = type(request).__name__ in _NEED_IDLE or may_change_weights(request)
        if needs_idle and not self._engine.is_computing:
            self._end_work()
        process(request)

    def _evict(self, evict: Callable[[Any], Any], demand: Any) -> Any:
        evicted, cache = evict(demand), self._engine.cache
        # A load takes its own pages during a poll, and must not preempt the others.
        if self._is_polling or not self._has_work:
            return evicted
        needs = cache._demand_by_type(demand).items()
        if all(need <= cache._pool_available(pool) for pool, need in needs):
            return evicted
        self._end_work()
        return evict(demand)

    def _poll(self, poll: Callable[[], None]) -> None:
        self._is_polling = True
        try:
            poll()
        finally:
            self._is_polling = False

    def _end_work(self) -> None:
        """Lookups and copies have deadlines, so this returns even if the daemon is frozen."""
        for handle, load in self._flow.prefetches.items():
            if not load.discard:
                self._flow.release_request(handle)
                self._turns.hold_again(load.req)
        while self._has_work:
            self._copies.cut_short()
            self._engine.cache.check_hicache_events()
