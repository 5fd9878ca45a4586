"""Reads vLLM's KV groups, and refuses every kind of cache that the connector does not know.

Up to 0.34 the class of a group's spec says how its pages are kept. Later releases give each group
a manager with parameters, and a spec describes only the bytes.
"""

import dataclasses
from typing import Any, NamedTuple

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.parts import CacheKind
from kvcache_connector.vllm.compat import versions

# Specs are matched by exact name, since a subclass has rules of its own.
_MANAGERS_OF_SPECS = {
    "FullAttentionSpec": "FullAttentionManager",
    "MLAAttentionSpec": "FullAttentionManager",
    "SlidingWindowSpec": "SlidingWindowManager",
    "MambaSpec": "MambaManager",
}
_SPECS = (*_MANAGERS_OF_SPECS, "AttentionSpec")
_GROUP_FIELDS = (
    *("layer_names", "kv_cache_spec", "kv_cache_specs", "unprojected_specs", "manager_config"),
    *("block_size", "dcp_sharded", "is_eagle_group", "host_resident", "enable_kv_transfer"),
)
_MANAGER_PARAMETERS = (
    *("sliding_window", "extra_retained_tokens", "same_step_hits", "enable_prefix_caching"),
    *("num_speculative_blocks", "num_prefill_checkpoint_blocks", "prefill_checkpoint_alignment"),
    "prefill_chunk_alignment",
)


class KVGroup(NamedTuple):
    """Layers that share a table of pages."""

    kind: CacheKind
    specs: dict[str, Any]
    """vLLM's description of the cache of each of this rank's layers, by the layer's name."""
    is_replicated: bool
    """Every tensor-parallel rank has the same bytes, as under MLA."""


def read(kv_cache: Any) -> list[KVGroup]:
    """Raises NotCacheable. One rank's refusal is enough, so each checks only its own layers."""
    found = [_group(group) for group in kv_cache.kv_cache_groups]
    if not found:
        raise NotCacheable("the model has no KV cache")
    if versions.OLD_INTERFACE and (len(found) > 1 or found[0].kind.is_sparse):
        raise NotCacheable(
            "vLLM 0.19 cannot recover from a failed load of several KV groups, a sliding window or "
            "a recurrent state; --disable-hybrid-kv-cache-manager makes one group of a model that "
            "mixes windows with full attention"
        )
    return found


def _group(group: Any) -> KVGroup:
    if has_manager := hasattr(group, "manager_config"):
        specs = group.kv_cache_specs
        every_spec = list(specs.values())
        manager, policy = group.manager_cls.__name__, group.manager_config.params
        block_tokens, reusable = group.block_size, group.prefix_cacheable
        keeps_states = getattr(policy, "enable_prefix_caching", False)
    else:
        shared = group.kv_cache_spec
        by_layer = getattr(shared, "kv_cache_specs", {})
        specs = {name: by_layer.get(name, shared) for name in group.layer_names}
        every_spec = list(by_layer.values()) or [shared]
        policy = every_spec[0]
        manager = _MANAGERS_OF_SPECS.get(type(policy).__name__, "")
        block_tokens, reusable = shared.block_size, getattr(shared, "prefix_cacheable", True)
        keeps_states = getattr(policy, "mamba_cache_mode", None) == "align"
    for spec in every_spec:
        _check_spec(spec)
    is_withheld = getattr(group, "host_resident", False) or not reusable
    if is_withheld or not getattr(group, "enable_kv_transfer", True):
        raise NotCacheable("vLLM keeps a KV group of this model from connectors")
    kind = _kind(manager, policy, block_tokens, keeps_states)
    _check_fields(group, _GROUP_FIELDS, "a KV group")
    if has_manager:
        _check_fields(policy, _MANAGER_PARAMETERS, manager)
    # The releases without managers never shard an MLA cache, and have no `max_tp_shards`.
    default_shards = None if has_manager else 1
    is_replicated = all(
        type(spec).__name__ == "MLAAttentionSpec"
        and getattr(spec, "max_tp_shards", default_shards) == 1
        for spec in specs.values()
    )
    return KVGroup(kind, specs, is_replicated)


def _kind(manager: str, policy: Any, block_tokens: int, keeps_states: bool) -> CacheKind:
    if manager == "FullAttentionManager":
        return CacheKind(block_tokens)
    if manager == "SlidingWindowManager":
        window = policy.sliding_window - 1 + getattr(policy, "extra_retained_tokens", 0)
        return CacheKind(block_tokens, max(window, 1))
    if manager != "MambaManager":
        raise NotCacheable(f"the kind of cache that {manager} keeps is not supported")
    if not keeps_states:
        raise NotCacheable("a recurrent model leaves no state without --enable-prefix-caching")
    return CacheKind(block_tokens, 1, is_recurrent=True)


def _check_spec(spec: Any) -> None:
    if (name := type(spec).__name__) not in _SPECS:
        raise NotCacheable(f"the kind of cache {name} is not supported")
    if getattr(spec, "non_causal", False):
        raise NotCacheable("attention is not causal, so a prefix's KV depends on what follows")
    compressed = name != "MambaSpec" and getattr(spec, "tokens_per_state", 1) != 1
    if compressed or getattr(spec, "model_version", None):
        raise NotCacheable("a cache that compresses several tokens into one is not supported")


def _check_fields(value: Any, known: tuple[str, ...], what: str) -> None:
    """An unknown field that differs from its default may mean a new kind of cache."""
    for field in dataclasses.fields(value):
        factory, given = field.default_factory, getattr(value, field.name)
        default = field.default if factory is dataclasses.MISSING else factory()
        if field.name not in known and given != default:
            raise NotCacheable(f"{what} with {field.name}={given!r} is not a known kind of cache")
