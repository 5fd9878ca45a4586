"""The connector's side in vLLM's scheduler: it decides what to load and store."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvcache_connector import _native, vllm_facts
from kvcache_connector.errors import NotCacheable
from kvcache_connector.jobs import Namespace, Store
from kvcache_connector.keys import Keys
from kvcache_connector.loads import Loads
from kvcache_connector.log import logger, warn_once
from kvcache_connector.lookups import Lookups
from kvcache_connector.messages import StepJobs
from kvcache_connector.pins import Pins
from kvcache_connector.prefills import Prefills
from kvcache_connector.settings import Settings
from kvcache_connector.stores import Stores
from kvcache_connector.tracked import Tracked

# The longest that a request arriving at an idle engine waits behind other requests' copies.
_IDLE_WAIT_S = 0.02
_IN_PROCESS_WAIT_S = 0.25


class SchedulerSide:
    def __init__(
        self, config: VllmConfig, settings: Settings, namespace: Namespace, pages: KVCacheManager
    ) -> None:
        self._namespace = namespace
        self._block_tokens = namespace.block_tokens
        self._pages = pages
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._may_store = config.kv_transfer_config.is_kv_producer
        self._in_callers_process = vllm_facts.runs_in_callers_process()
        self._tracked: dict[str, Tracked] = {}
        self._uncached: set[str] = set()

        pool_pages = len(pages.block_pool.blocks)
        step_pages = config.scheduler_config.max_num_batched_tokens // self._block_tokens + 1
        pins = Pins(pages.block_pool, limit=max(pool_pages // 2, 2 * step_pages))
        client = _native.Client(
            settings.socket,
            vllm_facts.engine_name(config),
            _native.Namespace(*namespace),
            pool_pages * self._block_tokens,
        )
        self._keys = Keys(config, namespace)
        self._lookups = Lookups(client, settings.lookup_timeout_ms)
        self._loads = Loads(config.cache_config.enable_prefix_caching)
        hold = settings.hold_followers and config.cache_config.enable_prefix_caching
        self._prefills = Prefills(self._block_tokens) if hold else None
        self.stores = Stores(pins, ranks=len(namespace.shard_bytes))

    def add(self, request: Request) -> None:
        try:
            tracked = Tracked(request, self._keys.chain(request), request.num_tokens)
        except NotCacheable as reason:
            warn_once(f"a request is not cached: {reason}")
            self._uncached.add(request.request_id)
            return
        self._tracked[request.request_id] = tracked
        self._lookups.ask(tracked)

    def loadable_tokens(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens can be loaded after those in vLLM's own cache. None to be asked again."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return 0
        if tracked.loading is not None:
            # vLLM asks again before admission only when the load has failed.
            self._loads.release_followers(tracked)
            return 0
        if request.skip_reading_prefix_cache:
            return 0
        if self._prefills is not None and self._prefills.should_follow(tracked):
            return None
        start = local_tokens // self._block_tokens
        # The engine must compute one token, to have logits to sample from.
        limit = (request.num_tokens - 1) // self._block_tokens
        if start >= limit or not self._may_load or tracked.retired:
            return 0
        tracked.hash_new_tokens()
        if self._loads.should_follow(tracked, start):
            return None
        if (hit := self._lookups.hit_blocks(tracked)) is None:
            return None
        tracked.offered = range(start, min(hit, limit))
        if not tracked.offered or not self._still_valid(tracked):
            return 0
        return len(tracked.offered) * self._block_tokens

    def allocated(self, request: Request, tokens_to_load: int) -> None:
        if (tracked := self._tracked.get(request.request_id)) is None:
            return
        if tokens_to_load > 0:
            tracked.offered = tracked.offered[: tokens_to_load // self._block_tokens]
            self._loads.start(tracked, self._pages_of(request))
            return
        if tracked.loading is not None:
            self._loads.release_followers(tracked)
            if request.num_computed_tokens < tracked.loading.stop * self._block_tokens:
                tracked.stored_blocks = 0  # The daemon had less than it said.
        tracked.loading = tracked.follow_until = None
        tracked.deferred = tracked.waiting_for_room = False
        if self._prefills is not None:
            self._prefills.admitted(tracked)

    def plan_step(self, scheduled_tokens: Mapping[str, int]) -> StepJobs:
        jobs = StepJobs(loads=self._loads.take_planned())
        for request_id, tokens in scheduled_tokens.items() if self._may_store else ():
            tracked = self._tracked.get(request_id)
            if tracked is not None and (store := self._plan_store(tracked, tokens)):
                jobs.stores.append(store)
        if jobs.loads or jobs.stores:
            jobs.namespace = self._namespace
        jobs.patience_s = self._patience(scheduled_tokens)
        return jobs

    def finished(self, request: Request, page_ids: list[int]) -> None:
        self._uncached.discard(request.request_id)
        if (tracked := self._tracked.pop(request.request_id, None)) is not None:
            self._loads.release_followers(tracked)
            self.stores.free_together(tracked, page_ids)
            if self._prefills is not None:
                self._prefills.forget(tracked)

    def reset(self) -> None:
        logger.info("kvcache: cache reset; this engine shares no blocks with others from now on")
        self._keys.start_afresh()
        for tracked in self._tracked.values():
            tracked.retired = True

    def _plan_store(self, tracked: Tracked, scheduled_tokens: int) -> Store | None:
        request = tracked.request
        # Tokens past `num_tokens` are drafts, or not sampled yet.
        tokens = min(request.num_computed_tokens + scheduled_tokens, request.num_tokens)
        blocks = tokens // self._block_tokens
        self._lookups.collect(tracked)
        if tracked.stored_blocks is None or blocks <= tracked.stored_blocks:
            return None
        if not self._still_valid(tracked):
            return None
        return self.stores.plan(tracked, self._pages_of(request), blocks)

    def _still_valid(self, tracked: Tracked) -> bool:
        try:
            if not tracked.retired:
                self._keys.check_still_valid(tracked.request)
        except NotCacheable as reason:
            warn_once(f"a request is not cached: {reason}")
            tracked.retired = True
        return not tracked.retired

    def _patience(self, scheduled_tokens: Mapping[str, int]) -> float:
        if not scheduled_tokens:
            return _IDLE_WAIT_S
        if not self.stores.any_in_flight():
            return 0
        # A pin that outlasts the last request would fail the caller's next cache reset.
        if self._in_callers_process:
            return _IN_PROCESS_WAIT_S
        return _IDLE_WAIT_S if self._is_last_step(scheduled_tokens) else 0

    def _is_last_step(self, scheduled_tokens: Mapping[str, int]) -> bool:
        def ends(request: Request) -> bool:
            computed = request.num_computed_tokens + scheduled_tokens.get(request.request_id, 0)
            return bool(computed + 1 >= request.num_prompt_tokens + request.max_tokens)

        return not self._uncached and all(ends(t.request) for t in self._tracked.values())

    def _pages_of(self, request: Request) -> list[Any]:
        pages: list[Any] = self._pages.get_blocks(request.request_id).blocks[0]
        return pages
