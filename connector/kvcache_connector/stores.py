"""Plans stores, and holds their pages until every rank has reported."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kvcache_connector import states
from kvcache_connector.jobs import Store
from kvcache_connector.messages import StoreReport
from kvcache_connector.parts import Part
from kvcache_connector.pins import Pins
from kvcache_connector.tracked import Tracked

_ATTEMPTS = 3


@dataclass
class InFlight:
    owner: Tracked
    part: int
    blocks: range
    attempt: int
    pages: list[int]
    ranks_left: int
    is_whole: bool = True


class Stores:
    def __init__(self, parts: Sequence[Part], pins: Pins, speculates: bool) -> None:
        self._parts = parts
        self._pins = pins
        self._speculates = speculates
        self._ids = itertools.count()
        self._planned: list[Store] = []
        self._in_flight: dict[int, InFlight] = {}

    def any_in_flight(self) -> bool:
        return bool(self._in_flight)

    def holds_pages(self) -> bool:
        return any(store.pages for store in self._in_flight.values())

    def release_pages(self) -> None:
        """Only once every rank's copies have ended."""
        for store in self._in_flight.values():
            self._pins.unpin(store.pages)
            store.pages = []

    def will_free_pages(self) -> bool:
        return self._pins.is_last_holder()

    def plan(
        self, tracked: Tracked, index: int, step: range, offers: states.Offers, final_tokens: int
    ) -> None:
        """Of one part. What does not fit under the limit on pins waits for a later step."""
        stored, part = tracked.stored_blocks, self._parts[index]
        if stored is None or tracked.store_attempts[index] >= _ATTEMPTS:
            return
        size, width = part.kind.block_tokens, len(part.groups)
        if part.kind.is_recurrent:
            if self._speculates:
                # Past the prompt a step's bounds count drafts, which may be rejected.
                final_tokens = min(final_tokens, tracked.request.num_prompt_tokens)
            after = stored[index] * size
            runs = states.worth_storing(tracked, part, step, offers, after, final_tokens)
        else:
            runs = [tracked.held_pages(part.groups, stored[index], final_tokens // size)]
        for start, pages in runs:
            del pages[self._pins.fitting(pages) // width * width :]
            if not pages:
                return
            self._pins.pin(pages)
            tracked.hash_new_tokens()
            stop = stored[index] = start + len(pages) // width
            store = tracked.last_store = next(self._ids)
            attempt, chain = tracked.store_attempts[index], tracked.chains[index]
            self._in_flight[store] = InFlight(
                tracked, index, range(start, stop), attempt, pages, len(part.shards)
            )
            parent = (
                self._anchor(tracked, part, stop) if part.kind.is_sparse else chain.parent(start)
            )
            keys = chain.keys(start, stop)
            self._planned.append(Store(store, parent, keys, pages, index, tracked.adapter_files))

    def _anchor(self, tracked: Tracked, part: Part, stop: int) -> bytes:
        """The block of full attention that sparse blocks are of no use without, if there is one."""
        first, stored = self._parts[0].kind, tracked.stored_blocks
        blocks = min(
            stop * part.kind.block_tokens // first.block_tokens, stored[0] if stored else 0
        )
        return part.namespace.digest if first.is_sparse or blocks == 0 else tracked.key(blocks - 1)

    def take_planned(self) -> list[Store]:
        planned, self._planned = self._planned, []
        return planned

    def free_together(self, tracked: Tracked, page_ids: list[int]) -> None:
        """Holds a finished request's pages for as long as its last store holds some.

        Its head would otherwise be freed before its tail, and so be evicted before it.
        """
        store = self._in_flight.get(-1 if tracked.last_store is None else tracked.last_store)
        if store is not None and self._pins.fitting(page_ids) == len(page_ids):
            kept = set(page_ids)
            pages = [*page_ids, *(page for page in store.pages if page not in kept)]
            self._pins.pin(pages)
            self._pins.unpin(store.pages)
            store.pages = pages

    def settle(self, report: StoreReport) -> list[InFlight]:
        """Returns those that have ended."""
        ended = []
        for store_id, ranks in sorted(report.ranks_done.items()):
            store = self._in_flight[store_id]
            owner = store.owner
            if store_id in report.incomplete and store.attempt == owner.store_attempts[store.part]:
                # The daemon may have lost the prefix. It skips the blocks that it still has.
                owner.store_again(store.part)
                owner.store_attempts[store.part] += 1
            store.ranks_left -= ranks
            store.is_whole &= store_id not in report.incomplete
            if store.ranks_left == 0:
                self._pins.unpin(self._in_flight.pop(store_id).pages)
                ended.append(store)
        return ended
