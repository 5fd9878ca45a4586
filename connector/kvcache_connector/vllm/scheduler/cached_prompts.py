"""Remembers the keys of the prompts in vLLM's own cache, after their requests have ended.

The prompts form a radix tree, so a shared prefix is kept once. vLLM does not say when it reuses a
page. But it gives a page a new hash object each time that it caches something there, so a page
still has what was recorded for as long as it has the very same object.
"""

from __future__ import annotations

import bisect
import operator
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from kvcache_connector.client.jobs import KEY_BYTES
from kvcache_connector.vllm.compat import free_queue

_hash_of = operator.attrgetter("block_hash")


@dataclass(eq=False, repr=False)
class Run:
    """Consecutive blocks of a prompt, from its block `start` on."""

    parent: Run | None
    start: int
    joined_keys: bytes
    pages: list[Any]
    hashes: list[Any]

    @property
    def stop(self) -> int:
        return self.start + len(self.pages)

    def is_cached(self, offset: int) -> bool:
        return self.pages[offset].block_hash is self.hashes[offset]

    def prompt_keys(self) -> bytes:
        return b"".join(run.joined_keys for run in self._from_root())

    def cached_pages(self) -> list[Any]:
        """The pages of the prompt that ends with this run, up to the first that vLLM has reused."""
        pages: list[Any] = []
        for run in self._from_root():
            is_same = list(map(operator.is_, map(_hash_of, run.pages), run.hashes))
            if not all(is_same):
                return pages + run.pages[: is_same.index(False)]
            pages += run.pages
        return pages

    def _from_root(self) -> list[Run]:
        runs = [self]
        while (parent := runs[-1].parent) is not None:
            runs.append(parent)
        return runs[::-1]


class Expiring(NamedTuple):
    """The blocks of a prompt, from `start` to the end of `last`, that vLLM will evict together."""

    last: Run
    start: int


class CachedPrompts:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._by_first_page: WeakValueDictionary[int, Run] = WeakValueDictionary()
        """A run lasts for as long as a prompt that has yet to expire, or a write-back, needs it."""
        self._ends: OrderedDict[int, Run] = OrderedDict()
        """The last run of each prompt that has yet to expire, by its last page, oldest first."""

    @property
    def last_pages(self) -> Container[int]:
        return self._ends

    def is_current(self, run: Run) -> bool:
        """Whether the prompt that ends with `run` has neither expired nor been continued."""
        return self._ends.get(run.pages[-1].block_id) is run

    def add(self, keys: bytes, pages: Sequence[Any]) -> Run | None:
        """Records as many leading blocks as vLLM has cached. Returns their last run."""
        last, start = None, 0
        while start < len(pages) and (known := self._shared_run(last, start, keys, pages)):
            self._drop_end(known)
            last, start = known, known.stop
        hashes = list(map(_hash_of, pages[start:]))
        if None in hashes:
            del hashes[hashes.index(None) :]
        if hashes:
            stop = start + len(hashes)
            own_keys = keys[start * KEY_BYTES : stop * KEY_BYTES]
            last = Run(last, start, own_keys, list(pages[start:stop]), hashes)
            self._by_first_page[pages[start].block_id] = last
        if last is not None:
            self._ends[last.pages[-1].block_id] = last
        return last

    def take_expiring(self, margin: int) -> list[Expiring]:
        """The prompts whose end is among the next `margin` pages to be evicted, or is gone."""
        if not self._ends:
            return []
        pages = []
        for page, run in self._ends.items():
            if not run.is_cached(-1):
                pages.append(page)
            elif run.pages[-1].ref_cnt == 0:
                break
        pages += free_queue.find_in_front(self._pool, self._ends, margin)
        return [self._expire(self._ends[page]) for page in pages if page in self._ends]

    def take_all(self) -> list[Expiring]:
        ends, self._ends = self._ends, OrderedDict()
        return [Expiring(run, 0) for run in ends.values()]

    def _expire(self, last: Run) -> Expiring:
        run = last
        self._drop_end(run)
        while (parent := run.parent) is not None:
            was_freed_with_parent = run.pages[0].next_free_block is parent.pages[-1]
            if run.is_cached(0) and not was_freed_with_parent:
                # A later request has used the prefix, which will expire by itself.
                self._ends.setdefault(parent.pages[-1].block_id, parent)
                break
            self._drop_end(run := parent)
        return Expiring(last, run.start)

    def _drop_end(self, run: Run) -> None:
        if self.is_current(run):
            del self._ends[run.pages[-1].block_id]

    def _shared_run(
        self, parent: Run | None, start: int, keys: bytes, pages: Sequence[Any]
    ) -> Run | None:
        """The run after `parent` with which a prompt goes on, split where the prompt leaves it."""
        run = self._by_first_page.get(pages[start].block_id)
        if run is None or run.parent is not parent:
            return None

        def differs(offset: int) -> bool:
            key = run.joined_keys[offset * KEY_BYTES : (offset + 1) * KEY_BYTES]
            is_same_page = run.pages[offset] is pages[start + offset] and run.is_cached(offset)
            return not (is_same_page and keys.startswith(key, (start + offset) * KEY_BYTES))

        offsets = range(min(len(run.pages), len(pages) - start))
        shared = bisect.bisect_left(offsets, True, key=differs)
        if shared in (0, len(run.pages)):
            return run if shared else None
        # The run's own object keeps the tail, since its children and `_ends` refer to that.
        cut = shared * KEY_BYTES
        head = Run(parent, start, run.joined_keys[:cut], run.pages[:shared], run.hashes[:shared])
        run.parent, run.start, run.joined_keys = head, head.stop, run.joined_keys[cut:]
        del run.pages[:shared], run.hashes[:shared]
        self._by_first_page[head.pages[0].block_id] = head
        if run.is_cached(0):
            self._by_first_page[run.pages[0].block_id] = run
        return head
