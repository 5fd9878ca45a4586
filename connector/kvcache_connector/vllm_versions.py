"""All that differs between the supported releases of vLLM. A new release changes this module.

0.19 lacks hooks that later ones have. 0.35 describes a KV group by its manager, and no longer by
the class of its spec.
"""

import importlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from kvcache_connector.errors import NotCacheable
from kvcache_connector.parts import Kind

SUPPORTED = ("0.19", "0.32", "0.35")
RELEASE = re.sub(r"^(\d+\.\d+).*", r"\1", vllm.__version__)
_OLDEST = RELEASE == "0.19"

STEPS_UNTIL_COPIES_END = not _OLDEST
"""Otherwise an engine takes one step after its last request, and stops."""
RESERVES_ROOM_FOR_LOADS = not _OLDEST
NAMES_LAYOUTS_BY_AXES = not _OLDEST
NEEDS_WORKER_STATS = _OLDEST
"""It asks the scheduler's side for figures only in a step in which a worker has sent some."""

ABSENT_SETTINGS = {
    "0.19": (
        *("quantization_config", "model_class_overrides", "kv_cache_layout"),
        *("mm_hasher_algorithm", "video_pruning_method", "mm_device_do_normalize"),
        *("mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
        *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
        *("enable_embedding_modules", "max_expert_lora_rank"),
    ),
    "0.32": ("enable_embedding_modules", "max_expert_lora_rank"),
}.get(RELEASE, ())
"""Of those that go into a namespace. They are listed so that a renamed one is not lost unseen."""

# By exact name: a subclass has rules of its own.
_MANAGERS_OF_SPECS = {
    "FullAttentionSpec": "FullAttentionManager",
    "MLAAttentionSpec": "FullAttentionManager",
    "SlidingWindowSpec": "SlidingWindowManager",
    "MambaSpec": "MambaManager",
}
_SPECS = (*_MANAGERS_OF_SPECS, "AttentionSpec")


class Group(NamedTuple):
    """Layers that share a table of pages."""

    kind: Kind
    specs: dict[str, Any]
    """Of this rank's layers, by name."""


def check_release(config: VllmConfig) -> None:
    """Raises NotCacheable if this vLLM cannot serve this configuration from a connector."""
    if RELEASE not in SUPPORTED:
        known = ", ".join(SUPPORTED)
        raise NotCacheable(f"this connector supports vLLM {known}, and not {vllm.__version__}")
    model = config.model_config
    if model.enable_return_routed_experts if _OLDEST else config.aux_output_config.enabled:
        raise NotCacheable("the experts that a token was routed to are not part of its KV")
    if not _OLDEST:
        if model.is_diffusion:
            raise NotCacheable("a diffusion model rewrites its KV")
        if config.cache_config.use_replayssm:
            raise NotCacheable("use_replayssm keeps recurrent state outside the pages")
        if custom := getattr(config.speculative_config, "custom_method", None):
            raise NotCacheable(f"speculative decoding with {custom} is not supported")
        return
    if config.parallel_config.pipeline_parallel_size > 1:
        raise NotCacheable("vLLM 0.19 does not tell a connector about each pipeline stage")
    if model.enable_sleep_mode:
        raise NotCacheable("vLLM 0.19 does not reset a connector in sleep, when weights may change")
    if config.scheduler_config.policy == "priority":
        raise NotCacheable("in vLLM 0.19 a load could block a request of higher priority for good")
    if config.cache_config.calculate_kv_scales:
        raise NotCacheable("calculate_kv_scales makes KV depend on the engine's first request")


def groups(kv_cache: Any) -> list[Group]:
    """Raises NotCacheable for a kind of cache that the connector does not understand."""
    found = [_group(group) for group in kv_cache.kv_cache_groups]
    if not found:
        raise NotCacheable("the model has no KV cache")
    if _OLDEST and (len(found) > 1 or found[0].kind.is_sparse):
        raise NotCacheable(
            "vLLM 0.19 cannot recover from a failed load of several KV groups, a sliding window or "
            "a recurrent state; --disable-hybrid-kv-cache-manager makes one group of a model that "
            "mixes windows with full attention"
        )
    return found


def _group(group: Any) -> Group:
    if RELEASE == "0.35":
        specs, every_spec = group.kv_cache_specs, group.distinct_specs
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
    if not (reusable and getattr(group, "enable_kv_transfer", True)) or getattr(
        group, "host_resident", False
    ):
        raise NotCacheable("vLLM keeps a KV group of this model from connectors")
    if manager == "FullAttentionManager":
        return Group(Kind(block_tokens), specs)
    if manager == "SlidingWindowManager":
        reach = policy.sliding_window - 1 + getattr(policy, "extra_retained_tokens", 0)
        return Group(Kind(block_tokens, max(reach, 1)), specs)
    if manager != "MambaManager":
        raise NotCacheable(f"the kind of cache that {manager} keeps is not supported")
    if not keeps_states:
        raise NotCacheable("a recurrent model leaves no state without --enable-prefix-caching")
    return Group(Kind(block_tokens, 1, is_recurrent=True), specs)


def _check_spec(spec: Any) -> None:
    if (name := type(spec).__name__) not in _SPECS:
        raise NotCacheable(f"the kind of cache {name} is not supported")
    if getattr(spec, "non_causal", False):
        raise NotCacheable("attention is not causal, so a prefix's KV depends on what follows")
    compressed = name != "MambaSpec" and getattr(spec, "tokens_per_state", 1) != 1
    if compressed or getattr(spec, "model_version", None):
        raise NotCacheable("a cache that compresses several tokens into one is not supported")


def is_equal_on_all_ranks(spec: Any) -> bool:
    """Under tensor parallelism."""
    is_mla = type(spec).__name__ == "MLAAttentionSpec"
    return is_mla and (_OLDEST or spec.max_tp_shards == 1)


def paged_tensors(tensors: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each layer's tensors, with pages along the first axis."""

    def split(tensor: Any) -> list[Any]:
        keys_then_values = _OLDEST and tensor.shape[0] == 2
        return list(tensor.unbind()) if keys_then_values else [tensor]

    return {name: split(tensor) for name, tensor in tensors.items()}


def lookahead_tokens(config: VllmConfig) -> int:
    """How many tokens after its own a draft layer's KV depends on."""
    if _OLDEST:
        speculation = config.speculative_config
        return int(speculation is not None and speculation.use_eagle())
    return int(config.num_prefill_lookahead_tokens)


def must_compute_everything(request: Request) -> bool:
    """As for the logprobs of its prompt."""
    if RELEASE == "0.35":
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def token_mask(request: Request) -> list[bool]:
    """Which places of a prompt with embeddings hold tokens instead. Empty if none can."""
    return [] if _OLDEST else request.prompt_is_token_ids or []


def has_fused_experts(lora: Any) -> bool:
    return not _OLDEST and bool(lora.is_3d_lora_weight)


def keep_state_at(request: Request, tokens: int) -> None:
    """Asks vLLM to end a chunk here if it has to, and to cache the window or state that is left."""
    request.shared_prefix_boundary = max(request.shared_prefix_boundary, tokens)


def correct_hit_figures(request: Request, local_tokens: int, loaded_tokens: int) -> None:
    """Later releases count a load when it is promised. 0.19 takes back what did not arrive."""
    if not _OLDEST and request.prefill_stats is not None and request.num_preemptions == 0:
        request.prefill_stats.set(request.num_prompt_tokens, local_tokens, loaded_tokens)


def close_hit_figures(request: Request) -> None:
    """0.19 leaves -1 for a request that fails in its load, which kills its API server."""
    if _OLDEST:
        request.num_cached_tokens = max(request.num_cached_tokens, 0)


def transfer_results(loaded: set[str], failed: set[str]) -> Any:
    """0.19 never asks for these."""
    return base.KVConnectorTransferResults(finished_recving=loaded, failed_recving=failed)


def event_extra_keys(request: Request, tokens: range) -> tuple[Any, ...] | None:
    """What besides its tokens vLLM's own event would say of a block."""
    keys = [kv_cache_utils.generate_block_hash_extra_keys(request, tokens.start, tokens.stop, 0)[0]]
    untagged: list[Any] | None = keys if _OLDEST else kv_cache_utils.to_event_extra_keys(keys)
    return untagged[0] if untagged else None


def make_event(kind: Any, **fields: Any) -> Any:
    """Without the fields that came after this release."""
    return kind(**{name: fields[name] for name in fields.keys() & kind.__struct_fields__})


def host_memory_hit_source() -> Any:
    """The label of loaded tokens in vLLM's metrics."""
    try:
        return importlib.import_module("vllm.v1.metrics.cache_hit_source").CacheHitSource.HOST
    except ImportError:
        return None
