"""Picks the settings that change KV bytes or their meaning. They are hashed into the namespace.

Every name and value in these dictionaries is hashed, so a change here loses all stored blocks.
"""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

from kvcache_connector.client.digests import without_provenance
from kvcache_connector.client.log import logger
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.identity import unknown_settings

_MODEL_SETTINGS = (
    *("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl"),
    *("model_class_overrides", "architecture", "convert_type", "code_revision"),
)
_CACHE_SETTINGS = (
    *("cache_dtype", "kv_cache_dtype_skip_layers", "kv_cache_layout", "sliding_window"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "sliding_window_cache_dtype"),
)
_LOAD_SETTINGS = ("load_format", "model_loader_extra_config", "ignore_patterns")
_MEDIA_SETTINGS = (
    *("language_model_only", "media_io_kwargs", "mm_processor_kwargs", "mm_hasher_algorithm"),
    *("video_pruning_rate", "video_pruning_method", "mm_device_do_normalize"),
    *("mm_encoder_attn_backend", "mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
)
_LORA_SETTINGS = (
    *("lora_dtype", "target_modules", "enable_tower_connector_lora"),
    *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
    *("enable_embedding_modules", "max_expert_lora_rank"),
)
_TOKEN_SPLIT_SETTINGS = (
    *("decode_context_parallel_size", "cp_kv_cache_interleave_size"),
    "dcp_kv_cache_interleave_size",
)
# These must exist. They are properties, so a renamed one would not show up as an unknown setting.
_DERIVED = ("architecture", "convert_type")


def of_engine(config: VllmConfig) -> dict[str, Any]:
    """No path or pool size is included, so engines that differ only in those share blocks."""
    facts = {
        "vllm": _vllm_build(),
        "models": [_model_facts(*model) for model in engine_config.models(config)],
        "lookahead": versions.lookahead_tokens(config),
        "cache": _pick(config.cache_config, _CACHE_SETTINGS),
        "conv_states": os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT"),
    }
    if unknown := unknown_settings.find(config):
        names = ", ".join(sorted(unknown))
        logger.info("kvcache: engines share blocks only if these new settings agree: %s", names)
        facts["unknown"] = unknown
    return facts


def _vllm_build() -> str:
    """vLLM's version. A checkout that was never built has none, so its source is hashed."""
    if vllm.__version__[:1].isdigit():
        return str(vllm.__version__)
    sources = sorted(Path(vllm.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _model_facts(model: Any, load: Any) -> dict[str, Any]:
    model_file = without_provenance(model.hf_config.to_dict())
    return {
        "config": model_file,
        "model": _pick(model, _MODEL_SETTINGS),
        "load": _pick(load, _LOAD_SETTINGS),
        "media": _pick(model.multimodal_config, _MEDIA_SETTINGS),
        "seed": model.seed if load.load_format == "dummy" else None,
        # LongRoPE picks its frequencies by the engine's longest context, not the request's.
        "max_model_len": model.max_model_len if "long_factor" in repr(model_file) else None,
    }


def of_lora(config: VllmConfig) -> dict[str, Any]:
    return _pick(config.lora_config, _LORA_SETTINGS)


def of_rank(
    config: VllmConfig, tensors: Mapping[str, Sequence[Any]], groups: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The attention backends are included, since they can order equal shapes differently."""
    layers = config.compilation_config.static_forward_context
    return {
        **_token_split(config),
        "backends": sorted(
            backend.full_cls_name() for backend in get_current_attn_backends(config)
        ),
        "layers": [
            {
                "name": name,
                "device": tensor.device.type,
                "dtype": str(tensor.dtype),
                "shape": list(tensor.shape[1:]),
                # Only the order of the strides counts, since the outer ones grow with the pool.
                "order": sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis)),
                "instruction_set": getattr(layers.get(name), "isa", None),
            }
            for name, own in tensors.items()
            for tensor in own
        ],
        "groups": [{name: _spec_facts(spec) for name, spec in specs.items()} for specs in groups],
    }


def _token_split(config: VllmConfig) -> dict[str, Any]:
    """Which of a block's tokens each rank has under decode context parallelism."""
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size == 1:
        return {}
    draft = _pick(config.speculative_config, ("draft_decode_context_parallel_size",))
    return {"token_split": _pick(parallel, _TOKEN_SPLIT_SETTINGS) | draft}


def _spec_facts(spec: Any) -> dict[str, Any]:
    # The stride between pages is no part of a page, and its repr may hold an address.
    fields = (f.name for f in dataclasses.fields(spec) if f.name != "block_stride_alignment")
    return {"class": type(spec).__name__, **_pick(spec, tuple(fields))}


def _pick(settings: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """A missing setting is skipped. If it was renamed, it is hashed as an unknown setting."""
    wanted = (name for name in names if name in _DERIVED or hasattr(settings, name))
    return {} if settings is None else {name: getattr(settings, name) for name in wanted}
