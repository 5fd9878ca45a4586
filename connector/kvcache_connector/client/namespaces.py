"""Builds each part's namespace, whose digest covers all that decides an engine's KV bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvcache_connector.client.digests import digest
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.jobs import Namespace
from kvcache_connector.client.parts import (
    CacheKind,
    Part,
    RankGroup,
    groups_by_kind,
    original_ranks,
)

_LABEL_CHARACTERS = 200
_KIND_FIELDS_ALWAYS_HASHED = 3


@dataclass
class RankInfo:
    """What one rank holds, and where it runs."""

    groups: list[RankGroup]
    facts: dict[str, Any]
    """What the namespace must cover, and only that rank can see."""
    numa_node: int | None
    host: str
    """It is the same for ranks that reach the same daemon."""
    rank: int


def first_ranks(ranks: Sequence[RankInfo]) -> dict[str, int]:
    """The first rank on each host, in order. A host goes by that number."""
    first: dict[str, int] = {}
    for rank in ranks:
        first.setdefault(rank.host, rank.rank)
    return first


def build_parts(
    model_name: str,
    kinds: Sequence[CacheKind | None],
    ranks: Sequence[RankInfo],
    identity: Mapping[str, Any],
) -> list[Part]:
    """`identity` covers the weights and settings. Full attention comes first, on every host."""
    hashed_kinds = [kind and _hashed(kind) for kind in kinds]
    held = [
        (rank.facts, [(kind, *own) for kind, own in zip(hashed_kinds, rank.groups, strict=True)])
        for rank in ranks
    ]
    engine_digest = digest({**identity, "ranks": held}).hex()
    name = model_name[-_LABEL_CHARACTERS:].encode(errors="replace").decode()
    parts: list[Part] = []
    for place, (kind, groups) in enumerate(groups_by_kind(kinds).items()):
        label = f"{name} ({kind})" if place or kind.is_sparse else name
        for host in first_ranks(ranks).values():
            if part := _part_on(host, kind, groups, ranks, engine_digest, label):
                parts.append(part)
    return parts


def _part_on(
    host: int,
    kind: CacheKind,
    groups: tuple[int, ...],
    ranks: Sequence[RankInfo],
    engine_digest: str,
    label: str,
) -> Part | None:
    """None if the host has no such layers. Hosts that hold the same bytes get the same digest."""
    held = [[rank.groups[group] for group in groups] for rank in ranks]
    everywhere = original_ranks(held)
    here = [everywhere[rank.rank] if rank.host == ranks[host].host else None for rank in ranks]
    if not (originals := sorted({rank for rank in here if rank is not None})):
        return None
    has_every_shard = set(everywhere) <= {None, *originals}
    namespace = Namespace(
        digest([engine_digest, groups, *([] if has_every_shard else [originals])]),
        label,
        kind.block_tokens,
        tuple(kind.pages_held * sum(own.page_bytes for own in held[rank]) for rank in originals),
        tuple(ranks[here.index(rank)].numa_node for rank in originals),
    )
    try:
        namespace.to_native()
    except (ValueError, OverflowError) as error:
        raise NotCacheable(f"the daemon cannot hold its blocks: {error}") from error
    shards = tuple(None if rank is None else originals.index(rank) for rank in here)
    return Part(kind, namespace, groups, shards, host)


def _hashed(kind: CacheKind) -> list[Any]:
    """Later fields are hashed only where they are set, so that adding one changes no digest."""
    fields = list(kind)
    while len(fields) > _KIND_FIELDS_ALWAYS_HASHED and not fields[-1]:
        fields.pop()
    return fields
