"""Builds each part's namespace, whose digest covers all that decides an engine's KV bytes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.jobs import Namespace
from kvcache_connector.client.parts import CacheKind, Part, groups_by_kind, original_ranks
from kvcache_connector.vllm.identity import facts, weights
from kvcache_connector.vllm.messages import RankInfo

_LABEL_CHARACTERS = 200
_KIND_FIELDS_ALWAYS_HASHED = 3


def of_this_host(config: VllmConfig, weights_id: str | None) -> dict[str, Any]:
    """The weights and settings, which each host takes from its own files and command line."""
    return {"weights": weights.identify(config, weights_id), "engine": facts.of_engine(config)}


def first_ranks(ranks: Sequence[RankInfo]) -> dict[str, int]:
    """The first rank on each host, in order. A host goes by that number."""
    first: dict[str, int] = {}
    for rank in ranks:
        first.setdefault(rank.host, rank.rank)
    return first


def build_parts(
    config: VllmConfig,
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
    name = str(config.model_config.served_model_name)[-_LABEL_CHARACTERS:]
    name = name.encode(errors="replace").decode()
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


def digest(value: Any) -> bytes:
    """It is the same in every process, whatever Python's hash seed."""
    return hashlib.sha256(json.dumps(_canonical(value), sort_keys=True).encode()).digest()


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    # An array's repr leaves out its middle, so it is listed in full. Any other repr is safe: one
    # that holds an address can only cause misses.
    return _canonical(value.tolist()) if hasattr(value, "tolist") else repr(value)
