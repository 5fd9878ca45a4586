"""Plans loads, and lets requests that share a prefix wait for one load of it."""

import time
from typing import Any

from kvcache_connector.jobs import Load
from kvcache_connector.tracked import Tracked

_FOLLOW_S = 5.0


class Loads:
    def __init__(self, engine_caches_prefixes: bool) -> None:
        self._merge = engine_caches_prefixes
        self._planned: list[Load] = []
        # By the first key of the load: a follower's local hit ends where its leader's did.
        self._leaders: dict[bytes, Tracked] = {}

    def should_follow(self, tracked: Tracked, block: int) -> bool:
        """Whether to wait, since `block` is on its way into vLLM's own cache."""
        if not self._leaders or tracked.key(block) not in self._leaders:
            return False
        if tracked.follow_until is None:
            tracked.follow_until = time.monotonic() + _FOLLOW_S
        return time.monotonic() < tracked.follow_until

    def start(self, tracked: Tracked, pages: list[Any]) -> None:
        blocks = tracked.loading = tracked.offered
        keys = tracked.chain.keys(blocks.start, blocks.stop)
        page_ids = [page.block_id for page in pages[blocks.start : blocks.stop]]
        self._planned.append(Load(tracked.request.request_id, keys, page_ids))
        if self._merge:
            self._leaders.setdefault(tracked.key(blocks.start), tracked)

    def release_followers(self, tracked: Tracked) -> None:
        if tracked.loading is not None:
            key = tracked.key(tracked.loading.start)
            if self._leaders.get(key) is tracked:
                del self._leaders[key]

    def take_planned(self) -> list[Load]:
        planned, self._planned = self._planned, []
        return planned
