"""The namespace: one digest of all that changes an engine's KV bytes or their meaning."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvcache_connector import vllm_facts
from kvcache_connector.errors import NotCacheable
from kvcache_connector.fingerprint import Checkpoint
from kvcache_connector.jobs import Namespace
from kvcache_connector.messages import RankInfo

_LABEL_CHARACTERS = 200


def build(
    config: VllmConfig, kv_cache: KVCacheConfig, ranks: Sequence[RankInfo], weights_id: str | None
) -> Namespace:
    for rank in ranks:
        if rank.refusal is not None:
            raise NotCacheable(rank.refusal)
    block_tokens = vllm_facts.block_tokens(kv_cache)
    facts = {
        "weights": {"id": weights_id} if weights_id else _weights_fingerprint(config),
        "engine": vllm_facts.engine_facts(config),
        "block_tokens": block_tokens,
        "ranks": [rank.facts for rank in ranks],
    }
    label = str(config.model_config.served_model_name)[-_LABEL_CHARACTERS:]
    label = label.encode(errors="replace").decode()
    sizes, nodes = tuple(r.page_bytes for r in ranks), tuple(r.numa_node for r in ranks)
    return Namespace(digest(facts), label, block_tokens, sizes, nodes)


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


def _weights_fingerprint(config: VllmConfig) -> str:
    if vllm_facts.has_dummy_weights(config):
        return "dummy"
    try:
        path, immutable = vllm_facts.weights_path(config)
        checkpoint = Checkpoint.scan(path)
        if not immutable and checkpoint.changed_since(vllm_facts.started_ns(config)):
            raise NotCacheable(f"the files in {str(path)!r} have changed since vLLM started")
        return checkpoint.digest(vllm_facts.memo_folder()).hex()
    except NotCacheable as error:
        raise NotCacheable(f"{error}; set weights_id to name the weights yourself") from error
