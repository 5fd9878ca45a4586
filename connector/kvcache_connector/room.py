"""Keeps loads from deadlocking an engine that does not reserve room for them to finish.

Such an engine cannot preempt a request that holds loaded pages, and admits in order: it stops at
the first request that does not fit. So the loads, and any one request before them, must fit.
"""

from kvcache_connector.tracked import Tracked


class Room:
    def __init__(self, pool_pages: int, block_tokens: int, draft_tokens: int) -> None:
        self._pages = pool_pages - 1  # One is the null page.
        self._block_tokens = block_tokens
        self._draft_tokens = draft_tokens
        self._queue: dict[Tracked, None] = {}

    def join(self, tracked: Tracked) -> None:
        self._queue.setdefault(tracked)

    def leave(self, tracked: Tracked) -> None:
        self._queue.pop(tracked, None)

    def allows_load(self, tracked: Tracked) -> bool:
        loads = largest_before = 0
        is_before = True
        for other in self._queue:
            if other is tracked:
                is_before = False
            elif other.loading is not None:
                loads += self._need(other)
            elif is_before:
                largest_before = max(largest_before, self._need(other))
        others = loads + largest_before
        return others == 0 or others + self._need(tracked) <= self._pages

    def _need(self, tracked: Tracked) -> int:
        return int(tracked.request.num_tokens + self._draft_tokens) // self._block_tokens + 1
