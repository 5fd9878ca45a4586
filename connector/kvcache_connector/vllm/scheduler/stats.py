"""Counts what the cache does for an engine, and measures how fast the engine computes prompts."""

import time
from collections import defaultdict
from typing import NamedTuple

from vllm.v1.request import Request

from kvcache_connector import _native
from kvcache_connector.client.prefill_rate import TIMED_TOKENS_MIN, PrefillRate


class _TimedPrefill(NamedTuple):
    request: Request
    started_at: float
    tokens: int
    outputs_before: int
    preemptions_before: int


class Stats:
    def __init__(self, client: _native.Client) -> None:
        self.prefill_rate = PrefillRate(client)
        self._counts: dict[str, float] = defaultdict(int)
        self._prefills: dict[str, _TimedPrefill] = {}

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            if amount:
                self._counts[name] += amount

    def take(self) -> dict[str, float]:
        counts = dict(self._counts)
        self._counts.clear()
        return counts

    def note_load(self, tokens: int, is_complete: bool, seconds: float) -> None:
        saved = self.prefill_rate.report_load(tokens, seconds)
        self.add(loads=1, short_loads=not is_complete, loaded_tokens=tokens)
        self.add(load_seconds=seconds, saved_seconds=saved or 0.0)

    def note_admitted(self, request: Request, tokens_to_compute: int) -> None:
        if tokens_to_compute >= TIMED_TOKENS_MIN:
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
                seconds = time.monotonic() - prefill.started_at
                self.prefill_rate.note_prefill(prefill.tokens, seconds)
