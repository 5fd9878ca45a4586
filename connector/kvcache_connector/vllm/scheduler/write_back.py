"""Lets a full pool drop the blocks that vLLM's own cache has, so that the two caches add up.

The daemon is told of each prompt that vLLM keeps, and evicts those duplicates first. When a prompt
nears the front of vLLM's eviction queue, the daemon is told that too, and answers how much of it
the pool still has. The rest is then stored again, which is called a write-back. Nothing waits for
that: if vLLM reuses a page first, its block is lost.
"""

import bisect
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector import _native
from kvcache_connector.client.jobs import KEY_BYTES, Store
from kvcache_connector.client.parts import Part
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import free_queue, versions
from kvcache_connector.vllm.messages import StepReport
from kvcache_connector.vllm.scheduler.cached_prompts import CachedPrompts, Expiring, Run
from kvcache_connector.vllm.scheduler.eviction_margin import EvictionMargin
from kvcache_connector.vllm.scheduler.pins import PinnedPages
from kvcache_connector.vllm.scheduler.request import RequestState

# The pool takes a block only with its whole prefix. That is not worth it for a short branch, such
# as an old question about a document that vLLM still uses.
_MISSING_TO_EXPIRING_MAX = 9
# These two bound the work in one step of the engine.
_PROMPTS_IN_A_CALL = 64
_KEYS_IN_A_CALL = 1 << 15
# An idle engine keeps stepping for this long to hear the daemon's answer.
_AWAKE_S = 0.25


@dataclass
class _Copy:
    pages: list[int]
    expiring_pages: list[Any]
    """The pages that were taken from the front of the free queue, in its order."""
    ranks_left: int
    is_complete: bool = True


class WriteBack:
    def __init__(
        self, client: _native.Client, part: Part, pool: Any, is_storing: Callable[[int], bool]
    ) -> None:
        """`is_storing` says whether the store with that id is still in flight."""
        self._client, self._part, self._pool, self._is_storing = client, part, pool, is_storing
        self._block_tokens = part.kind.block_tokens
        self._prompts, self._margin = CachedPrompts(pool), EvictionMargin(len(pool.blocks))
        self._pins = PinnedPages(pool, limit=len(pool.blocks) // 2)
        self._ids = itertools.count()

        # A prompt passes through these in order.
        self._unreported: dict[Run, int | None] = {}
        """Prompts that vLLM keeps, each with the store that must end before it is reported."""
        self._expiring: deque[Expiring] = deque()
        self._asked: list[Expiring] = []
        self._missing: deque[tuple[Expiring, int]] = deque()
        """Prompts to write back, each with the number of its blocks that the pool has."""
        self._copies: dict[int, _Copy] = {}

        self._call: _native.PendingDuplicates | None = None
        self._called_at = 0.0
        self._has_reported = self._must_reset = False

    @staticmethod
    def is_supported(config: VllmConfig, parts: Sequence[Part], pool: Any) -> bool:
        """A window or a state is left out, since vLLM may evict it long before its prompt."""
        transfer, kind = config.kv_transfer_config, parts[0].kind
        return bool(
            [part.groups for part in parts] == [(0,)]
            and not kind.is_sparse
            and pool.hash_block_size == kind.block_tokens
            and config.cache_config.enable_prefix_caching
            and transfer.is_kv_producer
            and transfer.is_kv_consumer
            # These engines take no steps while they are idle.
            and versions.STEPS_UNTIL_COPIES_END
            and not engine_config.runs_in_callers_process()
            and free_queue.is_supported()
        )

    # What happens to requests.

    def engine_blocks(self, state: RequestState) -> int:
        """How many of the request's leading blocks vLLM's own cache has now."""

        def is_missing(block_hash: Any) -> bool:
            return not self._pool.get_cached_block(block_hash, [0])

        return bisect.bisect_left(state.request.block_hashes, True, key=is_missing)

    def note_admission(self, state: RequestState) -> None:
        tokens = state.request.num_tokens
        self._margin.note_admission(-((state.local_tokens - tokens) // self._block_tokens))
        self._margin.note_taken(tokens / self._block_tokens)

    def covers(self, state: RequestState) -> bool:
        """Whether the request's blocks would be written back, if vLLM kept them from now on."""
        # Another engine waits for a prefill's blocks. And a worker can vouch for an adapter's
        # files only while its request runs.
        return (
            self._has_slack()
            and state.options.role != "prefill"
            and state.keys.adapter_files is None
        )

    def can_defer_stores(self, state: RequestState) -> bool:
        """Whether storing the request now would mostly bring back what the pool has dropped."""
        if not (state.drops_duplicates and state.stored_blocks and state.outcome):
            return False
        if state.options.retain_s:
            return False
        cached = state.outcome.local + state.outcome.loaded
        dropped = cached - state.stored_blocks[0] * self._block_tokens
        return dropped > state.request.num_prompt_tokens - cached and self.covers(state)

    def add(self, state: RequestState, blocks: int) -> None:
        """Notes that vLLM has the final KV of the request's first `blocks`."""
        chain = state.keys.chains[0]
        pages = state.block_tables[0][: min(blocks, len(chain))]
        if (run := self._prompts.add(chain.keys(0, len(pages)), pages)) is not None:
            self._unreported[run] = state.last_store_id

    def forget(self) -> None:
        """Call it when vLLM's own cache is reset, or its keys lose their meaning."""
        self._prompts, self._must_reset = CachedPrompts(self._pool), self._has_reported
        for waiting in (self._unreported, self._expiring, self._asked, self._missing):
            waiting.clear()

    # What happens in each step.

    def find_expiring(self, step_tokens: int) -> None:
        """Call it once vLLM has allocated the pages of a step."""
        self._margin.note_taken(step_tokens / self._block_tokens)
        if not self._has_slack():
            self._expiring += self._prompts.take_all()
        elif self._margin.take_scan():
            self._expiring += self._prompts.take_expiring(self._margin.pages)
        self._exchange()

    def plan(self, pages_needed: Callable[[], int]) -> list[Store]:
        """Plans the write-backs that leave `pages_needed()` pages free for vLLM's requests."""
        stores: list[Store] = []
        reserved = pages_needed() if self._missing else 0
        while self._missing:
            (last, start), hit = self._missing[0]
            pages = last.cached_pages()[hit:]
            idle = sum(page.ref_cnt == 0 for page in pages)
            page_ids = [page.block_id for page in pages]
            fits = idle <= self._pool.get_num_free_blocks() - reserved
            fits &= self._pins.count_fitting(page_ids) == len(pages)
            if self._copies and not fits:
                break
            self._missing.popleft()
            if pages and fits:
                keys = self._part.namespace.digest + last.prompt_keys()
                parent = keys[hit * KEY_BYTES : (hit + 1) * KEY_BYTES]
                keys = keys[(hit + 1) * KEY_BYTES : (hit + 1 + len(pages)) * KEY_BYTES]
                stores.append(Store(next(self._ids), parent, keys, page_ids, is_write_back=True))
                expiring = [page for page in pages[max(0, start - hit) :] if page.ref_cnt == 0]
                self._copies[stores[-1].id] = _Copy(
                    page_ids, expiring[::-1], len(self._part.shards)
                )
                self._pins.pin(page_ids)
        return stores

    def apply(self, report: StepReport) -> int:
        """Unpins the pages of each write-back that has ended. Returns the tokens stored."""
        ended = []
        for store_id, ranks in sorted(report.write_backs_done.items()):
            copy = self._copies[store_id]
            copy.ranks_left -= ranks
            copy.is_complete &= store_id not in report.incomplete_write_backs
            if copy.ranks_left == 0:
                ended.append(self._copies.pop(store_id))
        tokens = sum(len(copy.pages) for copy in ended if copy.is_complete) * self._block_tokens
        self._unpin(ended)
        self._exchange()
        return tokens

    def has_work(self) -> bool:
        """Whether the engine must keep stepping even without requests."""
        if self._copies or self._missing:
            return True
        has_news = bool(self._unreported or self._expiring or self._must_reset)
        if self._call is None:
            return has_news
        return (has_news or bool(self._asked)) and time.monotonic() < self._called_at + _AWAKE_S

    def holds_pages(self) -> bool:
        return any(copy.pages for copy in self._copies.values())

    def will_free_pages(self) -> bool:
        return self._pins.is_last_holder()

    def release_pages(self) -> None:
        """Unpins without waiting for reports. Every rank's copies must have ended."""
        self._unpin(list(self._copies.values()))

    def _has_slack(self) -> bool:
        """Whether a page that is freed now stays cached for long enough to be written back."""
        return bool(self._pool.get_num_free_blocks() > self._margin.pages)

    def _unpin(self, copies: list[_Copy]) -> None:
        expiring = dict[int, Any]()
        for copy in copies:
            self._pins.unpin(copy.pages)
            expiring |= {page.block_id: page for page in copy.expiring_pages}
            copy.pages, copy.expiring_pages = [], []
        # A freed page goes to the back of the queue, where it would outlast newer prompts.
        if idle := [page for page in expiring.values() if page.ref_cnt == 0]:
            free_queue.move_forward(self._pool, idle, self._prompts.last_pages, self._margin.pages)

    def _exchange(self) -> None:
        """Takes the daemon's answer, and makes the next call. Calls take turns, to keep order."""
        if self._call is not None:
            self._collect_answer(self._call)
        if self._call is None and (self._unreported or self._expiring or self._must_reset):
            self._send()
        if not (self._expiring or self._asked or self._missing or self._copies):
            self._margin.end_burst()

    def _collect_answer(self, call: _native.PendingDuplicates) -> None:
        try:
            if (answer := call.wait(0)) is None:
                return
        except _native.DaemonError:
            answer = [], False
        hits, was_cleared = answer
        # There are no hits after an error, and no prompts after `forget`.
        for prompt, hit in zip(self._asked, hits, strict=False):
            stop = prompt.last.stop
            if 0 < stop - hit <= _MISSING_TO_EXPIRING_MAX * (stop - prompt.start):
                self._missing.append((prompt, hit))
        self._call, self._asked = None, []
        if was_cleared:
            self.forget()

    def _send(self) -> None:
        cached: list[Run] = []
        keys = 0

        def has_room() -> bool:
            return keys < _KEYS_IN_A_CALL and len(cached) + len(self._asked) < _PROMPTS_IN_A_CALL

        while self._expiring and has_room():
            self._asked.append(self._expiring.popleft())
            keys += self._asked[-1].last.stop
        for run, store_id in list(self._unreported.items()):
            if not self._prompts.is_current(run):
                del self._unreported[run]
            elif has_room() and (store_id is None or not self._is_storing(store_id)):
                del self._unreported[run]
                cached.append(run)
                keys += run.stop
        if cached or self._asked or self._must_reset:
            self._call = self._client.duplicates(
                self._must_reset,
                [run.prompt_keys() for run in cached],
                [(last.prompt_keys(), last.stop - start) for last, start in self._asked],
            )
            self._has_reported = bool(cached) or (self._has_reported and not self._must_reset)
            self._called_at, self._must_reset = time.monotonic(), False
