"""Plans loads, and lets requests that share a prefix wait for one load of it."""

import time
from collections.abc import Sequence

from vllm.v1.request import RequestStatus

from kvcache_connector.jobs import Load
from kvcache_connector.parts import Part
from kvcache_connector.tracked import Tracked

_FOLLOW_S = 5.0


class Loads:
    def __init__(self, parts: Sequence[Part], engine_caches_prefixes: bool) -> None:
        self._parts = parts
        self._merge = engine_caches_prefixes
        self._planned: list[Load] = []
        # By the first key of the load: a follower's local hit ends where its leader's did.
        self._leaders: dict[bytes, Tracked] = {}

    def should_follow(self, tracked: Tracked) -> bool:
        """Whether to wait, since what follows its local hit is on its way into vLLM's own cache."""
        start = tracked.local_tokens
        if not self._leaders or (leader := self._leaders.get(self._key(tracked, start))) is None:
            return False
        if tracked.followed is not None and tracked.followed[0] == start:
            # A whole load brought it nothing. Waiting again would queue the followers one by one.
            earlier = tracked.followed[1]
            if earlier is not leader and earlier.request.status != RequestStatus.FINISHED_ABORTED:
                return False
        tracked.followed = start, leader
        if tracked.follow_until is None:
            tracked.follow_until = time.monotonic() + _FOLLOW_S
        return time.monotonic() < tracked.follow_until

    def start(self, tracked: Tracked, tokens: int) -> None:
        loading = tracked.loading = range(tracked.local_tokens, tracked.local_tokens + tokens)
        tracked.load_started, tracked.loading_pages = time.monotonic(), []
        for index, part in enumerate(self._parts):
            size = part.kind.block_tokens
            stop = loading.stop // size
            start, pages = tracked.held_pages(part.groups, loading.start // size, stop)
            keys = tracked.chains[index].keys(start, stop)
            request_id, adapter = tracked.request.request_id, tracked.adapter_files
            self._planned.append(Load(request_id, keys, pages, index, adapter))
            tracked.loading_pages += pages
        if self._merge:
            self._leaders.setdefault(self._key(tracked, loading.start), tracked)

    def release_followers(self, tracked: Tracked) -> None:
        if tracked.loading:
            key = self._key(tracked, tracked.loading.start)
            if self._leaders.get(key) is tracked:
                del self._leaders[key]

    def take_planned(self) -> list[Load]:
        planned, self._planned = self._planned, []
        return planned

    def _key(self, tracked: Tracked, token: int) -> bytes:
        return tracked.key(token // self._parts[0].kind.block_tokens)
