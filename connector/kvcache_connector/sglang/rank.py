"""Answers one rank's lookups, loads and stores, for a model that is cached."""

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.mem_cache.radix_cache import RadixKey

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.log import warn_once
from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.sglang.copies import Batch, Copies
from kvcache_connector.sglang.engine import Engine
from kvcache_connector.sglang.futures import Polled
from kvcache_connector.sglang.identity.keys import KeyFactory, PromptKeys
from kvcache_connector.sglang.preemption import Preemption
from kvcache_connector.sglang.prompts import Prompt, Prompts
from kvcache_connector.sglang.turns import Turns

Submit = Callable[[Sequence[Any]], Future[bool]]

# A request that arrives at an idle engine waits at most this long behind another's load.
_IDLE_WAIT_S = 0.005


class Rank:
    def __init__(
        self, engine: Engine, keys: KeyFactory, copies: Copies, prompts: Prompts | None
    ) -> None:
        """Only a host's first rank has `prompts`."""
        self._engine, self._keys, self._copies, self._prompts = engine, keys, copies, prompts
        self._page = engine.cache.page_size
        self._turns = Turns(engine, self._start)
        self._loads: deque[Batch] = deque()
        self._stores: deque[Batch] = deque()
        self._lookups: dict[int, Prompt] = {}
        # SGLang's calls give only the hashes of some pages. These say which prompt they are of.
        self._arriving: Any = None
        self._inserting: Callable[[], PromptKeys | None] = lambda: None
        self._node: Any = None
        self._wrappers = MethodWrappers()
        self._wrappers.around(engine.cache, "init_cache_linker", self._watch_linker)
        self._wrappers.around(engine.cache, "insert", self._insert)
        self._wrappers.around(engine.cache, "claim_kv_row", self._release)

    def look_up(self) -> Future[Prompt]:
        request, self._arriving = self._arriving, None
        prompt = self._begin(request)
        self._lookups[id(prompt)] = prompt

        def poll() -> Prompt | None:
            is_done = self._prompts is None or self._prompts.poll(prompt)
            return self._lookups.pop(id(prompt), prompt) if is_done else None

        return Polled(poll)

    def plan_load(self, prompt: Any, pages: int, reduce: Callable[..., None]) -> tuple[int, Submit]:
        """The pages that every host has. `prompt` is an empty list if its request was aborted."""
        if not prompt or prompt.keys is None:
            pages = 0
        elif self._prompts is not None:
            hit_tokens = prompt.hit.tokens if prompt.hit else 0
            pages = min(pages, max(0, hit_tokens - prompt.local_tokens) // self._page)
        reduce(agreed := torch.tensor([pages], dtype=torch.int), torch.distributed.ReduceOp.MIN)
        pages = int(agreed)
        return pages, functools.partial(self._load, prompt, pages)

    def store(self, transfers: Sequence[Any]) -> None:
        """Every store gets a result, even one that is refused, since the ranks count them alike."""
        # SGLang offers a failed store again with each insert below it, so failing must be cheap.
        if self._copies.is_daemon_gone or (keys := self._inserting()) is None:
            batch = Batch()
            batch.is_complete = False
        else:
            prefix = functools.partial(self._engine.cache.path_device_indices, self._node)
            end = len(prefix()) // self._page
            batch = self._copies.store(keys, end, _slots(transfers), prefix)
        self._stores.append(batch)

    def ended_stores(self) -> int:
        """How many of the oldest stores have ended."""
        self._copies.poll()
        running = (place for place, batch in enumerate(self._stores) if not batch.has_ended)
        return next(running, len(self._stores))

    def pop_store(self) -> bool:
        return self._stores.popleft().is_complete

    def quiesce(self) -> None:
        self._copies.drain()
        self._stores.clear()
        self._loads.clear()
        while self._lookups:
            self._lookups.popitem()[1].lookup = None

    def close(self) -> None:
        self.quiesce()
        self._wrappers.remove()

    def _begin(self, request: Any) -> Prompt:
        tokens = request.full_untruncated_fill_ids
        max_tokens = request._compute_max_prefix_len(len(tokens)) // self._page * self._page
        keys = None
        if request.positional_embed_overrides is None:
            keys = self._keys_of(RadixKey.from_req(request, tokens))
        prompt = Prompt(keys, request.prefix_len, max_tokens)
        # A retracted request is looked up again, but only its first hit is reported.
        is_repeat = "kvcache_prompt" in vars(request)
        if not (is_repeat and request.retraction_count):
            request.kvcache_prompt = prompt
        if self._prompts is not None:
            self._prompts.look_up(prompt, is_repeat)
        return prompt

    def _keys_of(self, key: Any) -> PromptKeys | None:
        try:
            return self._keys.of(key)
        except NotCacheable as error:
            warn_once(f"a request is not cached: {error}")
            return None

    def _load(self, prompt: Prompt, pages: int, transfers: Sequence[Any]) -> Future[bool]:
        assert prompt.keys is not None
        started, end = time.monotonic(), prompt.local_tokens // self._page + pages
        self._loads.append(batch := self._copies.load(prompt.keys, end, _slots(transfers)))

        def poll() -> bool | None:
            while self._loads and self._loads[0].has_ended:
                self._loads.popleft()
            # An idle scheduler would only spin, on a core that the copy could use.
            waits = self._loads and self._loads[0] is batch and self._turns.only_loads_are_awaited
            self._copies.poll(_IDLE_WAIT_S if waits else 0)
            if not batch.has_ended:
                return None
            if batch.is_complete and self._prompts is not None:
                prompt.loaded_tokens = pages * self._page
                self._prompts.rate.report_load(prompt.loaded_tokens, time.monotonic() - started)
            return batch.is_complete

        return Polled(poll)

    def _watch_linker(self, attach: Callable[[Any], None], linker: Any) -> None:
        attach(linker)
        flow, wrappers = self._engine.cache.linker, self._wrappers
        self._prefetch = flow.prefetch
        wrappers.around(flow, "prefetch", lambda _, request: self._turns.arrive(request))
        wrappers.before(flow, "check_prefetch_events", self._turns.begin_step)
        wrappers.around(flow, "check_prefetch_progress", self._is_ready)
        wrappers.around(flow, "_offload_node", self._offload)
        Preemption(self._engine, self._turns, self._copies, wrappers)

    def _is_ready(self, is_loaded: Callable[[Any], bool], handle: Any) -> bool:
        return self._turns.has_started(handle) and is_loaded(handle)

    def _start(self, request: Any) -> None:
        self._arriving = request
        self._prefetch(request)
        # SGLang asks nothing about a prompt that it has itself, but eviction must see that use.
        is_unasked, self._arriving = self._arriving is not None, None
        if is_unasked and self._prompts is not None and "kvcache_prompt" not in vars(request):
            self._begin(request)

    def _insert(self, insert: Callable[[Any], Any], params: Any) -> Any:
        self._inserting = functools.cache(lambda: self._keys_of(params.key))
        try:
            return insert(params)
        finally:
            self._inserting = lambda: None

    def _offload(self, offload: Callable[..., None], node: Any, transfers: Sequence[Any]) -> None:
        self._node = node
        offload(node, transfers)

    def _release(self, release: Callable[[Any], bool], request: Any) -> bool:
        if request.finished():
            prompt = vars(request).pop("kvcache_prompt", None)
            is_served = len(request.output_ids) and not request.rid.startswith(
                HEALTH_CHECK_RID_PREFIX
            )
            if prompt is not None and self._prompts is not None and is_served:
                self._prompts.poll(prompt)
                self._prompts.report(request, prompt)
        return release(request)


def _slots(transfers: Sequence[Any]) -> dict[str, torch.Tensor]:
    return {transfer.name: transfer.device_indices for transfer in transfers}
