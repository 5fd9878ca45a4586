"""Plans stores, and keeps their pages pinned until every rank has reported."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool

from kvcache_connector.client.jobs import Store
from kvcache_connector.client.parts import Part, anchor_of
from kvcache_connector.vllm.messages import StepReport
from kvcache_connector.vllm.scheduler import recurrent_states
from kvcache_connector.vllm.scheduler.pins import PinnedPages
from kvcache_connector.vllm.scheduler.request import RequestState

_ATTEMPTS_MAX = 3


@dataclass
class PendingStore:
    id: int
    owner: RequestState
    part: int
    blocks: range
    attempt: int
    pages: list[int]
    ranks_left: int
    is_complete: bool = True
    """No rank so far has missed a block."""


class ReportedStores(NamedTuple):
    failed: list[PendingStore]
    """A rank has just missed some of their blocks. Other ranks may still be copying."""
    ended: list[PendingStore]
    """Their last rank has just reported."""


class StorePlanner:
    def __init__(self, config: VllmConfig, parts: Sequence[Part], pool: BlockPool) -> None:
        self._parts = parts
        step_tokens = config.scheduler_config.max_num_batched_tokens
        # Each host's parts have the same pages.
        widths = {part.kind: part.pages_per_block for part in parts}
        step_pages = sum((step_tokens // kind.block_tokens + 1) * widths[kind] for kind in widths)
        self._pins = PinnedPages(pool, limit=max(len(pool.blocks) // 2, 2 * step_pages))
        self._speculates = config.speculative_config is not None
        self._ids = itertools.count()
        self._planned: list[Store] = []
        self._in_flight: dict[int, PendingStore] = {}

    def plan(
        self,
        state: RequestState,
        index: int,
        first_block: int,
        final_tokens: int,
        step: range,
        checkpoints: recurrent_states.Checkpoints,
    ) -> list[PendingStore]:
        """Plans the stores of one part, from `first_block` as far as the tokens with final KV.

        Blocks that would exceed the limit on pinned pages are left for a later step.
        """
        part, attempt, keys = self._parts[index], state.store_retries[index], state.keys
        if attempt >= _ATTEMPTS_MAX:
            return []
        size, width = part.kind.block_tokens, part.pages_per_block
        if part.kind.is_recurrent:
            if self._speculates:
                # Past the prompt, a step's bounds include drafts that may be rejected.
                final_tokens = min(final_tokens, state.request.num_prompt_tokens)
            runs = recurrent_states.worth_storing(
                state, part, step, checkpoints, first_block * size, final_tokens
            )
        else:
            runs = [state.held_pages(part, first_block, final_tokens // size)]
        stores = []
        for start, pages in runs:
            del pages[self._pins.count_fitting(pages) // width * width :]
            if not pages:
                break
            self._pins.pin(pages)
            keys.hash_new_tokens()
            stop, chain, store_id = start + len(pages) // width, keys.chains[index], next(self._ids)
            parent = self._anchor(state, part, stop) if part.kind.is_sparse else chain.parent(start)
            job = Store(store_id, parent, chain.keys(start, stop), pages, index, keys.adapter_files)
            self._planned.append(job)
            self._in_flight[store_id] = PendingStore(
                store_id, state, index, range(start, stop), attempt, pages, len(part.shards)
            )
            stores.append(self._in_flight[store_id])
        return stores

    def _anchor(self, state: RequestState, part: Part, stop: int) -> bytes:
        """The parent of sparse blocks: the full-attention block without which they are useless."""
        anchor, stored = anchor_of(self._parts, part), state.stored_blocks
        if anchor is None or not stored:
            return part.namespace.digest
        covered = stop * part.kind.block_tokens // self._parts[anchor].kind.block_tokens
        blocks = min(covered, stored[anchor])
        return state.keys.chains[anchor].parent(blocks) if blocks else part.namespace.digest

    def take_planned(self) -> list[Store]:
        planned, self._planned = self._planned, []
        return planned

    def free_with_last_store(self, state: RequestState, pages: list[int]) -> None:
        """Keeps all of a finished request's pages pinned until its last store ends.

        vLLM evicts in the order of freeing, so it would otherwise evict the head before the tail.
        """
        store = None if state.last_store_id is None else self._in_flight.get(state.last_store_id)
        if store is not None and self._pins.count_fitting(pages) == len(pages):
            own = set(pages)
            pinned = [*pages, *(page for page in store.pages if page not in own)]
            self._pins.pin(pinned)
            self._pins.unpin(store.pages)
            store.pages = pinned

    def apply(self, report: StepReport) -> ReportedStores:
        """Unpins the pages of each store that has ended."""
        reported = ReportedStores([], [])
        for store_id, ranks in sorted(report.ranks_done.items()):
            store = self._in_flight[store_id]
            if store_id in report.incomplete:
                store.is_complete = False
                reported.failed.append(store)
            store.ranks_left -= ranks
            if store.ranks_left == 0:
                self._pins.unpin(self._in_flight.pop(store_id).pages)
                reported.ended.append(store)
        return reported

    def is_in_flight(self, store_id: int) -> bool:
        return store_id in self._in_flight

    def any_in_flight(self) -> bool:
        return bool(self._in_flight)

    def holds_pages(self) -> bool:
        return any(store.pages for store in self._in_flight.values())

    def will_free_pages(self) -> bool:
        return self._pins.is_last_holder()

    def release_pages(self) -> None:
        """Unpins without waiting for reports. Every rank's copies must have ended."""
        for store in self._in_flight.values():
            self._pins.unpin(store.pages)
            store.pages = []
