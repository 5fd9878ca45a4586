"""What is recorded of each request and batch. These types are the format of results.json."""

import statistics
from typing import Any

from msgspec import Struct, field

ABANDONED = "abandoned"
"""Replaces the case of a batch that had failures, once its round has been run again."""


class Tokens(Struct):
    """Where the KV of prompt tokens came from."""

    computed: int
    hbm: int
    loaded: dict[str, int]
    """By tier, under vLLM's names: `host`, `disk`, `p2p`, `external_unspecified`."""

    @property
    def all_loaded(self) -> int:
        return sum(self.loaded.values())


class Request(Struct, omit_defaults=True):
    id: str
    serialize_ms: float
    sent_s: float = 0
    """Since the start of the batch."""
    http_ms: float = 0
    """From sending to the response's headers."""
    prefill_ms: float = 0
    """From the headers to the first token, so time in the queue is included."""
    decode_ms: float = 0
    """From the first token to the last."""
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    tokens: Tokens | None = None
    """This is known only for engines that the benchmark itself started."""
    error: str | None = None

    @property
    def ttft_ms(self) -> float:
        return self.http_ms + self.prefill_ms

    @property
    def total_ms(self) -> float:
        return self.serialize_ms + self.ttft_ms + self.decode_ms


class Batch(Struct, omit_defaults=True):
    arm: str
    case: str
    requests: list[Request]
    seconds: float
    client_cpu_s: float
    round: str = ""
    tokens: Tokens | None = None
    """The batch's tokens, according to the engine's own counters."""
    loaded_bytes: int | None = None
    """The bytes loaded, according to the kvcache daemon's counter."""
    hbm_tier_bytes: int | None = None
    """The part of `loaded_bytes` that came from the daemon's HBM tier."""
    extra: dict[str, float] = field(default_factory=dict)
    gaps_ms: list[float] = field(default_factory=list)
    """For the interference experiment: the wait for each token once the new requests are sent."""

    @property
    def served(self) -> list[Request]:
        return [request for request in self.requests if request.error is None]

    @property
    def failed(self) -> int:
        return len(self.requests) - len(self.served)

    @property
    def mean_ttft_ms(self) -> float:
        return statistics.fmean(request.ttft_ms for request in self.served)


class Section(Struct):
    """One experiment on one model."""

    experiment: str
    model: str
    settings: dict[str, Any]
    """All that must be equal for a later run to add to this section."""
    commands: list[str] = field(default_factory=list)
    finished: list[tuple[str, str]] = field(default_factory=list)
    """The round and the arm of each finished measurement."""
    cut_short: bool = False
    batches: list[Batch] = field(default_factory=list)
    facts: dict[str, float] = field(default_factory=dict)
    timings_ms: dict[str, list[float]] = field(default_factory=dict)
    """The results of the components experiment, which sends no requests."""

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(batch.arm for batch in self.batches))

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(batch.case for batch in self.batches))

    def select(self, arm: str, case: str) -> list[Batch]:
        return [batch for batch in self.batches if (batch.arm, batch.case) == (arm, case)]

    def by_round(self, arm: str, case: str) -> dict[str, Batch]:
        """Leaves out batches with a failure, since a request that fails early looks fast."""
        return {batch.round: batch for batch in self.select(arm, case) if not batch.failed}

    def ttfts_ms(self, arm: str, case: str) -> dict[str, float]:
        return {name: batch.mean_ttft_ms for name, batch in self.by_round(arm, case).items()}
