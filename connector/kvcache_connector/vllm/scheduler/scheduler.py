"""Moves each request through the phases in `request.py`, as vLLM's scheduler calls its hooks.

The methods are in the order of a request's life: arrival, lookup, load, running and storing, end.
Resets and weight changes, which affect all requests at once, come last.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.log import logger, warn_once
from kvcache_connector.client.lookups import INLINE_WAIT_S, NoAnswer
from kvcache_connector.client.misses import Outcome, split_by_tier
from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.identity.contents import ContentHasher
from kvcache_connector.vllm.identity.keys import KeyFactory
from kvcache_connector.vllm.messages import StepJobs, StepReport
from kvcache_connector.vllm.scheduler import description, failure_policy, step_after_load
from kvcache_connector.vllm.scheduler.copy_timeout import CopyTimeout
from kvcache_connector.vllm.scheduler.events import KVEvents
from kvcache_connector.vllm.scheduler.hit_limits import HitLimits
from kvcache_connector.vllm.scheduler.load_admission import LoadAdmission
from kvcache_connector.vllm.scheduler.loads import LoadPlanner
from kvcache_connector.vllm.scheduler.lookups import LookupClient
from kvcache_connector.vllm.scheduler.options import RequestOptions, awaits_other_connector
from kvcache_connector.vllm.scheduler.outcomes import Outcomes
from kvcache_connector.vllm.scheduler.recurrent_states import Checkpoints
from kvcache_connector.vllm.scheduler.request import (
    WITH_LOAD,
    WITHOUT_KEYS,
    Phase,
    RequestState,
)
from kvcache_connector.vllm.scheduler.resets import PageReleaser
from kvcache_connector.vllm.scheduler.shared_prefills import SharedPrefills
from kvcache_connector.vllm.scheduler.startup import EngineParts
from kvcache_connector.vllm.scheduler.stats import Stats
from kvcache_connector.vllm.scheduler.stores import StorePlanner
from kvcache_connector.vllm.scheduler.traffic import TrafficRecorder
from kvcache_connector.vllm.scheduler.weight_checks import WeightChecks
from kvcache_connector.vllm.scheduler.write_back import WriteBack
from kvcache_connector.vllm.settings import Settings

# The daemon protects a hit for twice this long, so a lookup that is older than this is repeated.
_LOOKUP_FRESH_S = 0.5
_PREFILL_POLL_S = 0.005
_FOLLOW_TIMEOUT_S = 5.0
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class ConnectorScheduler:
    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        engine: EngineParts,
        core: Any,
        has_other_connectors: bool,
    ) -> None:
        """`core` is vLLM's `EngineCore`."""
        self._requests: dict[str, RequestState] = {}

        pool = core.scheduler.kv_cache_manager.block_pool
        parts, first = engine.parts, engine.parts[0]
        self._settings, self._parts, self._core, self._pool = settings, parts, core, pool
        self.has_other_connectors = has_other_connectors
        self._is_paused_or_asleep = core.is_sleeping
        self._block_sizes = [part.kind.block_tokens for part in parts]
        self._limits = HitLimits(config, parts, core.scheduler)
        self._spans_hosts = engine.spans_hosts
        self._in_callers_process = engine_config.runs_in_callers_process()
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._may_store = config.kv_transfer_config.is_kv_producer
        if self._in_callers_process and engine_config.has_draft_kv(config):
            # The last step's stores would start too late to be reported, and keep their pages.
            logger.warning(
                "kvcache: with a draft model, an in-process engine loads but never stores"
            )
            self._may_store = False
        self._is_data_parallel = engine_config.is_data_parallel(config)
        self._steps_in_flight = config.parallel_config.pipeline_parallel_size + 1
        self._steps_without_stores = 0

        own = next((part for part in parts if part.host == engine.own_host), first)
        client = own.new_client(
            settings.socket, engine_config.engine_name(config), len(pool.blocks), engine.summary
        )
        host_parts = [part for part in parts if part.host == own.host]
        description.send(client, config, host_parts, engine.gpu, core)
        self._traffic = TrafficRecorder(client)
        has_own_cache = config.cache_config.enable_prefix_caching
        self.stats = Stats(client)
        writes_back = not engine.spans_hosts and WriteBack.is_supported(config, parts, pool)
        self.events = KVEvents.if_enabled(
            config,
            client,
            engine,
            core.scheduler.kv_cache_manager,
            settings.storage_medium,
            writes_back,
        )
        self._contents = ContentHasher(config)
        namespaces = [part.namespace for part in parts]
        self._keys = KeyFactory(config, *namespaces, hash_tokens=pool.hash_block_size)
        self._lookups = LookupClient(client, engine, settings.lookup_timeout_ms, self.stats)
        self._outcomes = Outcomes(client, self._limits, self._may_load, has_other_connectors)
        self._loads = LoadPlanner(parts, has_own_cache)
        self._stores = StorePlanner(config, parts, pool)
        is_storing = self._stores.is_in_flight
        self._write_back = WriteBack(client, first, pool, is_storing) if writes_back else None
        self._copy_timeout = CopyTimeout(config, self._stores)
        self._releaser = PageReleaser(core, parts, self._stores, self._write_back)
        self._weights = WeightChecks(core.model_executor, has_own_cache)
        if self._in_callers_process:
            self._weights.schedule()
        holds_followers = settings.hold_followers and has_own_cache
        self._prefills = SharedPrefills(first.kind.block_tokens) if holds_followers else None
        self._admission = LoadAdmission.if_needed(config, len(pool.blocks), self._limits.unit)

    def attach(self, wrappers: MethodWrappers) -> None:
        """Hooks into the parts of vLLM that would not otherwise call a connector."""
        failure_policy.recompute_own_loads(
            self._core.scheduler, wrappers, self._loading, self.has_other_connectors
        )
        if not self._is_data_parallel:
            step_after_load.install(self._core, wrappers)
        wrappers.around(self._core.scheduler, "update_from_output", self._traffic.end_step)
        wrappers.around(self._pool, "reset_prefix_cache", self._reset_own_cache)
        # The user's code can change the weights through an RPC, or while the engine is paused.
        for name in ("collective_rpc", "resume_scheduler"):
            wrappers.before(self._core, name, self._weights.schedule)

    # 1. A request arrives, gets its keys, and is looked up.

    def add_request(self, request: Request) -> RequestState:
        """Gives a request its keys, and looks it up. A later call resumes one still IDENTIFYING."""
        if (state := self._requests.get(request.request_id)) is None:
            state = self._requests[request.request_id] = RequestState(request)
            self._traffic.note_arrival(request)
        if state.phase is not Phase.IDENTIFYING:
            return state
        try:
            if self._spans_hosts and request.lora_request is not None:
                raise NotCacheable("its adapter's files may differ between the engine's hosts")
            pending = state.pending_contents or self._contents.start(request)
            if (contents := self._contents.poll(pending)) is None:
                state.wait_for_contents(pending)
                return state
            options = RequestOptions.parse(
                request.kv_transfer_params, self._settings.phase, self.has_other_connectors
            )
            state.enqueue(self._keys.for_request(request, contents), options)
        except NotCacheable as reason:
            warn_once(f"a request is not cached: {reason}")
            state.refuse()
            return state
        # Look up even a prompt that vLLM's own cache has, to keep the daemon's copy from eviction.
        self._send_lookup(state)
        return state

    def _send_lookup(self, state: RequestState, resumes: bool = False) -> None:
        state.keys.hash_new_tokens()
        if any(state.keys.chains):
            engine_blocks = self._write_back.engine_blocks(state) if self._write_back else None
            state.lookup_sent(self._lookups.send(state, resumes, engine_blocks))
            return
        state.lookup_sent(None)
        if self._lookups.is_reachable:
            state.store_from_start()
        else:
            state.lookup_failed()

    def _collect_lookup(self, state: RequestState) -> bool:
        """Takes in what the daemon has answered. Returns False while the lookup is in flight."""
        if (lookup := state.lookup) is None:
            return True
        answer = lookup.poll()
        if answer is NoAnswer.FAILED:
            self.stats.add(failed_lookups=1)
            state.lookup_failed()
        elif answer is not NoAnswer.PENDING:
            self.stats.prefill_rate.note_remembered(answer.explanation.prefill_tokens_per_second)
            state.lookup_answered(answer)
        elif state.stored_blocks is None and (so_far := lookup.so_far()):
            state.lookup_progressed(so_far)  # Stores need not wait for the remote tier or a host.
        return state.lookup is None

    # 2. Its turn comes, and vLLM asks how much can be loaded.

    def loadable_tokens(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens can be loaded after vLLM's own hit. None has vLLM ask again later."""
        self._check_weights()
        state = self.add_request(request)  # Not every release announces its requests.
        state.local_hit_found(local_tokens)
        if state.phase in WITHOUT_KEYS:
            return 0 if state.phase is Phase.UNCACHED else None
        if self._admission is not None:
            self._admission.add(state)
        if state.phase in WITH_LOAD:
            # vLLM asks about a loading request again only if none of the load can be used.
            self._loads.release_followers(state)
            state.fail_load()
            return 0
        if state.phase is Phase.RUNNING:
            state.requeue()

        if versions.must_compute_everything(request):
            return 0
        if self.has_other_connectors and awaits_other_connector(request.kv_transfer_params):
            return 0
        if self._prefills is not None and self._prefills.is_being_computed(state):
            return None
        limit = self._limits.most(request)
        is_cached = self._limits.is_nearly_whole(request, local_tokens)
        if is_cached or not self._may_load or state.has_stale_keys:
            return 0
        state.keys.hash_new_tokens()
        leader = self._loads.leader_for(state)
        if leader is not None and state.follow(leader) < _FOLLOW_TIMEOUT_S:
            return None

        self._resolve_lookup(state, limit)
        if state.phase is Phase.LOOKING_UP:
            return None
        if self._limits.has_sparse_part:
            # The prompt diverges from stored ones here. A state saved here lets the next one hit.
            versions.keep_state_at(request, min(self._limits.longest_match(state), limit))
        hit = min(state.hit_tokens, limit)
        if hit <= max(local_tokens, self._limits.replayed_tokens) or not self._validate_keys(state):
            return 0
        if self._admission is not None and not self._admission.allows_load(state):
            return None
        return int(hit - local_tokens)

    def _resolve_lookup(self, state: RequestState, limit: int) -> None:
        """Leaves the request ALLOCATING if its hit is settled, and otherwise LOOKING_UP."""
        # A request that has waited for an answer takes it, however old it is.
        if state.phase is not Phase.LOOKING_UP:
            is_old = time.monotonic() - state.looked_up_at > _LOOKUP_FRESH_S
            if is_old or state.looked_up_blocks < len(state.keys.chains[0]):
                self._collect_lookup(state)  # Only the first answer recalls the prompt's past.
                self._send_lookup(state)
        # An ALLOCATING request is never deferred, or the requests behind it would take its pages.
        self._collect_lookup(state)
        if state.lookup is None or state.phase is Phase.ALLOCATING:
            if self._awaits_prefill_engine(state, limit):
                state.defer()
            else:
                state.offer_hit()
        elif state.options.role != "decode" and not state.lookup.may_exceed(state.local_tokens):
            state.offer_miss(has_timed_out=False)
        elif state.lookup.is_overdue():
            self.stats.add(failed_lookups=1)
            state.offer_miss(has_timed_out=True)
        else:
            state.defer()

    def _awaits_prefill_engine(self, state: RequestState, limit: int) -> bool:
        """Whether more of the prompt may be on its way from the engine that computed it."""
        if state.options.role != "decode" or not self._lookups.is_reachable:
            return False
        has_waited = state.phase is Phase.ALLOCATING or state.outcome is not None
        if has_waited or state.hit_tokens >= limit:
            return False
        progress, now = state.prefill_arrived(self._limits.longest_match(state)), time.monotonic()
        if (now - progress.grew_at) * 1e3 > self._settings.prefill_wait_ms:
            warn_once("a prompt did not arrive within prefill_wait_ms, so its rest is computed")
            return False
        if now - state.looked_up_at > _PREFILL_POLL_S:
            self._send_lookup(state, resumes=True)
        return True

    # 3. vLLM gives it pages: once for the load, if there is one, and once to run.

    def pages_allocated(self, request: Request, tokens_to_load: int) -> None:
        state = self._requests.get(request.request_id)
        if state is None or state.phase in WITHOUT_KEYS:
            if state is not None and state.phase is Phase.UNCACHED:
                self._explain(state, 0)
            return
        # The hook's `blocks` argument is not used, since vLLM 0.19's MultiConnector leaves it
        # empty.
        manager = self._core.scheduler.kv_cache_manager
        state.set_block_tables(manager.get_blocks(request.request_id).blocks)
        self._weights.note_new_kv()
        if self._write_back is not None and state.phase is not Phase.LOADING:
            self._write_back.note_admission(state)
        if tokens_to_load > 0:
            tokens = range(state.local_tokens, state.local_tokens + tokens_to_load)
            state.start_load(tokens, self._loads.plan(state, tokens))
            return
        if state.phase is not Phase.LOADING and state.local_tokens <= self._limits.replayed_tokens:
            state.local_hit_found(0)  # vLLM ignores a hit that it would compute again in full.
        loaded = self._end_load(state) if state.phase in WITH_LOAD else 0
        self.stats.note_admitted(request, request.num_tokens - state.local_tokens - loaded)
        self._explain(state, loaded)
        state.admit()
        if state.options.retain_s:
            self._retain(state)
        if loaded:
            self._note_cached(state, state.local_tokens + loaded)
        if self._admission is not None:
            self._admission.remove(state)
        if self._prefills is not None:
            self._prefills.add(state)

    def tiers_of_load(self, request: Request, tokens: int) -> dict[str, int]:
        state = self._requests[request.request_id]
        return split_by_tier(
            state.tier_runs, range(state.local_tokens, state.local_tokens + tokens)
        )

    def _explain(self, state: RequestState, loaded_tokens: int) -> None:
        if state.outcome is None:
            state.explained(self._outcomes.explain(state, loaded_tokens))

    def _retain(self, state: RequestState) -> None:
        """Passes on its hint: before its stores, and again at its end, from which the time runs."""
        if state.options.retain_s is not None and not state.has_stale_keys:
            state.keys.hash_new_tokens()
            self._lookups.retain(state, state.options.retain_s)

    def _end_load(self, state: RequestState) -> int:
        """Returns how many tokens the load brought."""
        self._loads.release_followers(state)
        request, promised = state.request, len(state.load_tokens)
        computed = request.num_computed_tokens
        hit = computed + self._limits.replayed_tokens if computed else 0
        loaded: int = max(0, hit - state.local_tokens)
        if (loaded == 0 or loaded < promised) and state.stored_blocks is not None:
            state.store_from_start()  # The daemon has lost blocks since the lookup.
        if loaded < promised:
            versions.correct_hit_metrics(request, state.local_tokens, loaded)
        seconds = time.monotonic() - state.load_started_at
        self.stats.note_load(loaded, 0 < loaded == promised, seconds)
        return loaded

    # 4. It runs. Each step carries the new loads, and the stores of the blocks that it fills.

    def plan_step(self, output: SchedulerOutput) -> StepJobs:
        scheduled: Mapping[str, int] = output.num_scheduled_tokens
        self.stats.time_prefills()
        self._traffic.note_planned(output, self._requests)
        if scheduled:
            self._check_weights()
            self._weights.note_new_kv()
        if self.has_other_connectors:
            self._pause_stores_after_foreign_loads(scheduled)
        for request_id, tokens in scheduled.items():
            state = self._requests.get(request_id)
            if state is None or state.phase in WITHOUT_KEYS:
                continue
            if state.lookup is not None:
                self._collect_lookup(state)
            if self.events is not None and state.prefix_blocks > state.announced_blocks:
                self.events.track(state, range(state.announced_blocks, state.prefix_blocks))
                state.hit_announced()
            if self._may_store:
                checkpoints = versions.state_checkpoints(output, request_id, self._pool)
                known_tokens = state.request.num_tokens - self._limits.lookahead
                self._plan_stores(state, tokens, known_tokens, checkpoints)
        jobs = StepJobs(loads=self._loads.take_planned(), stores=self._stores.take_planned())
        if self._write_back is not None:
            self._write_back.find_expiring(sum(scheduled.values()))
            # An engine that only waits for loads should leave the link and the cores to them.
            # But in a pause those requests stay where they are, until this work is done.
            if scheduled or not self._loading() or self._is_paused_or_asleep():
                jobs.write_backs = self._write_back.plan(self._pages_needed)
        jobs.lookups = self._lookups.take_relayed()
        if jobs.loads or jobs.stores or jobs.write_backs or jobs.lookups:
            jobs.parts = self._parts
        jobs.runs_model = bool(scheduled)
        jobs.is_last = not (versions.STEPS_UNTIL_COPIES_END or self._requests)
        jobs.timeout_s = self._copy_timeout.seconds(self._requests, scheduled, jobs.is_last)
        if self._lookups.awaits_other_hosts() and not (scheduled or jobs.is_last):
            jobs.timeout_s = min(jobs.timeout_s, INLINE_WAIT_S)  # Copies must not delay an answer.
        return jobs

    def _plan_stores(
        self, state: RequestState, step_tokens: int, known_tokens: int, checkpoints: Checkpoints
    ) -> None:
        """Tokens past `known_tokens` are drafts, or their KV depends on a token not yet sampled."""
        if not self._allows_stores(state) or self._defers_stores(state):
            return
        start = state.request.num_computed_tokens
        step = range(start, start + step_tokens)
        final_tokens = min(step.stop, known_tokens)
        for part, stored in enumerate(state.stored_blocks or ()):
            if final_tokens // self._block_sizes[part] > stored and self._validate_keys(state):
                stores = self._stores.plan(state, part, stored, final_tokens, step, checkpoints)
                for store in stores:
                    state.store_planned(store.id, part, store.blocks.stop)

    def _allows_stores(self, state: RequestState) -> bool:
        if not state.options.store or self._steps_without_stores:
            return False
        if self._weights.own_cache_is_stale:
            warn_once("vLLM's own cache has KV of the old weights; reset it, and stores resume")
        return not self._weights.own_cache_is_stale

    def _defers_stores(self, state: RequestState) -> bool:
        return self._write_back is not None and self._write_back.can_defer_stores(state)

    def _note_cached(self, state: RequestState, final_tokens: int) -> None:
        """Lets the pool drop the request's first blocks, to be written back before vLLM does."""
        if self._write_back is None or not self._write_back.covers(state):
            return
        if self._allows_stores(state) and self._validate_keys(state):
            blocks = final_tokens // self._block_sizes[0]
            state.keys.hash_new_tokens()
            self._write_back.add(state, blocks)
            if self.events is not None and self._defers_stores(state):
                self.events.track(state, range(min(blocks, len(state.keys.chains[0]))))

    def _pages_needed(self) -> int:
        """A page for each request to grow by, and those of the next to be admitted if it fits."""
        states = self._requests.values()
        waiting = next((s for s in states if s.phase not in (Phase.RUNNING, *WITH_LOAD)), None)
        tokens = waiting.request.num_tokens - waiting.local_tokens if waiting else 0
        pages = tokens // self._block_sizes[0]
        return len(states) + (pages if pages <= self._pool.get_num_free_blocks() else 0)

    def _pause_stores_after_foreign_loads(self, scheduled: Mapping[str, int]) -> None:
        """Another connector may load within a step, and report a failure only after it.

        Until then any request can hit the bad pages, so no request may store.
        """
        self._steps_without_stores = max(0, self._steps_without_stores - 1)
        for state in filter(None, map(self._requests.get, scheduled)):
            admitted = state.take_admitted_tokens()
            if admitted is not None and state.request.num_computed_tokens > admitted:
                self._steps_without_stores = self._steps_in_flight

    def workers_reported(self, report: StepReport) -> None:
        self._lookups.note_relayed_answers(report.lookups)
        failed, ended = self._stores.apply(report)
        for store in failed:
            store.owner.store_failed(store.part, store.attempt)
        for store in ended:
            # The first part stands for all, so that no token is counted twice.
            tokens = len(store.blocks) * self._block_sizes[0] if store.part == 0 else 0
            is_complete = store.is_complete
            is_short = not (is_complete or self._defers_stores(store.owner))
            self.stats.add(stored_tokens=tokens * is_complete, short_stores=is_short)
            if self.events is not None and store.part == 0:
                self.events.track_store(store.owner, store.blocks)
        if self._write_back is not None:
            self.stats.add(stored_tokens=self._write_back.apply(report))
            if self.events is not None and report.write_backs_done:
                self.events.wake()
        if report.weights_are_updated:
            self._weights.schedule()

    # 5. It ends.

    def finish_request(self, request: Request, pages: Sequence[list[int]]) -> Outcome | None:
        state = self._requests.pop(request.request_id, None)
        if self._in_callers_process and not self._requests:
            self._weights.schedule()  # The caller can now reach the model directly.
        if state is None:
            return None
        if state.phase not in WITHOUT_KEYS:
            self._remove_from_helpers(state)
            self._plan_last_stores(state, pages)
            self._retain(state)
        self._traffic.note_finished(state)
        state.finish()
        return state.outcome

    def _remove_from_helpers(self, state: RequestState) -> None:
        if state.phase is Phase.LOADING:
            self._releaser.note_aborted_load(state.request)
        self._loads.release_followers(state)
        self.stats.note_finished(state.request)
        if self.events is not None:
            self.events.wake()
        if self._admission is not None:
            self._admission.remove(state)
        if self._prefills is not None:
            self._prefills.remove(state)

    def _plan_last_stores(self, state: RequestState, pages: Sequence[list[int]]) -> None:
        """Stores the blocks whose tokens were still unknown when the last step was planned."""
        # An engine in the caller's process takes no further step, so it could not store them.
        may_store = self._may_store and not self._in_callers_process
        if may_store and state.request.status in _COMPLETED and state.phase not in WITH_LOAD:
            is_unanswered = not self._collect_lookup(state) and state.stored_blocks is None
            if is_unanswered and not self._lookups.is_stalled():
                state.store_from_start()
            known_tokens = self._limits.final_tokens(state.request)
            self._plan_stores(state, 0, known_tokens, {})
            self._note_cached(state, min(state.request.num_computed_tokens, known_tokens))
        if pages and not self._parts[0].kind.is_sparse:
            self._stores.free_with_last_store(state, pages[self._parts[0].groups[0]])

    def has_work(self) -> bool:
        """Whether the engine must keep stepping even without requests."""
        return (
            self._stores.any_in_flight()
            or self._lookups.has_relayed()
            or (self._write_back is not None and self._write_back.has_work())
            or (self.events is not None and self.events.is_busy())
        )

    def will_free_pages(self) -> bool:
        write_back = self._write_back
        return self._stores.will_free_pages() or (
            write_back is not None and write_back.will_free_pages()
        )

    # At any time, keys can lose their meaning: through a reset, new weights or a reused name.

    def reset(self) -> None:
        """The operator has asked vLLM to reset its connector."""
        logger.info("kvcache: cache reset; this engine shares no blocks with others from now on")
        for state in self._start_new_scope():
            state.invalidate_keys()

    def _check_weights(self) -> None:
        if not self._weights.have_changed():
            return
        logger.warning("kvcache: the weights have changed, so nothing stored before is a hit")
        for state in self._start_new_scope():
            request = state.request
            is_running = request.status == RequestStatus.RUNNING
            if is_running or request.num_computed_tokens or state.phase in WITH_LOAD:
                state.invalidate_keys()  # It has KV of the old weights.
            elif not state.has_stale_keys:
                if self._prefills is not None:
                    self._prefills.remove(state)
                state.rekey(self._keys.for_request(request, state.keys.contents))
                self._send_lookup(state)

    def _start_new_scope(self) -> list[RequestState]:
        """Makes all new keys differ from the old ones. Returns the requests that have old ones."""
        self._keys.start_new_scope()
        if self._write_back is not None:
            self._write_back.forget()
        if self.events is not None:
            self.events.withdraw_all()
        return [state for state in self._requests.values() if state.phase not in WITHOUT_KEYS]

    def _validate_keys(self, state: RequestState) -> bool:
        """Whether its keys still hold. A later request can reuse an adapter or media name."""
        try:
            if not state.has_stale_keys:
                self._contents.check_still_valid(state.request)
        except NotCacheable as reason:
            warn_once(f"a request is not cached: {reason}")
            state.invalidate_keys()
        return not state.has_stale_keys

    def _reset_own_cache(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """Wraps the reset of vLLM's own prefix cache, which fails while any page is held."""
        loading = self._loading()
        if self._releaser.release_all([state.request for state in loading]):
            for state in loading:
                state.load_pages_freed()
        if self._write_back is not None:
            self._write_back.forget()  # Even if the reset fails, the caller may discard the KV.
        self._weights.schedule()
        # Checking now spares the next request the wait, unless the weights can still change.
        if not (self._is_paused_or_asleep() or self._in_callers_process):
            self._check_weights()
        if succeeded := reset(*args, **kwargs):
            self._weights.note_own_cache_reset()
            if self.events is not None:
                self.events.note_own_cache_reset()
        return succeeded

    def _loading(self) -> list[RequestState]:
        return [state for state in self._requests.values() if state.phase is Phase.LOADING]
