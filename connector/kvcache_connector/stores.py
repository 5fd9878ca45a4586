"""Plans stores, and holds their pages until every rank has reported."""

import itertools
from dataclasses import dataclass
from typing import Any

from kvcache_connector.jobs import Store
from kvcache_connector.messages import StoreReport
from kvcache_connector.pins import Pins
from kvcache_connector.tracked import Tracked

_ATTEMPTS = 3


@dataclass
class _InFlight:
    owner: Tracked
    attempt: int
    pages: list[int]
    ranks_left: int


class Stores:
    def __init__(self, pins: Pins, ranks: int) -> None:
        self._pins = pins
        self._ranks = ranks
        self._ids = itertools.count()
        self._in_flight: dict[int, _InFlight] = {}

    def any_in_flight(self) -> bool:
        return bool(self._in_flight)

    def will_free_pages(self) -> bool:
        return self._pins.is_last_holder()

    def plan(self, tracked: Tracked, pages: list[Any], computed_blocks: int) -> Store | None:
        """What does not fit under the limit on pins waits for a later step."""
        start = tracked.stored_blocks
        if start is None or tracked.store_attempt >= _ATTEMPTS:
            return None
        page_ids = [page.block_id for page in pages[start:computed_blocks]]
        del page_ids[self._pins.fitting(page_ids) :]
        if not page_ids:
            return None
        self._pins.pin(page_ids)
        tracked.hash_new_tokens()
        stop = tracked.stored_blocks = start + len(page_ids)
        store = tracked.last_store = next(self._ids)
        self._in_flight[store] = _InFlight(tracked, tracked.store_attempt, page_ids, self._ranks)
        return Store(store, tracked.chain.parent(start), tracked.chain.keys(start, stop), page_ids)

    def free_together(self, tracked: Tracked, page_ids: list[int]) -> None:
        """Holds all of a finished request's pages for as long as its last store holds some.

        Its head would otherwise be freed before its tail, and so be evicted before it.
        """
        store = self._in_flight.get(-1 if tracked.last_store is None else tracked.last_store)
        if store is not None and self._pins.fitting(page_ids) == len(page_ids):
            kept = set(page_ids)
            pages = [*page_ids, *(page for page in store.pages if page not in kept)]
            self._pins.pin(pages)
            self._pins.unpin(store.pages)
            store.pages = pages

    def settle(self, report: StoreReport) -> None:
        for store_id, ranks in sorted(report.ranks_done.items()):
            store = self._in_flight[store_id]
            owner = store.owner
            if store_id in report.incomplete and store.attempt == owner.store_attempt:
                # The daemon may have lost the prefix. It skips the blocks that it still has.
                owner.stored_blocks = 0
                owner.store_attempt += 1
            store.ranks_left -= ranks
            if store.ranks_left == 0:
                self._pins.unpin(self._in_flight.pop(store_id).pages)
