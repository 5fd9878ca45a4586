"""Asks vLLM's own managers which pages of each KV group a hit needs.

A manager says how many leading tokens the model skips after any number of tokens. The connector
finds the rule behind those answers, so a new manager of such a rule needs only its name here.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.parts import CacheKind, hit_unit
from kvcache_connector.vllm.compat import kv_groups, versions

# In these, a page's bytes depend on the prefix alone, and only leading pages are ever freed.
# They are matched by exact name, since a subclass has rules of its own.
_ATTENTION_MANAGERS = (
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
)
_LONGER_THAN_ANY_PROMPT = 1 << 32
_TURN_ON_PREFIX_CACHING = "add --enable-prefix-caching"


def of_groups(config: VllmConfig, kv_cache_manager: Any) -> list[CacheKind | None]:
    """None stands for a group that vLLM rebuilds by itself after a hit. Raises NotCacheable."""
    groups = kv_cache_manager.kv_cache_config.kv_cache_groups
    managers = kv_cache_manager.coordinator.single_type_managers
    if versions.OLD_INTERFACE and (len(groups) > 1 or any(map(_skips_tokens, managers))):
        raise NotCacheable(
            "vLLM 0.19 cannot recover from a failed load of several KV groups, a sliding window or "
            "a recurrent state",
            "use vLLM 0.30 or later, or for a model that mixes windows with full attention add "
            "--disable-hybrid-kv-cache-manager",
        )
    kinds = [_kind(group, manager) for group, manager in zip(groups, managers, strict=True)]
    if not any(kinds):
        raise NotCacheable("the model has no KV cache that a later request could use")
    # Only vLLM's own prefix cache shows that the model can resume without such a group.
    if None in kinds and not config.cache_config.enable_prefix_caching:
        raise NotCacheable(
            "a part of this model's cache belongs to one request, and vLLM's prefix cache is off",
            _TURN_ON_PREFIX_CACHING,
        )
    specs = (spec for group in groups for spec in kv_groups.every_spec(group))
    return _with_packed_windows(kinds) if any(map(_is_of_compressed_model, specs)) else kinds


def _kind(group: Any, manager: Any) -> CacheKind | None:
    if not kv_groups.is_reusable(group):
        return None
    # Under decode context parallelism, the manager's block has the tokens of all ranks' pages.
    name, block_tokens = type(manager).__name__, manager.block_size
    if name in _ATTENTION_MANAGERS:
        return attention_kind(block_tokens, manager.get_num_skipped_tokens)
    if name != "MambaManager":
        raise NotCacheable(f"the kind of cache that {name} keeps is not supported")
    policy = kv_groups.policy(group)
    mode = getattr(policy, "mamba_cache_mode", None)
    if not getattr(policy, "enable_prefix_caching", mode == "align"):
        raise NotCacheable(
            "a recurrent model leaves no state without --enable-prefix-caching",
            _TURN_ON_PREFIX_CACHING,
        )
    return CacheKind(block_tokens, 1, is_recurrent=True)


def attention_kind(block_tokens: int, skipped: Callable[[int], int]) -> CacheKind:
    """`skipped` gives how many leading tokens the model no longer reads after so many tokens."""
    first = bisect.bisect_left(range(_LONGER_THAN_ANY_PROMPT), 1, key=skipped)
    if first == _LONGER_THAN_ANY_PROMPT:
        return CacheKind(block_tokens)
    samples = [first * times + more for times in (1, 2, 3, 1000) for more in (-1, 0, 1)]
    if all(skipped(tokens) == tokens - (first - 1) for tokens in samples):
        return CacheKind(block_tokens, max(first - 1, 1))
    if all(skipped(tokens) == tokens - tokens % first for tokens in samples):
        return CacheKind(block_tokens, first, is_chunked=True)
    raise NotCacheable("its attention skips tokens by neither a sliding window nor chunks")


def _skips_tokens(manager: Any) -> bool:
    return bool(manager.get_num_skipped_tokens(_LONGER_THAN_ANY_PROMPT))


def _is_of_compressed_model(spec: Any) -> bool:
    return getattr(spec, "tokens_per_state", 1) > 1 or bool(getattr(spec, "model_version", None))


def _with_packed_windows(kinds: Sequence[CacheKind | None]) -> list[CacheKind | None]:
    """Makes one block of each short window at whose end a hit can end.

    A compressor keeps a few tokens in each page, of which a hit needs as few as one in 32. Other
    models keep a block for each page, since that is how users have stored them.
    """
    unit = hit_unit(kinds)

    def packed(kind: CacheKind) -> CacheKind:
        is_window = kind.is_sparse and not (kind.is_recurrent or kind.is_chunked)
        if is_window and kind.block_tokens < unit and (kind.window_tokens or 0) <= unit:
            return kind._replace(block_tokens=unit, page_tokens=kind.block_tokens)
        return kind

    return [kind and packed(kind) for kind in kinds]
