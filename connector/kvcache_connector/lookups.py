"""Asks the daemon what it has, without ever holding up the scheduler for long."""

import time

from kvcache_connector import _native
from kvcache_connector.log import logger, warn_once
from kvcache_connector.tracked import Tracked

_FIRST_ATTACH_S = 1.0
# An answer takes about a tenth of this, and waiting for it saves the request a whole step.
_INLINE_WAIT_S = 0.002
# Half the time for which the daemon keeps a hit.
_FRESH_S = 0.5


class Lookups:
    def __init__(self, client: _native.Client, timeout_ms: int) -> None:
        self._client = client
        self._timeout_ms = timeout_ms
        self._reachable = True
        try:
            client.check_attached(_FIRST_ATTACH_S)
        except _native.DaemonError as error:
            self._note_failure(error)

    def ask(self, tracked: Tracked) -> None:
        """This also refreshes the daemon's copy, so it is worth doing for a local hit too."""
        tracked.hash_new_tokens()
        tracked.asked_at, tracked.asked_blocks = time.monotonic(), len(tracked.chain)
        if tracked.asked_blocks == 0:
            tracked.stored_blocks = 0 if self._reachable else None
        else:
            tracked.pending_lookup = self._client.lookup(tracked.chain, tracked.asked_blocks)

    def hit_blocks(self, tracked: Tracked) -> int | None:
        """The leading blocks that the daemon has, or None to be asked again."""
        tracked.hash_new_tokens()
        stale = time.monotonic() - tracked.asked_at > _FRESH_S
        if not tracked.deferred and (stale or tracked.asked_blocks < len(tracked.chain)):
            self.ask(tracked)
        # Deferring a request that waits for room would let those behind it take the room.
        if self.collect(tracked) or tracked.waiting_for_room:
            tracked.deferred, tracked.waiting_for_room = False, True
            return tracked.hit_blocks
        tracked.deferred = (time.monotonic() - tracked.asked_at) * 1e3 < self._timeout_ms
        if tracked.deferred:
            return None
        warn_once(f"a lookup took over {self._timeout_ms} ms, and counts as a miss")
        tracked.hit_blocks, tracked.waiting_for_room = 0, True
        return 0

    def collect(self, tracked: Tracked) -> bool:
        """Takes in the answer, if there is one."""
        if tracked.pending_lookup is None:
            return True
        patience = max(0.0, tracked.asked_at + _INLINE_WAIT_S - time.monotonic())
        try:
            if (blocks := tracked.pending_lookup.wait(patience)) is None:
                return False
            tracked.hit_blocks = tracked.stored_blocks = blocks
            if not self._reachable:
                logger.info("kvcache: attached to the daemon; caching is on")
                self._reachable = True
        except _native.DaemonError as error:
            tracked.hit_blocks, tracked.stored_blocks = 0, None
            self._note_failure(error)
        tracked.pending_lookup = None
        return True

    def _note_failure(self, error: Exception) -> None:
        if self._reachable:
            logger.warning("kvcache: %s; serving uncached until a daemon answers", error)
        self._reachable = False
