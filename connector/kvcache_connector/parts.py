"""Divides a model's KV into parts, by what a hit needs of each. It needs no vLLM.

Each part has its own namespace and keys. A block of a part is one page of each KV group in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvcache_connector.jobs import Namespace, Route


class Kind(NamedTuple):
    block_tokens: int
    reach: int | None = None
    """How many of a hit's last tokens the model reads. None for all."""
    is_recurrent: bool = False

    @property
    def is_sparse(self) -> bool:
        """Whether a block is of use without those before it."""
        return self.reach is not None

    def __str__(self) -> str:
        return "state" if self.is_recurrent else "window" if self.is_sparse else "full attention"


class Share(NamedTuple):
    """What one rank has of one KV group."""

    kind: Kind
    page_bytes: int
    is_replica: bool = False
    """An earlier rank has the same bytes."""


class Part(NamedTuple):
    kind: Kind
    namespace: Namespace
    groups: tuple[int, ...]
    shards: tuple[int | None, ...]
    """Of each rank. Replicas have the same one, and a rank without such layers has none."""

    def route(self, rank: int) -> Route | None:
        shard = self.shards[rank]
        return None if shard is None else Route(shard, self.groups, self.kind.is_sparse)

    def is_stored_by(self, rank: int) -> bool:
        shard = self.shards[rank]
        return shard is not None and self.shards.index(shard) == rank


def groups_by_kind(shares: Sequence[Share]) -> list[tuple[Kind, tuple[int, ...]]]:
    """Full attention comes first."""
    kinds = sorted(dict.fromkeys(share.kind for share in shares), key=lambda kind: kind.is_sparse)
    return [(kind, tuple(i for i, s in enumerate(shares) if s.kind == kind)) for kind in kinds]


def deal_shards(ranks: Sequence[Sequence[Share]]) -> tuple[list[int | None], list[int]]:
    """Each rank's shard, given its shares of a part's groups; and the rank that stores each."""
    shards: list[int | None] = []
    owners: list[int] = []
    for rank, shares in enumerate(ranks):
        held = [share for share in shares if share.page_bytes]
        if not all(share.is_replica for share in held):
            owners.append(rank)
        shards.append(len(owners) - 1 if held else None)
    return shards, owners
