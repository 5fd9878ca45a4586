"""What the connector's scheduler and its workers send each other, through vLLM."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvcache_connector.client.jobs import Load, Store
from kvcache_connector.client.lookups import Hit, Query, Retention
from kvcache_connector.client.parts import Part


class Refusal(NamedTuple):
    """Why a rank cannot be cached. vLLM would take a returned exception for a failed call."""

    reason: str
    remedy: str | None


class HostIdentity(NamedTuple):
    """What the first rank of a host tells the scheduler, if the engine spans several."""

    rank: int
    weights: Any
    settings_digest: str


class RelayedQuery(NamedTuple):
    """A lookup or a hint that a rank sends for the scheduler, to the daemon of its own host."""

    id: int
    rank: int
    query: Query | Retention


@dataclass
class StepJobs(KVConnectorMetadata):
    """What the scheduler sends to every worker with each step."""

    parts: Sequence[Part] = ()
    """It is empty if there are no jobs."""
    loads: list[Load] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    write_backs: list[Store] = field(default_factory=list)
    """Their pages were filled in earlier steps, so they start at once. No step waits for them."""
    lookups: list[RelayedQuery] = field(default_factory=list)
    timeout_s: float = 0
    """How long a worker may wait for its copies at the end of the step."""
    is_last: bool = False
    """No step may follow, so a worker waits for all its copies, and not only for one load."""
    runs_model: bool = True


@dataclass
class StepReport(KVConnectorWorkerMetadata):
    """What the workers send back after a step. vLLM merges the reports of all ranks."""

    ranks_done: Counter[int] = field(default_factory=Counter)
    """For each store's id, how many ranks have just ended it."""
    incomplete: set[int] = field(default_factory=set)
    """Stores of which some rank did not get every block into the pool."""
    write_backs_done: Counter[int] = field(default_factory=Counter)
    incomplete_write_backs: set[int] = field(default_factory=set)
    """These two are as above, for write-backs, which have their own ids."""
    weights_are_updated: bool = False
    """A worker then refuses jobs until the scheduler has had the weights checked."""
    lookups: dict[int, Hit | None] = field(default_factory=dict)
    """The answers to relayed queries, by their ids. None marks one that failed."""

    def aggregate(self, other: "StepReport") -> "StepReport":
        return StepReport(
            self.ranks_done + other.ranks_done,
            self.incomplete | other.incomplete,
            self.write_backs_done + other.write_backs_done,
            self.incomplete_write_backs | other.incomplete_write_backs,
            self.weights_are_updated or other.weights_are_updated,
            self.lookups | other.lookups,
        )
