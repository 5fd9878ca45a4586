"""Looks prompts up in one daemon, and keeps a slow or absent one from holding up the engine."""

import enum
import time
from collections.abc import Sequence
from typing import NamedTuple

from kvcache_connector import _native
from kvcache_connector.client.log import logger, warn_once
from kvcache_connector.client.parts import Part

INLINE_WAIT_S = 0.002
"""How long a caller blocks for a lookup or a hash. Most end sooner, which saves a step."""
# This is a little more than the daemon gives the remote tier.
_REMOTE_TIMEOUT_MS = 1600
_ERRORS_LOGGED_PER_OUTAGE = 8


class Query(NamedTuple):
    keys: Sequence[_native.KeyChain | bytes]
    """The prompt's keys in each part."""
    max_tokens: int
    is_repeat: bool = False
    """The request has been looked up before, so eviction must not count it again."""
    prefill_tokens_per_second: float = 0.0
    """A tier that would be slower than this is left out."""
    publish: bool = False
    """Another engine waits for the prompt to reach the remote tier."""
    resumes: bool = False
    """It polls the remote tier for more of the same prompt, and is not counted as a lookup."""
    engine_blocks: int | None = None
    """How many leading blocks the engine has itself, if it reports its duplicates."""


class Retention(NamedTuple):
    """A hint that a context will come back within `seconds`, or with zero that it is finished."""

    keys: _native.KeyChain | bytes
    seconds: float
    owner: int


class Explanation(NamedTuple):
    """Where a hit lies, and why it is no longer. The protocol's `Explanation` has these fields."""

    tiers: Sequence[tuple[str, int]] = ()
    seen_tokens: int = 0
    stored_tokens: int = 0
    pool_bytes: int = 0
    cleared: bool = False
    bypassed_tokens: int = 0
    tier_is_down: bool = False
    prefill_tokens_per_second: float = 0.0

    def updated_by(self, later: "Explanation") -> "Explanation":
        """Only a prompt's first lookup knows its past, and where its blocks lay before any read."""
        end = self.tiers[-1][1] if self.tiers else 0
        return self._replace(
            tiers=[*self.tiers, *(run for run in later.tiers if run[1] > end)],
            bypassed_tokens=later.bypassed_tokens,
            tier_is_down=later.tier_is_down,
        )


class Hit(NamedTuple):
    """The daemon's answer to a lookup."""

    tokens: int
    """How many leading tokens all parts can serve."""
    stored_blocks: list[int]
    """For each part, how many leading blocks need no store."""
    drops_duplicates: bool
    """The pool is full, and would soon drop this prompt's blocks while the engine has them too."""
    explanation: Explanation

    @classmethod
    def of(cls, fields: "_native.HitFields") -> "Hit":
        return cls(*fields[:3], Explanation(*fields[3]))


class NoAnswer(enum.Enum):
    PENDING = enum.auto()
    FAILED = enum.auto()


class DaemonLookups:
    def __init__(self, client: _native.Client, parts: Sequence[Part], timeout_ms: int) -> None:
        self._client, self._timeout_ms = client, timeout_ms
        self._windows = [part.kind.window_tokens for part in parts]
        self._chunked = [index for index, part in enumerate(parts) if part.kind.is_chunked]
        self._namespaces = [part.namespace.to_native() for part in parts]
        self._overdue: _native.Match | None = None
        self._errors: set[str] = set()
        """The errors that have been logged since the daemon last answered."""

    def wait_for_daemon(self, timeout: float) -> None:
        try:
            self._client.check_attached(timeout)
        except _native.DaemonError as error:
            self._note_failure(error)

    @property
    def is_reachable(self) -> bool:
        return not self._errors

    def send(self, query: Query) -> "DaemonLookup":
        parts = list(zip(query.keys, self._windows, strict=True))
        call = self._client.search(parts, self._namespaces, *query[1:], chunked=self._chunked)
        return DaemonLookup(self, call, query.resumes)

    def retain(self, hint: Retention) -> None:
        self._client.retain(*hint)

    def wait(self, call: _native.Match, timeout: float) -> Hit | NoAnswer:
        try:
            answer = call.wait(0 if self.is_stalled() else timeout)
        except _native.DaemonError as error:
            self._note_failure(error)
            return NoAnswer.FAILED
        if answer is None:
            return NoAnswer.PENDING
        if self._errors:
            logger.info("kvcache: attached to the daemon; caching is on")
            self._errors.clear()
        return Hit.of(answer)

    def gives_up_on(self, call: _native.Match, age_s: float, asks_remote_tier: bool) -> bool:
        if not self.is_stalled():
            timeout_ms = self._timeout_ms + _REMOTE_TIMEOUT_MS * asks_remote_tier
            if age_s * 1e3 < timeout_ms:
                return False
            warn_once(f"a lookup took over {timeout_ms} ms, and counts as a miss")
            self._overdue = call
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


class DaemonLookup:
    """One lookup that is in flight."""

    def __init__(self, daemon: DaemonLookups, call: _native.Match, resumes: bool) -> None:
        self._daemon, self._call, self._resumes = daemon, call, resumes
        self._sent_at = time.monotonic()

    def poll(self) -> Hit | NoAnswer:
        timeout = max(0.0, self._sent_at + INLINE_WAIT_S - time.monotonic())
        return self._daemon.wait(self._call, timeout)

    def so_far(self) -> Hit | None:
        """While the remote tier is being asked, the hit in the other tiers."""
        return Hit.of(hit) if (hit := self._call.so_far()) else None

    def may_exceed(self, tokens: int) -> bool:
        """Whether the answer could still be a hit of more than that many tokens."""
        return True

    def is_overdue(self) -> bool:
        """Whether it now counts as a miss. Call it only after `poll` has found no answer."""
        asks_remote_tier = self._resumes or self._call.so_far() is not None
        age_s = time.monotonic() - self._sent_at
        return self._daemon.gives_up_on(self._call, age_s, asks_remote_tier)
