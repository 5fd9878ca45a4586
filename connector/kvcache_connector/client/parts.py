"""Divides a model's KV cache into parts.

An engine sorts a model's layers into KV groups, and each group has its own table of pages. A *part*
merges all groups that have the same kind of cache (full attention, a sliding window or a recurrent
state) and the same block size. Most models have one part, and a hybrid model has two or three.

Each part has its own namespace and keys. A block of a part is one page of each of its groups.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvcache_connector.client.jobs import Namespace


# The values of `CacheKind` and `RankGroup` are hashed into the namespace, in this order.
class CacheKind(NamedTuple):
    block_tokens: int
    window_tokens: int | None = None
    """How many of a hit's last tokens the model reads. None for all of them."""
    is_recurrent: bool = False

    @property
    def is_sparse(self) -> bool:
        """Whether a block is of use without the blocks before it."""
        return self.window_tokens is not None

    def __str__(self) -> str:
        return "state" if self.is_recurrent else "window" if self.is_sparse else "full attention"


class RankGroup(NamedTuple):
    """What one rank holds of one KV group."""

    kind: CacheKind
    page_bytes: int
    is_replica: bool = False
    """An earlier rank has the same bytes."""


class Part(NamedTuple):
    kind: CacheKind
    namespace: Namespace
    groups: tuple[int, ...]
    shards: tuple[int | None, ...]
    """The shard of each rank. Replicas have the same one, and a rank without such layers none."""

    def is_stored_by(self, rank: int) -> bool:
        """Of the ranks that have the same shard, the first stores it."""
        shard = self.shards[rank]
        return shard is not None and self.shards.index(shard) == rank


class Sharding(NamedTuple):
    shard_of_rank: tuple[int | None, ...]
    storing_ranks: list[int]
    """The rank that stores each shard."""


def groups_by_kind(groups: Sequence[RankGroup]) -> dict[CacheKind, tuple[int, ...]]:
    """The indexes of each part's groups. Full attention comes first."""
    kinds = sorted(dict.fromkeys(group.kind for group in groups), key=lambda kind: kind.is_sparse)
    return {kind: tuple(i for i, g in enumerate(groups) if g.kind == kind) for kind in kinds}


def assign_shards(ranks: Sequence[Sequence[RankGroup]]) -> Sharding:
    """`ranks` has what each rank holds of one part's groups."""
    shards: list[int | None] = []
    storing_ranks: list[int] = []
    for rank, groups in enumerate(ranks):
        held = [group for group in groups if group.page_bytes]
        if not all(group.is_replica for group in held):
            storing_ranks.append(rank)
        shards.append(len(storing_ranks) - 1 if held else None)
    return Sharding(tuple(shards), storing_ranks)
