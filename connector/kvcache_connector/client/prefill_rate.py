"""Measures how fast an engine computes prompts, which says what a load is worth."""

from kvcache_connector import _native

# The time of a shorter prefill is mostly the step's overhead.
TIMED_TOKENS_MIN = 128
# The weight of the earlier prefills in the moving average.
_DECAY = 0.75


class PrefillRate:
    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._tokens = self._seconds = self._remembered = 0.0

    @property
    def tokens_per_second(self) -> float:
        """As this engine or else an earlier one measured it. Zero if unknown."""
        return self._tokens / self._seconds if self._seconds else self._remembered

    def note_remembered(self, tokens_per_second: float) -> None:
        self._remembered = tokens_per_second or self._remembered

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """`seconds` is the time from a request's admission to its first token."""
        self._tokens = _DECAY * self._tokens + tokens
        self._seconds = _DECAY * self._seconds + seconds
        self._client.report_prefill_rate(self.tokens_per_second)

    def report_load(self, tokens: int, seconds: float) -> float | None:
        """Tells the daemon of a load. Returns the seconds that it saved, if the rate is known."""
        rate = self.tokens_per_second
        saved = max(0.0, tokens / rate - seconds) if rate else None
        self._client.report(tokens, saved)
        return saved
