"""What the scheduler's side and the workers' sides send each other, through vLLM."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvcache_connector.jobs import Load, Store
from kvcache_connector.parts import Part, Share


@dataclass
class RankInfo:
    """What only a worker knows. Sent once."""

    refusal: str | None = None
    shares: list[Share] = field(default_factory=list)
    """Of each KV group."""
    facts: dict[str, Any] = field(default_factory=dict)
    numa_node: int | None = None
    host: str = ""
    rank: int = 0


@dataclass
class StepJobs(KVConnectorMetadata):
    parts: Sequence[Part] = ()
    """Present when there are jobs."""
    loads: list[Load] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    patience_s: float = 0
    """How long a worker may wait for its copies at the end of the step."""
    is_last: bool = False
    """No step may follow, so a load that ends is no reason to stop waiting."""
    runs_model: bool = True


@dataclass
class StoreReport(KVConnectorWorkerMetadata):
    ranks_done: Counter[int] = field(default_factory=Counter)
    """By store id."""
    incomplete: set[int] = field(default_factory=set)
    """Stores of which some rank did not get every block into the pool."""
    weights_are_updated: bool = False
    """Jobs are refused until the scheduler's side has had the weights checked."""

    def aggregate(self, other: "StoreReport") -> "StoreReport":
        return StoreReport(
            self.ranks_done + other.ranks_done,
            self.incomplete | other.incomplete,
            self.weights_are_updated or other.weights_are_updated,
        )
