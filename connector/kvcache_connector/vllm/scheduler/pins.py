"""Keeps vLLM from reusing a page that a store reads, even after a preemption or an abort."""

from collections import Counter
from collections.abc import Sequence

from vllm.v1.core.block_pool import BlockPool


class PinnedPages:
    def __init__(self, pool: BlockPool, limit: int) -> None:
        self._pool = pool
        self._limit = limit
        self._counts: Counter[int] = Counter()

    def count_fitting(self, pages: Sequence[int]) -> int:
        """How many leading `pages` can be pinned within the limit."""
        spare = self._limit - len(self._counts)
        if len(pages) > spare:
            for index, page in enumerate(pages):
                spare -= page not in self._counts
                if spare < 0:
                    return index
        return len(pages)

    def pin(self, pages: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[page] for page in pages if page not in self._counts])
        self._counts.update(pages)

    def unpin(self, pages: Sequence[int]) -> None:
        self._counts.subtract(pages)
        # vLLM evicts in the order of freeing, and a prompt's tail should be evicted first.
        released = [page for page in reversed(pages) if self._counts[page] == 0]
        for page in released:
            del self._counts[page]
        self._pool.free_blocks([self._pool.blocks[page] for page in released])

    def is_last_holder(self) -> bool:
        """Whether the end of a store will give vLLM a free page."""
        return any(self._pool.blocks[page].ref_cnt == 1 for page in self._counts)
