"""Asks the daemon what it has, without ever holding up the scheduler for long."""

import time
from collections.abc import Sequence

from kvcache_connector import _native
from kvcache_connector.log import logger, warn_once
from kvcache_connector.parts import Part
from kvcache_connector.settings import Settings
from kvcache_connector.tally import Tally
from kvcache_connector.tracked import Tracked

_FIRST_ATTACH_S = 1.0
# An answer takes about a tenth of this, and waiting for it saves the request a whole step.
_INLINE_WAIT_S = 0.002
# Half the time for which the daemon keeps a hit.
_FRESH_S = 0.5
# A little more than the daemon gives the remote tier.
_REMOTE_WAIT_MS = 1600
_PREFILL_POLL_S = 0.005


class Lookups:
    def __init__(
        self, client: _native.Client, parts: Sequence[Part], settings: Settings, tally: Tally
    ) -> None:
        self._client = client
        self._kinds = [part.kind for part in parts]
        self._namespaces = [_native.Namespace(*part.namespace) for part in parts]
        self._is_one_chain = len(parts) == 1 and not parts[0].kind.is_sparse
        self._settings = settings
        self._tally = tally
        self._reachable = True
        self._overdue: _native.Match | None = None
        try:
            client.check_attached(_FIRST_ATTACH_S)
        except _native.DaemonError as error:
            self._note_failure(error)

    def ask(self, tracked: Tracked, resumes: bool = False) -> None:
        """This also refreshes the daemon's copy, so it is worth doing for a local hit too."""
        tracked.hash_new_tokens()
        repeated, phase = tracked.asked_at > 0, tracked.wishes.phase
        tracked.asked_at, tracked.asked_blocks = time.monotonic(), len(tracked.chains[0])
        if not any(tracked.chains):
            tracked.stored_blocks = [0] * len(self._kinds) if self._reachable else None
            return
        self._tally.add(lookups=not resumes)
        tracked.pending_lookup = self._client.search(
            list(zip(tracked.chains, (kind.reach for kind in self._kinds), strict=True)),
            self._namespaces,
            # The last token is computed, which a window or a state must allow for.
            tracked.request.num_tokens - (not self._is_one_chain),
            repeated,
            # A decoder is there so as not to compute prompts, however slow the store.
            prefill_tokens_per_second=0 if phase == "decode" else self._tally.prefill_rate,
            publish=phase == "prefill" and tracked.wishes.store and not repeated,
            resumes=resumes,
        )

    def hit_tokens(self, tracked: Tracked, limit: int) -> int | None:
        """The leading tokens that the daemon can serve, or None to be asked again."""
        tracked.hash_new_tokens()
        stale = time.monotonic() - tracked.asked_at > _FRESH_S
        if not tracked.deferred and (stale or tracked.asked_blocks < len(tracked.chains[0])):
            self.ask(tracked)
        # Deferring a request that waits for room would let those behind it take the room.
        if self.collect(tracked) or tracked.waiting_for_room:
            tracked.deferred = self._awaits_prefill(tracked, limit)
            tracked.waiting_for_room = not tracked.deferred
            return None if tracked.deferred else tracked.hit_tokens
        pending, timeout_ms = tracked.pending_lookup, self._settings.lookup_timeout_ms
        if pending is not None and (tracked.prefill_seen or pending.so_far()):
            timeout_ms += _REMOTE_WAIT_MS
        if self._is_stalled():
            tracked.deferred = False
        elif (time.monotonic() - tracked.asked_at) * 1e3 < timeout_ms:
            tracked.deferred = True
            return None
        else:
            warn_once(f"a lookup took over {timeout_ms} ms, and counts as a miss")
            tracked.deferred, self._overdue = False, pending
        self._tally.add(failed_lookups=1)
        tracked.hit_tokens, tracked.waiting_for_room = 0, True
        return 0

    def _awaits_prefill(self, tracked: Tracked, limit: int) -> bool:
        """Whether more of the prompt may be on its way from the engine that computed it."""
        is_first_wait = not tracked.waiting_for_room and tracked.first_hits is None
        if tracked.wishes.phase != "decode" or not is_first_wait or not self._reachable:
            return False
        if tracked.hit_tokens >= limit:
            return False
        now, hit = time.monotonic(), max(tracked.hit_tokens, tracked.shared_tokens)
        if tracked.prefill_seen is None or hit > tracked.prefill_seen[0]:
            tracked.prefill_seen = hit, now
        if (now - tracked.prefill_seen[1]) * 1e3 > self._settings.prefill_wait_ms:
            warn_once("a prompt did not arrive within prefill_wait_ms, so its rest is computed")
            return False
        if now - tracked.asked_at > _PREFILL_POLL_S:
            self.ask(tracked, resumes=True)
        return True

    def collect(self, tracked: Tracked) -> bool:
        """Takes in the answer, if there is one."""
        if tracked.pending_lookup is None:
            return True
        patience = max(0.0, tracked.asked_at + _INLINE_WAIT_S - time.monotonic())
        try:
            answer = tracked.pending_lookup.wait(0 if self._is_stalled() else patience)
            if answer is None:
                if tracked.stored_blocks is None and (near := tracked.pending_lookup.so_far()):
                    self._take(tracked, near)  # Stores need not wait for the remote tier.
                return False
            self._take(tracked, answer)
            if not self._reachable:
                logger.info("kvcache: attached to the daemon; caching is on")
                self._reachable = True
        except _native.DaemonError as error:
            tracked.hit_tokens, tracked.shared_tokens, tracked.stored_blocks = 0, 0, None
            self._tally.add(failed_lookups=1)
            self._note_failure(error)
        tracked.pending_lookup = None
        return True

    def conclude(self, tracked: Tracked) -> None:
        """A request can end before its answer comes. The daemon then skips what it has."""
        if not self.collect(tracked) and tracked.stored_blocks is None and not self._is_stalled():
            tracked.stored_blocks = [0] * len(self._kinds)

    def _take(self, tracked: Tracked, answer: tuple[int, list[int]]) -> None:
        tracked.hit_tokens, tracked.stored_blocks = answer
        tracked.shared_tokens = tracked.stored_blocks[0] * self._kinds[0].block_tokens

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
