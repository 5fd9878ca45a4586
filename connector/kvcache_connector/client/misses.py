"""Works out where a prompt's tokens came from, and why the others must be computed."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvcache_connector import _native
from kvcache_connector.client.lookups import Explanation

TIERS = ("dram", "disk", "remote")
# These would tell one user of another's text, even where no request could ever hit it.
_PRIVATE_REASONS = ("changed_prefix", "cleared")


class Miss(NamedTuple):
    """Tokens that are computed for one reason. The protocol's `Miss` has the same fields."""

    reason: str
    at: int
    tokens: int
    pool_bytes: int = 0
    changed_tokens: int = 0


class Outcome(NamedTuple):
    """Where the tokens of one prompt came from."""

    local: int
    """The hit in the engine's own cache."""
    tiers: dict[str, int]
    misses: list[Miss]

    @property
    def loaded(self) -> int:
        return sum(self.tiers.values())

    def for_reply(self, is_salted: bool) -> dict[str, Any]:
        """`is_salted` says that the reasons can come only from its own user's prompts."""
        miss: dict[str, Any] | None = None
        reason, at, _, pool_bytes, changed_tokens = self.misses[0]
        if reason != "partial_block" or at == 0:
            is_hidden = reason in _PRIVATE_REASONS and not is_salted
            miss = {"reason": "new" if is_hidden else reason, "at": at}
            if reason == "evicted":
                miss["pool_bytes"] = pool_bytes or None
            elif miss["reason"] == "changed_prefix":
                miss["changed_tokens"] = changed_tokens
        counts = {"local_tokens": self.local, "loaded_tokens": self.loaded}
        return {**counts, "tiers": self.tiers, "miss": miss}


def split_by_tier(runs: Sequence[tuple[str, int]], tokens: range) -> dict[str, int]:
    """`runs` has the end of each tier's part of the hit. What lies past them is in DRAM by now."""
    counts, start = dict.fromkeys(TIERS, 0), tokens.start
    for tier, end in (*runs, ("dram", tokens.stop)):
        if (end := min(end, tokens.stop)) > start:
            counts[tier], start = counts[tier] + end - start, end
    return counts


class Causes:
    """Gives the tokens after a hit their reasons, from the first on. An earlier reason prevails."""

    def __init__(self, hit_tokens: int, limit: int, unit: int) -> None:
        """A hit is a multiple of `unit` tokens, and could have been `limit` at most."""
        self.position, self._limit, self._unit = hit_tokens, limit, unit
        self._misses: dict[str, Miss] = {}

    def add(self, reason: str, end: int, **details: int) -> None:
        self._extend(reason, min(end // self._unit * self._unit, self._limit), details)

    def add_recalled(self, recalled: Explanation) -> None:
        """Adds what the daemon remembers of earlier prompts."""
        if recalled.cleared or recalled.tier_is_down:
            self.add("cleared" if recalled.cleared else "unavailable", recalled.stored_tokens)
        self.add("evicted", recalled.stored_tokens, pool_bytes=recalled.pool_bytes)
        self.add("not_stored", recalled.seen_tokens)

    def of_prompt(self, prompt_tokens: int) -> list[Miss]:
        self.add("new", self._limit)
        self._extend("partial_block", prompt_tokens, {})
        return list(self._misses.values())

    def _extend(self, reason: str, end: int, details: dict[str, int]) -> None:
        if end > self.position:
            miss = self._misses.get(reason) or Miss(reason, self.position, 0, **details)
            self._misses[reason] = miss._replace(tokens=miss.tokens + end - self.position)
            self.position = end


class RecentPrompts:
    """Recognises text that this process has seen lately. It keeps only hashes, in fixed memory."""

    def __init__(self, reason_if_repeated: str) -> None:
        """That reason is for an unchanged prompt of which the daemon remembers nothing."""
        self._text = _native.RecentText(secrets.randbits(64))
        self._reason_if_repeated = reason_if_repeated

    def add(
        self, scope: bytes, tokens: list[int] | bytes, keys: _native.KeyChain, causes: Causes
    ) -> None:
        """Remembers a prompt, and adds the cause that earlier prompts of its `scope` reveal."""
        known, changed = self._text.observe(scope, tokens, keys, causes.position)
        reason = "changed_prefix" if changed else self._reason_if_repeated
        causes.add(reason, causes.position + known, changed_tokens=changed)
