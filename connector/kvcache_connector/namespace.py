"""The namespace: one digest of all that changes an engine's KV bytes or their meaning."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector import _native, parts, vllm_facts
from kvcache_connector.errors import NotCacheable
from kvcache_connector.fingerprint import Checkpoint
from kvcache_connector.jobs import Namespace
from kvcache_connector.messages import RankInfo
from kvcache_connector.parts import Part

_LABEL_CHARACTERS = 200


def build(config: VllmConfig, ranks: Sequence[RankInfo], weights_id: str | None) -> list[Part]:
    for rank in ranks:
        if rank.refusal is not None:
            raise NotCacheable(rank.refusal)
    if len({rank.host for rank in ranks}) > 1:
        raise NotCacheable(vllm_facts.SEVERAL_HOSTS)
    models = vllm_facts.models(config)
    facts = {
        "weights": {"id": weights_id} if weights_id else [_fingerprint(config, *m) for m in models],
        "engine": vllm_facts.engine_facts(config),
        "ranks": [(rank.facts, rank.shares) for rank in ranks],
    }
    whole = digest(facts).hex()
    name = str(config.model_config.served_model_name)[-_LABEL_CHARACTERS:]
    name = name.encode(errors="replace").decode()
    found: list[Part] = []
    for kind, groups in parts.groups_by_kind(ranks[0].shares):
        shares = [[rank.shares[group] for group in groups] for rank in ranks]
        shards, owners = parts.deal_shards(shares)
        space = Namespace(
            digest([whole, groups]),
            f"{name} ({kind})" if found or kind.is_sparse else name,
            kind.block_tokens,
            tuple(sum(share.page_bytes for share in shares[rank]) for rank in owners),
            tuple(ranks[rank].numa_node for rank in owners),
        )
        try:
            _native.Namespace(*space)
        except (ValueError, OverflowError) as error:
            raise NotCacheable(f"the daemon cannot hold its blocks: {error}") from error
        found.append(Part(kind, space, groups, tuple(shards)))
    return found


def check_weights_are_known(config: VllmConfig, weights_id: str | None) -> None:
    """Raises NotCacheable where `build` would not find them. It reads none of them."""
    for model, load in vllm_facts.models(config):
        if not weights_id and load.load_format != "dummy":
            vllm_facts.weights_path(config, model, load)


def digest(facts: Any) -> bytes:
    """The same in every process, whatever its hash seed."""
    return hashlib.sha256(json.dumps(_canonical(facts), sort_keys=True).encode()).digest()


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    # An array's repr leaves out its middle. A repr that holds an address only costs hits.
    return _canonical(value.tolist()) if hasattr(value, "tolist") else repr(value)


def _fingerprint(config: VllmConfig, model: Any, load: Any) -> str:
    if load.load_format == "dummy":
        return "dummy"
    try:
        path, immutable = vllm_facts.weights_path(config, model, load)
        checkpoint = Checkpoint.scan(path)
        if not immutable and checkpoint.changed_since(vllm_facts.started_ns(config)):
            raise NotCacheable(f"the files in {str(path)!r} have changed since vLLM started")
        return checkpoint.digest(vllm_facts.memo_folder()).hex()
    except NotCacheable as error:
        raise NotCacheable(f"{error}; set weights_id to name the weights yourself") from error
