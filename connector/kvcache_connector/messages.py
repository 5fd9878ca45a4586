"""What the scheduler's side and the workers' sides send each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvcache_connector.jobs import Load, Namespace, Store


@dataclass
class RankInfo(KVConnectorHandshakeMetadata):
    """What only a worker knows. Sent once."""

    refusal: str | None = None
    page_bytes: int = 0
    facts: dict[str, Any] = field(default_factory=dict)
    numa_node: int | None = None


@dataclass
class StepJobs(KVConnectorMetadata):
    namespace: Namespace | None = None
    """Present when there are jobs."""
    loads: list[Load] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    patience_s: float = 0
    """How long a worker may wait for its copies at the end of the step."""


@dataclass
class StoreReport(KVConnectorWorkerMetadata):
    ranks_done: Counter[int]
    """By store id."""
    incomplete: set[int]
    """Stores of which some rank did not get every block into the pool."""

    def aggregate(self, other: "StoreReport") -> "StoreReport":
        return StoreReport(self.ranks_done + other.ranks_done, self.incomplete | other.incomplete)
