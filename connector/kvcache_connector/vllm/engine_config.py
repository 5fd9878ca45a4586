"""Reads how the engine is set up, in the same way on every release of vLLM."""

from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.vllm.compat import versions

_SPECULATION_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")
_SPECULATION_WITH_KV = ("draft_model", "eagle", "eagle3", "mtp")


def check_supported(config: VllmConfig) -> None:
    """Raises NotCacheable unless copying pages restores all the state that a prefix leaves."""
    versions.check_release(config)
    if (runner := config.model_config.runner_type) != "generate":
        raise NotCacheable(f"only generative models are supported, not the {runner} runner")
    parallel, scheduling = config.parallel_config, config.scheduler_config
    if parallel.prefill_context_parallel_size > 1:
        raise NotCacheable(
            "prefill context parallelism is not supported",
            "leave out --prefill-context-parallel-size",
        )
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise NotCacheable(
            "each rank has a scheduler of its own, and they could disagree on a hit",
            "use --distributed-executor-backend mp or ray",
        )
    # vLLM can then take back a chunk that it has scheduled, and keep its pages as if computed.
    if scheduling.policy == "priority" and scheduling.long_prefill_token_threshold > 0:
        raise NotCacheable(
            "priority scheduling with long_prefill_token_threshold is not supported",
            "add --long-prefill-token-threshold 0, or use --scheduling-policy fcfs",
        )
    methods = (*_SPECULATION_WITHOUT_KV, *_SPECULATION_WITH_KV)
    if (speculation := config.speculative_config) is not None and speculation.method not in methods:
        raise NotCacheable(
            f"speculative decoding with {speculation.method} is not supported",
            f"give --speculative-config one of the methods {', '.join(methods)}",
        )
    layers = config.compilation_config.static_forward_context.values()
    is_prefix_lm = any("PrefixLM" in type(layer).__name__ for layer in layers)
    if is_prefix_lm or getattr(config.attention_config, "use_non_causal", False):
        raise NotCacheable("attention is not causal, so a prefix's KV depends on what follows")


def rank() -> int:
    """This worker's rank within the engine, counted through the pipeline stages in order."""
    stage = get_tp_group()
    return int(get_pp_group().rank_in_group * stage.world_size + stage.rank_in_group)


def draft_tokens(config: VllmConfig) -> int:
    speculation = config.speculative_config
    return 0 if speculation is None else int(speculation.num_speculative_tokens)


def models(config: VllmConfig) -> list[tuple[Any, Any]]:
    """The model config and load config of each model that writes KV, a draft model included."""
    found = [(config.model_config, config.load_config)]
    speculation = config.speculative_config
    if speculation is not None and speculation.method in _SPECULATION_WITH_KV:
        load = speculation.draft_load_config or config.load_config
        found.append((speculation.draft_model_config, load))
    return found


def has_draft_kv(config: VllmConfig) -> bool:
    return len(models(config)) > 1


def writes_draft_kv(config: VllmConfig, rank: int) -> bool:
    """Whether this rank runs a draft model. That writes KV after the step's forward pass."""
    parallel = config.parallel_config
    stage = rank // parallel.tensor_parallel_size
    return has_draft_kv(config) and bool(stage == parallel.pipeline_parallel_size - 1)


def engine_name(config: VllmConfig) -> str:
    return f"vllm-{str(config.kv_transfer_config.engine_id)[:8]}"


def is_data_parallel(config: VllmConfig) -> bool:
    """Such engines may step in lockstep, so one that waits holds up the others."""
    return bool(config.parallel_config.data_parallel_size > 1)


def runs_in_callers_process() -> bool:
    """Whether the engine runs inside the user's script. It then takes no step while idle."""
    return not envs.VLLM_ENABLE_V1_MULTIPROCESSING


def may_update_weights(config: VllmConfig) -> bool:
    return config.weight_transfer_config is not None


def may_swap_adapters() -> bool:
    """Whether adapters can be replaced. The scheduler learns of that later than the workers."""
    return bool(envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING)
