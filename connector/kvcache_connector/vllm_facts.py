"""What the connector reads from vLLM's configuration, in the same way in each release."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

from kvcache_connector import unknown_settings, vllm_versions
from kvcache_connector.errors import NotCacheable
from kvcache_connector.log import logger

_SPECULATION_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")
_SPECULATION_WITH_KV = ("draft_model", "eagle", "eagle3", "mtp")
_LOADERS_OF_MODEL_FILES = (
    *("auto", "hf", "mistral", "npcache", "pt", "safetensors", "sharded_state", "gguf"),
    *("bitsandbytes", "fastsafetensors", "instanttensor", "runai_streamer"),
)
_ENTRY_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "consolidated.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_config.json", "config.json"),
)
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
# These are properties, which no search for unknown settings would find if they were renamed.
_DERIVED = ("architecture", "convert_type")
SEVERAL_HOSTS = "the engine's ranks are on several hosts, and a daemon serves one"
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")


def check_supported(config: VllmConfig) -> None:
    """Raises NotCacheable unless a page's bytes are all the state that its tokens leave."""
    vllm_versions.check_release(config)
    if (runner := config.model_config.runner_type) != "generate":
        raise NotCacheable(f"only generative models are supported, not the {runner} runner")
    for kind in ("prefill_context", "decode_context"):
        if getattr(config.parallel_config, f"{kind}_parallel_size") > 1:
            raise NotCacheable(f"{kind.replace('_', ' ')} parallelism is not supported")
    parallel, scheduling = config.parallel_config, config.scheduler_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise NotCacheable("each rank has a scheduler of its own, and they could disagree on a hit")
    if parallel.nnodes_within_dp > 1:
        raise NotCacheable(SEVERAL_HOSTS)
    # vLLM can then take back a chunk that it has scheduled, and keep its pages as if computed.
    if scheduling.policy == "priority" and scheduling.long_prefill_token_threshold > 0:
        raise NotCacheable("priority scheduling with long_prefill_token_threshold is not supported")
    if (speculation := config.speculative_config) is not None:
        if speculation.method not in (*_SPECULATION_WITHOUT_KV, *_SPECULATION_WITH_KV):
            raise NotCacheable(f"speculative decoding with {speculation.method} is not supported")
        if vllm_versions.lookahead_tokens(config) > 1:
            raise NotCacheable("speculative decoding with several MTP modules is not supported")
    layers = config.compilation_config.static_forward_context.values()
    is_prefix_lm = any("PrefixLM" in type(layer).__name__ for layer in layers)
    if is_prefix_lm or getattr(config.attention_config, "use_non_causal", False):
        raise NotCacheable("attention is not causal, so a prefix's KV depends on what follows")


def rank() -> int:
    """Within the engine, stage after stage."""
    stage = get_tp_group()
    return int(get_pp_group().rank_in_group * stage.world_size + stage.rank_in_group)


def draft_tokens(config: VllmConfig) -> int:
    speculation = config.speculative_config
    return 0 if speculation is None else int(speculation.num_speculative_tokens)


def models(config: VllmConfig) -> list[tuple[Any, Any]]:
    """The config and the loader's config of each model that writes KV."""
    found = [(config.model_config, config.load_config)]
    speculation = config.speculative_config
    if speculation is not None and speculation.method in _SPECULATION_WITH_KV:
        load = speculation.draft_load_config or config.load_config
        found.append((speculation.draft_model_config, load))
    return found


def has_draft_kv(config: VllmConfig) -> bool:
    return len(models(config)) > 1


def writes_draft_kv(config: VllmConfig, rank: int) -> bool:
    """A draft model runs on the last pipeline stage, after the step's forward pass."""
    parallel = config.parallel_config
    stage = rank // parallel.tensor_parallel_size
    return has_draft_kv(config) and bool(stage == parallel.pipeline_parallel_size - 1)


def engine_name(config: VllmConfig) -> str:
    return f"vllm-{str(config.kv_transfer_config.engine_id)[:8]}"


def started_ns(config: VllmConfig) -> int:
    """A moment before the engine read any weights."""
    stamp = str(config.instance_id).partition("_")[0]  # Ray appends the data-parallel rank.
    if stamp.isdigit() and 0 < time.time_ns() - int(stamp) < 365 * 86_400 * 10**9:
        return int(stamp)
    raise NotCacheable("vLLM's start time is unknown, so its weights cannot be identified")


def runs_in_callers_process() -> bool:
    """Such an engine takes no step once its last request has ended."""
    return not envs.VLLM_ENABLE_V1_MULTIPROCESSING


def may_update_weights(config: VllmConfig) -> bool:
    return config.weight_transfer_config is not None


def may_swap_adapters() -> bool:
    """A swap takes effect in the workers at once, and the scheduler learns of it only later."""
    return bool(envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING)


def memo_folder() -> Path:
    return Path(envs.VLLM_CACHE_ROOT) / "kvcache" / "fingerprints"


def weights_path(config: VllmConfig, model: Any, load: Any) -> tuple[Path, bool]:
    """Where a model's files are, and whether the hub's cache keeps them from changing."""
    if load.load_format not in _LOADERS_OF_MODEL_FILES or model.model_weights:
        raise NotCacheable(f"the weights do not come from local files (loader {load.load_format})")
    if getattr(config, "model_share_config", None) is not None:
        raise NotCacheable("the weights may come from another engine instead of local files")
    if (local := Path(model.model)).exists():
        return local, False
    # The commit that vLLM loaded, since another process may have moved the branch since.
    commit = getattr(model.revision, "resolved", model.revision)
    return hub_folder(model.model, commit, load.download_dir), True


def hub_folder(repository: str, revision: str | None = None, cache: str | None = None) -> Path:
    """Where the hub's cache has this repository. Never uses the network."""
    if envs.VLLM_USE_MODELSCOPE:
        raise NotCacheable(f"{repository!r} comes from ModelScope, whose cache is not supported")
    for name in _ENTRY_FILES:
        try:
            found = huggingface_hub.try_to_load_from_cache(repository, name, cache, revision)
        except (OSError, ValueError):
            break
        if isinstance(found, str):
            return Path(found).parent
    raise NotCacheable(f"{repository!r} is neither a local path nor in the hub's cache")


def engine_facts(config: VllmConfig) -> dict[str, Any]:
    """The settings that change KV bytes or their meaning. No path or pool size is among them."""
    facts = {
        "vllm": _build(),
        "models": [_model_facts(*model) for model in models(config)],
        "lookahead": vllm_versions.lookahead_tokens(config),
        "cache": _pick(config.cache_config, _CACHE_SETTINGS),
        "conv_states": os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT"),
    }
    if unknown := unknown_settings.find(config):
        names = ", ".join(sorted(unknown))
        logger.info("kvcache: engines share blocks only if these new settings agree: %s", names)
        facts["unknown"] = unknown
    return facts


def _build() -> str:
    """vLLM's version. A checkout that was never built has none, so its source stands for it."""
    if vllm.__version__[:1].isdigit():
        return str(vllm.__version__)
    sources = sorted(Path(vllm.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _model_facts(model: Any, load: Any) -> dict[str, Any]:
    model_file = _without_provenance(model.hf_config.to_dict())
    return {
        "config": model_file,
        "model": _pick(model, _MODEL_SETTINGS),
        "load": _pick(load, _LOAD_SETTINGS),
        "media": _pick(model.multimodal_config, _MEDIA_SETTINGS),
        "seed": model.seed if load.load_format == "dummy" else None,
        # LongRoPE picks its frequencies by the engine's longest context, not the request's.
        "max_model_len": model.max_model_len if "long_factor" in repr(model_file) else None,
    }


def lora_facts(config: VllmConfig) -> dict[str, Any]:
    return _pick(config.lora_config, _LORA_SETTINGS)


def rank_facts(
    config: VllmConfig, tensors: Mapping[str, Sequence[Any]], groups: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Equal shapes can hide different byte orders, which the backend decides."""
    layers = config.compilation_config.static_forward_context
    return {
        "backends": sorted(
            backend.full_cls_name() for backend in get_current_attn_backends(config)
        ),
        "layers": [
            {
                "name": name,
                "device": tensor.device.type,
                "dtype": str(tensor.dtype),
                "shape": list(tensor.shape[1:]),
                # The order alone, since an outer stride grows with the engine's pool.
                "order": sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis)),
                "instruction_set": getattr(layers.get(name), "isa", None),
            }
            for name, own in tensors.items()
            for tensor in own
        ],
        "groups": [{name: _spec_facts(spec) for name, spec in specs.items()} for specs in groups],
    }


def _spec_facts(spec: Any) -> dict[str, Any]:
    # The stride between pages is no part of a page, and its repr may hold an address.
    fields = (f.name for f in dataclasses.fields(spec) if f.name != "block_stride_alignment")
    return {"class": type(spec).__name__, **_pick(spec, tuple(fields))}


def _pick(settings: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """A setting may be absent, since under another name it would be an unknown setting."""
    wanted = (name for name in names if name in _DERIVED or hasattr(settings, name))
    return {} if settings is None else {name: getattr(settings, name) for name in wanted}


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(k): _without_provenance(v) for k, v in value.items() if k not in _PROVENANCE}
