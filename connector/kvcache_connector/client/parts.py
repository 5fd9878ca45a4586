"""Divides a model's KV cache into parts.

An engine sorts a model's layers into KV groups, and each group has its own table of pages. A *part*
merges all groups that have the same kind of cache (full attention, a sliding window or a recurrent
state) and the same block size. Most models have one part, and a hybrid model has two or three. An
engine that spans hosts has those parts on each host, with the shards of that host's ranks.

Each part has its own namespace and keys. A block of a part is one page of each of its groups,
unless its kind has `page_tokens`.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kvcache_connector import _native
from kvcache_connector.client.jobs import Namespace


class CacheKind(NamedTuple):
    block_tokens: int
    window_tokens: int | None = None
    """How many of a hit's last tokens the model reads. None for all of them."""
    is_recurrent: bool = False
    is_chunked: bool = False
    """The window starts afresh at each multiple of `window_tokens`, instead of sliding."""
    page_tokens: int | None = None
    """If set, a block spans several pages of this size, and holds only those of its last window."""

    @property
    def is_sparse(self) -> bool:
        """Whether a block is of use without the blocks before it."""
        return self.window_tokens is not None

    @property
    def pages_spanned(self) -> int:
        """How many pages of a group's table one block stands for."""
        return self.block_tokens // (self.page_tokens or self.block_tokens)

    @property
    def pages_held(self) -> int:
        """How many of those pages it holds, counted from the last."""
        if self.page_tokens is None or self.window_tokens is None:
            return 1
        return -(-self.window_tokens // self.page_tokens)

    def __str__(self) -> str:
        return "state" if self.is_recurrent else "window" if self.is_sparse else "full attention"


class RankGroup(NamedTuple):
    """What one rank holds of one KV group."""

    page_bytes: int
    is_replica: bool = False
    """An earlier rank has the same bytes."""


class Part(NamedTuple):
    kind: CacheKind
    namespace: Namespace
    groups: tuple[int, ...]
    shards: tuple[int | None, ...]
    """The shard of each rank. Replicas have the same one, and a rank without such layers none."""
    host: int = 0
    """The first rank on the host whose daemon keeps it. Ranks on other hosts have no shard."""

    @property
    def pages_per_block(self) -> int:
        return len(self.groups) * self.kind.pages_held

    def is_stored_by(self, rank: int) -> bool:
        """Of the ranks that have the same shard, the first stores it."""
        shard = self.shards[rank]
        return shard is not None and self.shards.index(shard) == rank

    def new_client(
        self, socket: Path, engine_name: str, engine_pages: int, settings: dict[str, str]
    ) -> _native.Client:
        """A connection for lookups, which the daemon lists as an engine of this part's model."""
        capacity_tokens = engine_pages * self.kind.block_tokens // self.pages_per_block
        return _native.Client(
            socket, engine_name, self.namespace.to_native(), capacity_tokens, settings
        )


def hit_unit(kinds: Iterable[CacheKind | None]) -> int:
    """A hit is a multiple of this many tokens, since it must end where every kind's block does."""
    return math.lcm(*(kind.block_tokens for kind in kinds if kind is not None))


def on_host(parts: Sequence[Part], host: int) -> list[int]:
    """The indexes of that host's parts."""
    return [index for index, part in enumerate(parts) if part.host == host]


def anchor_of(parts: Sequence[Part], part: Part) -> int | None:
    """The index of the full attention on the same host, without which a sparse part is useless."""
    first = on_host(parts, part.host)[0]
    return None if parts[first].kind.is_sparse else first


def groups_by_kind(kinds: Sequence[CacheKind | None]) -> dict[CacheKind, tuple[int, ...]]:
    """The indexes of each part's groups. Full attention comes first, and None is left out."""
    distinct = sorted(dict.fromkeys(filter(None, kinds)), key=lambda kind: kind.is_sparse)
    return {kind: tuple(i for i, own in enumerate(kinds) if own == kind) for kind in distinct}


def original_ranks(ranks: Sequence[Sequence[RankGroup]]) -> list[int | None]:
    """For each rank, the first that has the same bytes of a part. None if it has no such layers.

    `ranks` has what each rank holds of the part's groups.
    """
    originals: list[int | None] = []
    original = 0
    for rank, groups in enumerate(ranks):
        held = [group for group in groups if group.page_bytes]
        if not all(group.is_replica for group in held):
            original = rank
        originals.append(original if held else None)
    return originals
