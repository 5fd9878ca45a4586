"""The connector's side in vLLM's scheduler: it decides what to load and store."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from kvcache_connector import _native, failure_policy, vllm_facts, vllm_versions
from kvcache_connector.contents import ContentReader
from kvcache_connector.engine_core import Wrappers
from kvcache_connector.errors import NotCacheable
from kvcache_connector.events import Events
from kvcache_connector.keys import Keys
from kvcache_connector.loads import Loads
from kvcache_connector.log import logger, warn_once
from kvcache_connector.lookups import Lookups
from kvcache_connector.messages import StepJobs, StoreReport
from kvcache_connector.parts import Part
from kvcache_connector.pins import Pins
from kvcache_connector.prefills import Prefills
from kvcache_connector.resets import Resets
from kvcache_connector.room import Room
from kvcache_connector.settings import Settings
from kvcache_connector.states import Offers
from kvcache_connector.stores import Stores
from kvcache_connector.tally import Tally
from kvcache_connector.tracked import Tracked
from kvcache_connector.weight_checks import WeightChecks
from kvcache_connector.wishes import Wishes, is_prefilled_elsewhere

# The longest that a request arriving at an idle engine waits behind other requests' copies.
_IDLE_WAIT_S = 0.02
_IN_PROCESS_WAIT_S = 0.25
_LAST_STEP_WAIT_S = 2.0
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SchedulerSide:
    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        parts: Sequence[Part],
        core: Any,
        has_others: bool,
    ) -> None:
        """`core` is vLLM's `EngineCore`, and `has_others` says that it has other connectors."""
        pool = core.scheduler.kv_cache_manager.block_pool
        self._parts, self._pool, self._core, self.has_others = parts, pool, core, has_others
        self._is_paused_or_asleep = core.is_sleeping
        self._phase = settings.phase
        self._block_sizes = [part.kind.block_tokens for part in parts]
        self._hit_unit = math.lcm(*self._block_sizes)
        self._is_sparse = any(part.kind.is_sparse for part in parts)
        self._lookahead = vllm_versions.lookahead_tokens(config)
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._may_store = config.kv_transfer_config.is_kv_producer
        self._in_callers_process = vllm_facts.runs_in_callers_process()
        if self._in_callers_process and vllm_facts.has_draft_kv(config):
            # Its last step's stores would start too late to be reported, and their pages stay held.
            logger.warning(
                "kvcache: with a draft model, an in-process engine loads but never stores"
            )
            self._may_store = False
        self._steps_with_others = config.parallel_config.data_parallel_size > 1
        self._tracked: dict[str, Tracked] = {}
        self._uncached: set[str] = set()
        self._contents = ContentReader(config)
        self._weights = WeightChecks(core.model_executor, config.cache_config.enable_prefix_caching)
        if self._in_callers_process:
            self._weights.request()
        self._steps_in_flight = config.parallel_config.pipeline_parallel_size + 1
        self._steps_without_stores = 0

        pool_pages, first = len(pool.blocks), parts[0]
        step_tokens = config.scheduler_config.max_num_batched_tokens
        step_pages = sum((step_tokens // p.kind.block_tokens + 1) * len(p.groups) for p in parts)
        pins = Pins(pool, limit=max(pool_pages // 2, 2 * step_pages))
        client = _native.Client(
            settings.socket,
            vllm_facts.engine_name(config),
            _native.Namespace(*first.namespace),
            pool_pages * first.kind.block_tokens // len(first.groups),
        )
        self._keys = Keys(config, *(p.namespace for p in parts), hash_tokens=pool.hash_block_size)
        self.tally = Tally(client)
        self._lookups = Lookups(client, parts, settings, self.tally)
        self.stores = Stores(parts, pins, speculates=config.speculative_config is not None)
        self._resets = Resets(core, parts, self.stores)
        self.events = Events.if_wanted(config, client, first, pool, self._resets)
        self._loads = Loads(parts, config.cache_config.enable_prefix_caching)
        hold = settings.hold_followers and config.cache_config.enable_prefix_caching
        self._prefills = Prefills(first.kind.block_tokens) if hold else None
        drafts = vllm_facts.draft_tokens(config)
        needs_room = not vllm_versions.RESERVES_ROOM_FOR_LOADS
        self._room = Room(pool_pages, self._hit_unit, 2 * drafts) if needs_room else None

    def attach(self, wrappers: Wrappers) -> None:
        """Hooks into the parts of vLLM that would not otherwise call a connector."""
        failure_policy.recompute_own_loads(
            self._core.scheduler, wrappers, self._loading, self.has_others
        )
        wrappers.around(self._pool, "reset_prefix_cache", self._reset_own_cache)
        # The user's code reaches the workers by the first, and has time to run before the second.
        for name in ("collective_rpc", "resume_scheduler"):
            wrappers.before(self._core, name, self._weights.request)

    def add(self, request: Request) -> None:
        if request.request_id in self._tracked or request.request_id in self._uncached:
            return
        try:
            if (contents := self._contents.take(request)) is None:
                return
            wishes = Wishes.of(request.kv_transfer_params, self._phase)
            chains = self._keys.chains(request, contents)
            tracked = Tracked(request, self._keys, chains, request.num_tokens, wishes, contents)
        except NotCacheable as reason:
            warn_once(f"a request is not cached: {reason}")
            self._uncached.add(request.request_id)
            return
        self._tracked[request.request_id] = tracked
        self._lookups.ask(tracked)

    def loadable_tokens(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens can be loaded after those in vLLM's own cache. None to be asked again."""
        self._follow_weights()
        self.add(request)  # Not every release announces its requests.
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return 0 if request.request_id in self._uncached else None
        if self._room is not None:
            self._room.join(tracked)
        if tracked.loading is not None:
            # vLLM asks again before admission only when all of the load has failed.
            self._loads.release_followers(tracked)
            tracked.local_tokens, tracked.loading = local_tokens, range(0)
            tracked.loading_pages = []
            return 0
        tracked.local_tokens = local_tokens
        if vllm_versions.must_compute_everything(request):
            return 0
        if self.has_others and is_prefilled_elsewhere(request.kv_transfer_params):
            return 0
        if self._prefills is not None and self._prefills.should_follow(tracked):
            return None
        # The engine must compute one token, to have logits to sample from.
        limit = (request.num_tokens - 1) // self._hit_unit * self._hit_unit
        # Under EAGLE vLLM drops the last block of its own hit, which is not worth a load.
        dropped = self._hit_unit if self._lookahead and local_tokens else 0
        if local_tokens + dropped >= limit or not self._may_load or tracked.retired:
            return 0
        tracked.hash_new_tokens()
        if self._loads.should_follow(tracked):
            return None
        if (hit := self._lookups.hit_tokens(tracked, limit)) is None:
            return None
        if self._is_sparse:
            # Where this prompt parts from others, so that the next one to do so can hit there.
            vllm_versions.keep_state_at(request, min(max(tracked.shared_tokens, hit), limit))
        if (hit := min(hit, limit)) <= local_tokens or not self._still_valid(tracked):
            return 0
        if self._room is not None and not self._room.allows_load(tracked):
            return None
        return int(hit - local_tokens)

    def allocated(self, request: Request, tokens_to_load: int) -> None:
        if (tracked := self._tracked.get(request.request_id)) is None:
            return
        # Not from the hook's argument, which a MultiConnector of vLLM 0.19 leaves empty.
        tracked.tables = self._core.scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        self._weights.note_new_kv()
        if tokens_to_load > 0:
            self._loads.start(tracked, tokens_to_load)
            return
        loaded = 0
        if tracked.loading is not None:
            self._loads.release_followers(tracked)
            loaded = max(0, request.num_computed_tokens - tracked.local_tokens)
            if loaded == 0 or loaded < len(tracked.loading):
                tracked.store_again(*range(len(self._parts)))  # The daemon had less than it said.
            if loaded < len(tracked.loading):
                vllm_versions.correct_hit_figures(request, tracked.local_tokens, loaded)
            seconds = time.monotonic() - tracked.load_started
            self.tally.note_load(loaded, 0 < loaded == len(tracked.loading), seconds)
        self.tally.note_admitted(tracked, request.num_tokens - tracked.local_tokens - loaded)
        tracked.first_hits = tracked.first_hits or (tracked.local_tokens, loaded)
        tracked.admitted_tokens = max(tracked.local_tokens, request.num_computed_tokens)
        tracked.loading_pages = []
        tracked.loading = tracked.follow_until = tracked.followed = None
        tracked.deferred = tracked.waiting_for_room = False
        if self._room is not None:
            self._room.leave(tracked)
        if self._prefills is not None:
            self._prefills.admitted(tracked)

    def plan_step(self, output: SchedulerOutput) -> StepJobs:
        scheduled_tokens: Mapping[str, int] = output.num_scheduled_tokens
        self.tally.time_prefills()
        if scheduled_tokens:
            self._follow_weights()
            self._weights.note_new_kv()
        if self.has_others:
            self._await_others_loads(scheduled_tokens)
        for request_id, tokens in scheduled_tokens.items():
            if (tracked := self._tracked.get(request_id)) is None:
                continue
            self._lookups.collect(tracked)
            if self.events is not None:
                self.events.note_hit(tracked)
            if self._may_store:
                offers = vllm_versions.offered_states(output, request_id, self._pool)
                known_tokens = tracked.request.num_tokens - self._lookahead
                self._plan_stores(tracked, tokens, known_tokens, offers)
        jobs = StepJobs(loads=self._loads.take_planned(), stores=self.stores.take_planned())
        if jobs.loads or jobs.stores:
            jobs.parts = self._parts
        jobs.runs_model = bool(scheduled_tokens)
        jobs.is_last = not (vllm_versions.STEPS_UNTIL_COPIES_END or self._has_requests())
        jobs.patience_s = _LAST_STEP_WAIT_S if jobs.is_last else self._patience(scheduled_tokens)
        return jobs

    def settle(self, report: StoreReport) -> None:
        for store in self.stores.settle(report):
            tokens = len(store.blocks) * self._block_sizes[0] * (store.part == 0)
            self.tally.add(stored_tokens=tokens * store.is_whole, short_stores=not store.is_whole)
            if self.events is not None and store.part == 0:
                self.events.note_store(store.owner, store.blocks)
        if report.weights_are_updated:
            self._weights.request()

    def finished(self, request: Request, page_ids: Sequence[list[int]]) -> tuple[int, int] | None:
        """Returns the request's tokens that came from vLLM's own cache, and from a load."""
        self._uncached.discard(request.request_id)
        self._contents.forget(request)
        tracked = self._tracked.pop(request.request_id, None)
        if self._in_callers_process and not self._has_requests():
            self._weights.request()  # The caller can now reach the model directly.
        if tracked is None:
            return None
        if tracked.loading:
            self._resets.note_aborted_load(request)
        self.tally.note_finished(tracked)
        if self.events is not None:
            self.events.wake()
        self._loads.release_followers(tracked)
        if self._room is not None:
            self._room.leave(tracked)
        if self._prefills is not None:
            self._prefills.forget(tracked)
        # The last steps were planned before their tokens were known, if the scheduler runs ahead
        # or the model speculates. An engine in the caller's process would take no step to store.
        may_store = self._may_store and not self._in_callers_process
        if may_store and request.status in _COMPLETED and tracked.loading is None:
            self._lookups.conclude(tracked)
            self._plan_stores(tracked, 0, request.num_tokens - 1, {})
        if page_ids and not self._parts[0].kind.is_sparse:
            self.stores.free_together(tracked, page_ids[self._parts[0].groups[0]])
        return tracked.first_hits

    def has_work(self) -> bool:
        """Whether the engine must step even without requests."""
        return self.stores.any_in_flight() or (self.events is not None and self.events.is_busy())

    def reset(self) -> None:
        logger.info("kvcache: cache reset; this engine shares no blocks with others from now on")
        self._start_afresh()
        for tracked in self._tracked.values():
            tracked.retired = True

    def _start_afresh(self) -> None:
        self._keys.start_afresh()
        if self.events is not None:
            self.events.withdraw_all()

    def _follow_weights(self) -> None:
        if not self._weights.finds_change():
            return
        logger.warning("kvcache: the weights have changed, so nothing stored before is a hit")
        self._start_afresh()
        for tracked in self._tracked.values():
            request = tracked.request
            is_running = request.status == RequestStatus.RUNNING
            if is_running or request.num_computed_tokens or tracked.loading is not None:
                tracked.retired = True
            elif not tracked.retired:
                if self._prefills is not None:
                    self._prefills.forget(tracked)
                tracked.take_new_keys()
                self._lookups.ask(tracked)

    def _reset_own_cache(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        self._resets.release_pages(self._loading())
        self._weights.request()
        # A caller in this process can still change the weights before its next request.
        if not (self._is_paused_or_asleep() or self._in_callers_process):
            self._follow_weights()  # Now, so that the next request does not wait for it.
        if succeeded := reset(*args, **kwargs):
            self._resets.count += 1
            self._weights.note_own_cache_reset()
        return succeeded

    def _await_others_loads(self, scheduled_tokens: Mapping[str, int]) -> None:
        """Another connector may load within a step, and requests hit its pages before it fails."""
        self._steps_without_stores = max(0, self._steps_without_stores - 1)
        for tracked in filter(None, map(self._tracked.get, scheduled_tokens)):
            admitted, tracked.admitted_tokens = tracked.admitted_tokens, None
            if admitted is not None and tracked.request.num_computed_tokens > admitted:
                self._steps_without_stores = self._steps_in_flight

    def _loading(self) -> list[Tracked]:
        return [tracked for tracked in self._tracked.values() if tracked.loading]

    def _has_requests(self) -> bool:
        return bool(self._tracked or self._uncached) or self._contents.any_pending()

    def _plan_stores(
        self, tracked: Tracked, scheduled_tokens: int, known_tokens: int, offers: Offers
    ) -> None:
        """Tokens past `known_tokens` are drafts, or their KV depends on a token not yet sampled."""
        if not tracked.wishes.store or self._steps_without_stores:
            return
        if self._weights.own_cache_is_stale:
            warn_once("vLLM's own cache has KV of the old weights; reset it, and stores resume")
            return
        start = tracked.request.num_computed_tokens
        step = range(start, start + scheduled_tokens)
        final = min(step.stop, known_tokens)
        for index, stored in enumerate(tracked.stored_blocks or ()):
            if final // self._block_sizes[index] > stored and self._still_valid(tracked):
                self.stores.plan(tracked, index, step, offers, final)

    def _still_valid(self, tracked: Tracked) -> bool:
        try:
            if not tracked.retired:
                self._contents.check_still_valid(tracked.request)
        except NotCacheable as reason:
            warn_once(f"a request is not cached: {reason}")
            tracked.retired = True
        return not tracked.retired

    def _patience(self, scheduled_tokens: Mapping[str, int]) -> float:
        if self._steps_with_others and not self._in_callers_process:
            return 0  # Every data-parallel rank would wait with it.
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
