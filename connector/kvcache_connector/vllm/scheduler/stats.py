"""Counts what the cache does for an engine, and measures how fast the engine computes prompts."""

import time
from collections import defaultdict
from typing import NamedTuple

from vllm.v1.request import Request

from kvcache_connector import _native

# The time of a shorter prefill is mostly the step's overhead.
_TIMED_TOKENS_MIN = 128
# The weight of the earlier prefills in the moving average.
_DECAY = 0.75


class _TimedPrefill(NamedTuple):
    request: Request
    started_at: float
    tokens: int
    outputs_before: int
    preemptions_before: int


class Stats:
    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._counts: dict[str, float] = defaultdict(int)
        self._prefills: dict[str, _TimedPrefill] = {}
        self._tokens = self._seconds = self._remembered_rate = 0.0

    @property
    def prefill_rate(self) -> float:
        """Tokens a second, as this engine or else an earlier one measured it. Zero if unknown."""
        return self.measured_prefill_rate or self._remembered_rate

    def note_remembered_rate(self, tokens_per_second: float) -> None:
        self._remembered_rate = tokens_per_second or self._remembered_rate

    @property
    def measured_prefill_rate(self) -> float:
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

    def note_load(self, tokens: int, is_complete: bool, seconds: float) -> None:
        saved = max(0.0, tokens / self.prefill_rate - seconds) if self.prefill_rate else None
        self.add(loads=1, short_loads=not is_complete, loaded_tokens=tokens)
        self.add(load_seconds=seconds, saved_seconds=saved or 0.0)
        self._client.report(tokens, saved)

    def note_admitted(self, request: Request, tokens_to_compute: int) -> None:
        if tokens_to_compute >= _TIMED_TOKENS_MIN:
            before = request.num_output_tokens, request.num_preemptions
            prefill = _TimedPrefill(request, time.monotonic(), tokens_to_compute, *before)
            self._prefills[request.request_id] = prefill

    def note_finished(self, request: Request) -> None:
        self.time_prefills()
        self._prefills.pop(request.request_id, None)

    def time_prefills(self) -> None:
        """Adds each prefill that has produced a token to the rate, unless it was preempted."""
        for request_id, prefill in list(self._prefills.items()):
            if prefill.request.num_preemptions > prefill.preemptions_before:
                del self._prefills[request_id]
            elif prefill.request.num_output_tokens > prefill.outputs_before:
                del self._prefills[request_id]
                self._tokens = _DECAY * self._tokens + prefill.tokens
                self._seconds = _DECAY * self._seconds + time.monotonic() - prefill.started_at
                self._client.report_prefill_rate(self.measured_prefill_rate)
