"""Asks the daemon what it has, without ever holding up the scheduler for long."""

import time
from collections.abc import Sequence

from kvcache_connector import _native
from kvcache_connector.log import logger, warn_once
from kvcache_connector.parts import Kind
from kvcache_connector.tracked import Tracked

_FIRST_ATTACH_S = 1.0
# An answer takes about a tenth of this, and waiting for it saves the request a whole step.
_INLINE_WAIT_S = 0.002
# Half the time for which the daemon keeps a hit.
_FRESH_S = 0.5


class Lookups:
    def __init__(self, client: _native.Client, kinds: Sequence[Kind], timeout_ms: int) -> None:
        self._client = client
        self._kinds = kinds
        self._is_one_chain = len(kinds) == 1 and not kinds[0].is_sparse
        self._timeout_ms = timeout_ms
        self._reachable = True
        self._overdue: _native.Lookup | _native.Match | None = None
        try:
            client.check_attached(_FIRST_ATTACH_S)
        except _native.DaemonError as error:
            self._note_failure(error)

    def ask(self, tracked: Tracked) -> None:
        """This also refreshes the daemon's copy, so it is worth doing for a local hit too."""
        tracked.hash_new_tokens()
        repeated, first = tracked.asked_at > 0, tracked.chains[0]
        tracked.asked_at, tracked.asked_blocks = time.monotonic(), len(first)
        if not any(tracked.chains):
            tracked.stored_blocks = [0] * len(self._kinds) if self._reachable else None
        elif self._is_one_chain:
            tracked.pending_lookup = self._client.lookup(first, len(first), repeated)
        else:
            parts = list(zip(tracked.chains, (kind.reach for kind in self._kinds), strict=True))
            limit = tracked.request.num_tokens - 1
            tracked.pending_lookup = self._client.match_parts(parts, limit, repeated)

    def hit_tokens(self, tracked: Tracked) -> int | None:
        """The leading tokens that the daemon can serve, or None to be asked again."""
        tracked.hash_new_tokens()
        stale = time.monotonic() - tracked.asked_at > _FRESH_S
        if not tracked.deferred and (stale or tracked.asked_blocks < len(tracked.chains[0])):
            self.ask(tracked)
        # Deferring a request that waits for room would let those behind it take the room.
        if self.collect(tracked) or tracked.waiting_for_room:
            tracked.deferred, tracked.waiting_for_room = False, True
            return tracked.hit_tokens
        if self._is_stalled():
            tracked.deferred = False
        elif (time.monotonic() - tracked.asked_at) * 1e3 < self._timeout_ms:
            tracked.deferred = True
            return None
        else:
            warn_once(f"a lookup took over {self._timeout_ms} ms, and counts as a miss")
            tracked.deferred, self._overdue = False, tracked.pending_lookup
        tracked.hit_tokens, tracked.waiting_for_room = 0, True
        return 0

    def collect(self, tracked: Tracked) -> bool:
        """Takes in the answer, if there is one."""
        if tracked.pending_lookup is None:
            return True
        patience = max(0.0, tracked.asked_at + _INLINE_WAIT_S - time.monotonic())
        try:
            answer = tracked.pending_lookup.wait(0 if self._is_stalled() else patience)
            if answer is None:
                return False
            self._take(tracked, answer)
            if not self._reachable:
                logger.info("kvcache: attached to the daemon; caching is on")
                self._reachable = True
        except _native.DaemonError as error:
            tracked.hit_tokens, tracked.shared_tokens, tracked.stored_blocks = 0, 0, None
            self._note_failure(error)
        tracked.pending_lookup = None
        return True

    def _take(self, tracked: Tracked, answer: int | tuple[int, list[int]]) -> None:
        first = self._kinds[0]
        if isinstance(answer, int):
            answer = answer * first.block_tokens, [answer]
        tracked.hit_tokens, tracked.stored_blocks = answer
        tracked.shared_tokens = tracked.stored_blocks[0] * first.block_tokens

    def _is_stalled(self) -> bool:
        """While one lookup is overdue, no request waits for another."""
        try:
            if self._overdue is not None and self._overdue.wait(0) is None:
                return True
        except _native.DaemonError as error:
            self._note_failure(error)
        self._overdue = None
        return False

    def _note_failure(self, error: Exception) -> None:
        if self._reachable:
            logger.warning("kvcache: %s; serving uncached until a daemon answers", error)
        self._reachable = False
