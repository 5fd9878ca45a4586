"""Reads what one rank holds of vLLM's KV groups, and refuses pages that a copy might not restore.

Up to 0.34 the class of a group's spec says how its pages are kept. Later releases give each group
a manager with parameters, and a spec describes only the bytes. `cache_kinds.py` asks the managers
what a hit needs.
"""

import dataclasses
from typing import Any, NamedTuple

from kvcache_connector.client.errors import NotCacheable

# Specs are matched by exact name, since a subclass has rules of its own.
_FULL_ATTENTION_SPECS = ("FullAttentionSpec", "MLAAttentionSpec")
_KNOWN_SPECS = (
    *_FULL_ATTENTION_SPECS,
    *("AttentionSpec", "SlidingWindowSpec", "SlidingWindowMLASpec", "ChunkedLocalAttentionSpec"),
    "MambaSpec",
)
_MLA_SPECS = ("MLAAttentionSpec", "SlidingWindowMLASpec", "SelfAddressedMLASpec")
_GROUP_FIELDS = (
    *("layer_names", "kv_cache_spec", "kv_cache_specs", "unprojected_specs", "manager_config"),
    *("block_size", "dcp_sharded", "is_eagle_group", "host_resident", "enable_kv_transfer"),
)
_MANAGER_PARAMETERS = (
    *("sliding_window", "extra_retained_tokens", "same_step_hits", "enable_prefix_caching"),
    *("num_speculative_blocks", "num_prefill_checkpoint_blocks", "prefill_checkpoint_alignment"),
    *("prefill_chunk_alignment", "attention_chunk_size", "bounded_replay", "rebuilt_by_replay"),
)


class KVGroup(NamedTuple):
    """Layers that share a table of pages."""

    specs: dict[str, Any]
    """vLLM's description of the cache of each of this rank's layers, by the layer's name."""
    is_reusable: bool
    """Otherwise a hit in vLLM's own cache brings none of its pages, as with a ring buffer."""
    is_full_attention: bool
    is_replicated: bool
    """Every tensor-parallel rank has the same bytes, as under MLA, unless they split the tokens."""
    may_split_tokens: bool
    """Decode context parallelism would deal its tokens out to the ranks."""

    def unknown_layers(self) -> dict[str, Any]:
        """The specs that are taken on trust, since they describe only bytes."""
        return {name: s for name, s in self.specs.items() if type(s).__name__ not in _KNOWN_SPECS}


def read(kv_cache: Any) -> list[KVGroup]:
    """Raises NotCacheable. One rank's refusal is enough, so each checks only its own layers."""
    if not kv_cache.kv_cache_groups:
        raise NotCacheable("the model has no KV cache")
    return [_group(group) for group in kv_cache.kv_cache_groups]


def every_spec(group: Any) -> list[Any]:
    """In the scheduler, vLLM may keep only one spec of a group whose layers differ."""
    if hasattr(group, "manager_config"):
        return list(group.kv_cache_specs.values())
    shared = group.kv_cache_spec
    return list(getattr(shared, "kv_cache_specs", {}).values()) or [shared]


def policy(group: Any) -> Any:
    """The object whose fields say how the group's pages are kept."""
    if hasattr(group, "manager_config"):
        return group.manager_config.params
    return every_spec(group)[0]


def is_reusable(group: Any) -> bool:
    return bool(getattr(getattr(group, "kv_cache_spec", group), "prefix_cacheable", True))


def _group(group: Any) -> KVGroup:
    if has_manager := hasattr(group, "manager_config"):
        specs = group.kv_cache_specs
        is_full_attention = group.manager_cls.__name__ == "FullAttentionManager"
        _check_fields(policy(group), _MANAGER_PARAMETERS, group.manager_cls.__name__)
    else:
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        specs = {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}
        is_full_attention = type(policy(group)).__name__ in _FULL_ATTENTION_SPECS
    if getattr(group, "host_resident", False) or not getattr(group, "enable_kv_transfer", True):
        raise NotCacheable("vLLM keeps a KV group of this model from connectors")
    _check_fields(group, _GROUP_FIELDS, "a KV group")
    for spec in every_spec(group) if is_reusable(group) else ():
        _check_spec(spec, has_manager)
    # The releases without managers never shard an MLA cache, and have no `max_tp_shards`.
    default_shards = None if has_manager else 1
    is_replicated = all(
        type(spec).__name__ in _MLA_SPECS and getattr(spec, "max_tp_shards", default_shards) == 1
        for spec in specs.values()
    )
    may_split_tokens = any(getattr(spec, "dcp_sharded", True) for spec in specs.values())
    return KVGroup(specs, is_reusable(group), is_full_attention, is_replicated, may_split_tokens)


def _check_spec(spec: Any, has_manager: bool) -> None:
    name = type(spec).__name__
    is_plain_bytes = has_manager and spec.has_layer_views and name != "HiddenStateCacheSpec"
    if not (name in _KNOWN_SPECS or is_plain_bytes):
        raise NotCacheable(f"the kind of cache {name} is not supported")
    if getattr(spec, "non_causal", False):
        raise NotCacheable("attention is not causal, so a prefix's KV depends on what follows")
    # A compressed state is written when its last token is, so a block must end where one does.
    tokens = getattr(spec, "tokens_per_state", 1)
    if tokens > 0 and (tokens < 1 or spec.block_size % tokens):
        raise NotCacheable(f"a block of {spec.block_size} tokens has states of {tokens} tokens")


def _check_fields(value: Any, known: tuple[str, ...], what: str) -> None:
    """An unknown field that differs from its default may mean a new kind of cache."""
    for field in dataclasses.fields(value):
        factory, given = field.default_factory, getattr(value, field.name)
        default = field.default if factory is dataclasses.MISSING else factory()
        if field.name not in known and given != default:
            raise NotCacheable(f"{what} with {field.name}={given!r} is not a known kind of cache")
