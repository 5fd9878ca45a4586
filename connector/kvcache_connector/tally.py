"""Counts what the cache does for an engine, and measures how fast the engine computes prompts."""

import time
from collections import defaultdict
from typing import NamedTuple

from kvcache_connector import _native
from kvcache_connector.tracked import Tracked

# A shorter prefill times the step's overhead, and not its tokens.
_TIMED_TOKENS_MIN = 128
_OLD_WEIGHT = 0.75


class _Prefill(NamedTuple):
    started: float
    tokens: int
    outputs: int
    preemptions: int


class Tally:
    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._counts: dict[str, float] = defaultdict(int)
        self._prefills: dict[Tracked, _Prefill] = {}
        self._tokens = self._seconds = 0.0

    @property
    def prefill_rate(self) -> float:
        """Tokens a second, from admission to first token in recent requests. Zero if unknown."""
        return self._tokens / self._seconds if self._seconds else 0.0

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            if amount:
                self._counts[name] += amount

    def take(self) -> dict[str, float]:
        counts = dict(self._counts)
        self._counts.clear()
        return counts

    def note_load(self, tokens: int, is_whole: bool, seconds: float) -> None:
        saved = max(0.0, tokens / self.prefill_rate - seconds) if self.prefill_rate else 0.0
        self.add(loads=1, short_loads=not is_whole, loaded_tokens=tokens)
        self.add(load_seconds=seconds, saved_seconds=saved)
        self._client.report(tokens, saved)

    def note_admitted(self, tracked: Tracked, tokens_to_compute: int) -> None:
        if tokens_to_compute >= _TIMED_TOKENS_MIN:
            request = tracked.request
            progress = request.num_output_tokens, request.num_preemptions
            self._prefills[tracked] = _Prefill(time.monotonic(), tokens_to_compute, *progress)

    def note_finished(self, tracked: Tracked) -> None:
        self.time_prefills()
        self._prefills.pop(tracked, None)

    def time_prefills(self) -> None:
        for tracked, prefill in list(self._prefills.items()):
            if tracked.request.num_preemptions > prefill.preemptions:
                del self._prefills[tracked]
            elif tracked.request.num_output_tokens > prefill.outputs:
                del self._prefills[tracked]
                self._tokens = _OLD_WEIGHT * self._tokens + prefill.tokens
                self._seconds = _OLD_WEIGHT * self._seconds + time.monotonic() - prefill.started
