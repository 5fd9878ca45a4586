"""Sends lookups to the daemon, and keeps a slow or absent one from holding up the scheduler."""

import enum
import time
from collections.abc import Sequence

from kvcache_connector import _native
from kvcache_connector.client.log import logger, warn_once
from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.scheduler.request import Hit, RequestState
from kvcache_connector.vllm.scheduler.stats import Stats
from kvcache_connector.vllm.settings import FIRST_ATTACH_TIMEOUT_S, INLINE_WAIT_S

# This is a little more than the daemon gives the remote tier.
_REMOTE_TIMEOUT_MS = 1600
_ERRORS_LOGGED_PER_OUTAGE = 8


class NoAnswer(enum.Enum):
    PENDING = enum.auto()
    FAILED = enum.auto()


class LookupClient:
    def __init__(
        self, client: _native.Client, parts: Sequence[Part], timeout_ms: int, stats: Stats
    ) -> None:
        self._client, self._timeout_ms, self._stats = client, timeout_ms, stats
        self._windows = [part.kind.window_tokens for part in parts]
        self._namespaces = [part.namespace.to_native() for part in parts]
        self._is_one_chain = len(parts) == 1 and not parts[0].kind.is_sparse
        self._overdue: _native.Match | None = None
        self._errors: set[str] = set()
        """The errors that have been logged since the daemon last answered."""
        try:
            client.check_attached(FIRST_ATTACH_TIMEOUT_S)
        except _native.DaemonError as error:
            self._note_failure(error)

    @property
    def is_reachable(self) -> bool:
        return not self._errors

    def send(self, state: RequestState, resumes: bool, engine_blocks: int | None) -> _native.Match:
        """`resumes` marks a poll for more of the same prompt, which is not counted as a lookup."""
        is_repeat, (may_store, role) = state.looked_up_at > 0, state.options
        self._stats.add(lookups=not resumes)
        return self._client.search(
            list(zip(state.keys.chains, self._windows, strict=True)),
            self._namespaces,
            # vLLM computes the last token, so a window or a state must end before it.
            state.request.num_tokens - (not self._is_one_chain),
            is_repeat,
            # A decode engine should never compute a prompt, however slow the remote tier is.
            prefill_tokens_per_second=0 if role == "decode" else self._stats.prefill_rate,
            publish=role == "prefill" and may_store and not is_repeat,
            resumes=resumes,
            engine_blocks=engine_blocks,
        )

    def poll(self, lookup: _native.Match, sent_at: float) -> Hit | NoAnswer:
        timeout = max(0.0, sent_at + INLINE_WAIT_S - time.monotonic())
        try:
            answer = lookup.wait(0 if self.is_stalled() else timeout)
        except _native.DaemonError as error:
            self._stats.add(failed_lookups=1)
            self._note_failure(error)
            return NoAnswer.FAILED
        if answer is None:
            return NoAnswer.PENDING
        if self._errors:
            logger.info("kvcache: attached to the daemon; caching is on")
            self._errors.clear()
        return Hit(*answer)

    def gives_up_on(self, state: RequestState) -> bool:
        """Whether the request's unanswered lookup now counts as a miss."""
        lookup, timeout_ms = state.lookup, self._timeout_ms
        if lookup is not None and (state.prefill_progress or lookup.so_far()):
            timeout_ms += _REMOTE_TIMEOUT_MS  # The daemon is alive, and asks the remote tier.
        if not self.is_stalled():
            if (time.monotonic() - state.looked_up_at) * 1e3 < timeout_ms:
                return False
            warn_once(f"a lookup took over {timeout_ms} ms, and counts as a miss")
            self._overdue = lookup
        self._stats.add(failed_lookups=1)
        return True

    def is_stalled(self) -> bool:
        """Whether a lookup that timed out is still unanswered. Until it is, no request waits."""
        try:
            if self._overdue is not None and self._overdue.wait(0) is None:
                return True
        except _native.DaemonError as error:
            self._note_failure(error)
        self._overdue = None
        return False

    def _note_failure(self, error: Exception) -> None:
        """The cause can change during an outage, as when a daemon of the wrong version starts."""
        if str(error) not in self._errors and len(self._errors) < _ERRORS_LOGGED_PER_OUTAGE:
            logger.warning("kvcache: %s; serving uncached until a daemon answers", error)
            self._errors.add(str(error))
