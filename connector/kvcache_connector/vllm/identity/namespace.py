"""Builds each part's namespace, whose digest covers all that decides an engine's KV bytes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.jobs import Namespace
from kvcache_connector.client.parts import Part, assign_shards, groups_by_kind
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.identity import facts, weights
from kvcache_connector.vllm.messages import RankInfo

_LABEL_CHARACTERS = 200


def build_parts(
    config: VllmConfig, ranks: Sequence[RankInfo], weights_id: str | None
) -> list[Part]:
    """Raises NotCacheable."""
    for rank in ranks:
        if rank.refusal is not None:
            raise NotCacheable(rank.refusal)
    if len({rank.host for rank in ranks}) > 1:
        raise NotCacheable(engine_config.SEVERAL_HOSTS)
    identity = {
        "weights": weights.identify(config, weights_id),
        "engine": facts.of_engine(config),
        "ranks": [(rank.facts, rank.groups) for rank in ranks],
    }
    engine_digest = digest(identity).hex()
    name = str(config.model_config.served_model_name)[-_LABEL_CHARACTERS:]
    name = name.encode(errors="replace").decode()
    parts: list[Part] = []
    for kind, groups in groups_by_kind(ranks[0].groups).items():
        held = [[rank.groups[group] for group in groups] for rank in ranks]
        shards, storing_ranks = assign_shards(held)
        namespace = Namespace(
            digest([engine_digest, groups]),
            f"{name} ({kind})" if parts or kind.is_sparse else name,
            kind.block_tokens,
            tuple(sum(group.page_bytes for group in held[rank]) for rank in storing_ranks),
            tuple(ranks[rank].numa_node for rank in storing_ranks),
        )
        try:
            namespace.to_native()
        except (ValueError, OverflowError) as error:
            raise NotCacheable(f"the daemon cannot hold its blocks: {error}") from error
        parts.append(Part(kind, namespace, groups, shards))
    return parts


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
