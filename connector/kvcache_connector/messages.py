"""What the scheduler's side and the workers' sides send each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


class Namespace(NamedTuple):
    """The arguments of `_native.Namespace`, which cannot be pickled."""

    digest: bytes
    model: str
    block_tokens: int
    shard_bytes: tuple[int, ...]


@dataclass
class RankInfo(KVConnectorHandshakeMetadata):
    """What only a worker knows. Sent once."""

    refusal: str | None = None
    page_bytes: int = 0
    facts: dict[str, Any] = field(default_factory=dict)


class Load(NamedTuple):
    request_id: str
    keys: bytes
    pages: list[int]


class Store(NamedTuple):
    id: int
    parent: bytes
    keys: bytes
    pages: list[int]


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
