"""What differs between releases of vLLM. Each is detected by its feature, not by a version number.

`kv_groups.py` has the differences in how KV groups are described.
"""

import array
import importlib
from collections.abc import Mapping
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.vllm.compat import requirements

OLD_INTERFACE = requirements.has_old_interface()
"""This vLLM has the connector interface of 0.19, which lacks some later hooks."""

STEPS_UNTIL_COPIES_END = not OLD_INTERFACE
"""Otherwise an engine takes one step after its last request, and stops."""
RESERVES_PAGES_FOR_LOADS = not OLD_INTERFACE
"""It starts a load only if the request will also have the pages to run."""
NAMES_LAYOUTS_BY_AXES = not OLD_INTERFACE
NEEDS_WORKER_STATS = OLD_INTERFACE
"""It asks the scheduler's side for stats only in a step in which a worker has sent some."""
POLLS_FOR_TRANSFERS = hasattr(base.KVConnectorBase_V1, "supports_transfer_polling")

_UPGRADE = "use vLLM 0.30 or later"


def check_release(config: VllmConfig) -> None:
    """Raises NotCacheable if this vLLM cannot serve this configuration from a connector."""
    model, aux_output = config.model_config, getattr(config, "aux_output_config", None)
    if model.enable_return_routed_experts if aux_output is None else aux_output.enabled:
        raise NotCacheable(
            "the experts that a token was routed to are not part of its KV",
            "leave out --enable-return-routed-experts",
        )
    if not OLD_INTERFACE:
        if model.is_diffusion:
            raise NotCacheable("a diffusion model rewrites its KV")
        if config.cache_config.use_replayssm:
            raise NotCacheable(
                "use_replayssm keeps recurrent state outside the pages", "leave out --use-replayssm"
            )
        if custom := getattr(config.speculative_config, "custom_method", None):
            raise NotCacheable(f"speculative decoding with {custom} is not supported")
        return
    if config.parallel_config.pipeline_parallel_size > 1:
        raise NotCacheable(
            "vLLM 0.19 does not tell a connector about each pipeline stage", _UPGRADE
        )
    if model.enable_sleep_mode:
        raise NotCacheable(
            "vLLM 0.19 does not reset a connector in sleep, when weights may change",
            f"leave out --enable-sleep-mode, or {_UPGRADE}",
        )
    if config.scheduler_config.policy == "priority":
        raise NotCacheable(
            "in vLLM 0.19 a load could block a request of higher priority for good",
            f"use --scheduling-policy fcfs, or {_UPGRADE}",
        )
    if config.cache_config.calculate_kv_scales:
        raise NotCacheable(
            "calculate_kv_scales makes KV depend on the engine's first request",
            "leave out --calculate-kv-scales",
        )


def paged_tensors(tensors: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each layer's tensors, with pages along the first axis."""

    def split(tensor: Any) -> list[Any]:
        keys_then_values = OLD_INTERFACE and tensor.shape[0] == 2
        return list(tensor.unbind()) if keys_then_values else [tensor]

    return {name: split(tensor) for name, tensor in tensors.items()}


def frees_pages_after_their_last_step() -> bool:
    """Whether a finished request keeps its pages until no step in flight can write them."""
    # Without `_connector_roles`, that depends on a MultiConnector's role, which a child cannot see.
    has_roles = hasattr(KVTransferConfig, "_connector_roles")
    scheduler = "vllm.v1.core.sched.scheduler:Scheduler"
    return has_roles and requirements.has(scheduler, "defer_block_free")


def lookahead_tokens(config: VllmConfig) -> int:
    """How many tokens after its own a draft layer's KV depends on."""
    if hasattr(config, "num_prefill_lookahead_tokens"):
        return int(config.num_prefill_lookahead_tokens)
    speculation = config.speculative_config
    if speculation is None or not speculation.use_eagle():
        return 0
    has_several_modules = not OLD_INTERFACE and speculation.use_multi_module_mtp()
    return int(speculation.num_speculative_tokens) if has_several_modules else 1


def replayed_tokens(scheduler: Any) -> int:
    """How many of any hit's last tokens vLLM computes again, to rebuild a window that it drops."""
    return int(getattr(scheduler, "prefix_replay_tokens", 0))


def must_compute_everything(request: Request) -> bool:
    """Whether the request may use no cache, as when it asks for its prompt's logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def prompt_tokens(request: Request) -> list[int] | bytes | None:
    """The prompt as the native module reads it fastest. From 0.36 on, vLLM keeps it in an array."""
    tokens = request.prompt_token_ids
    if isinstance(tokens, array.array) and tokens.typecode == "i":
        return tokens.tobytes()
    return tokens if tokens is None or isinstance(tokens, list) else list(tokens)


def token_mask(request: Request) -> list[bool]:
    """For a prompt with embeddings, which positions hold tokens instead. Empty if none can."""
    return [] if OLD_INTERFACE else request.prompt_is_token_ids or []


def has_fused_experts(lora: Any) -> bool:
    return not OLD_INTERFACE and bool(lora.is_3d_lora_weight)


def keep_state_at(request: Request, tokens: int) -> None:
    """Asks vLLM to keep the window or state after that many tokens, by ending a chunk there."""
    request.shared_prefix_boundary = max(request.shared_prefix_boundary, tokens)


def state_checkpoints(output: Any, request_id: str, pool: Any) -> dict[int, dict[int, Any]]:
    """The pages into which a step writes the request's recurrent states, by tokens and KV group."""
    checkpoints: dict[int, dict[int, Any]] = {}
    if not OLD_INTERFACE and (named := output.kv_connector_block_state) is not None:
        for group, page, tokens in named.boundary_state_offloads.get(request_id, ()):
            checkpoints.setdefault(tokens, {})[group] = pool.blocks[page]
    return checkpoints


def correct_hit_metrics(request: Request, local_tokens: int, loaded_tokens: int) -> None:
    """Takes what did not arrive out of vLLM's count of the hit. 0.19 does that by itself."""
    if not OLD_INTERFACE and request.prefill_stats is not None and request.num_preemptions == 0:
        request.prefill_stats.set(request.num_prompt_tokens, local_tokens, loaded_tokens)


def recount_queued_work(scheduler: Any, request: Request) -> None:
    """Later releases keep a sum of the tokens that waiting requests have yet to compute."""
    if hasattr(scheduler, "_refresh_queued_workload"):
        scheduler._refresh_queued_workload(request)


def transfer_results(loaded: set[str], failed: set[str]) -> Any:
    """The class is looked up only here, since 0.19 lacks it and never asks for these."""
    return base.KVConnectorTransferResults(finished_recving=loaded, failed_recving=failed)


def event_extra_keys(request: Request, tokens: range) -> tuple[Any, ...] | None:
    """What besides its tokens vLLM's own event would say of a block."""
    keys = [kv_cache_utils.generate_block_hash_extra_keys(request, tokens.start, tokens.stop, 0)[0]]
    # Releases that tag these keys for the hash take the tags off again for events.
    untagged: list[Any] | None = getattr(kv_cache_utils, "to_event_extra_keys", list)(keys)
    return untagged[0] if untagged else None


def event_cache_kind(cache_manager: Any, group: int) -> str:
    """What vLLM's own events call the kind of a group that has full attention."""
    described = getattr(cache_manager, "kv_cache_event_metadata", None)
    return str(described[group][0]) if described else "full_attention"


def make_event(kind: Any, **fields: Any) -> Any:
    """Builds an event, and leaves out the fields that this release does not have."""
    return kind(**{name: fields[name] for name in fields.keys() & kind.__struct_fields__})


def hit_sources(tiers: Mapping[str, int]) -> dict[Any, int]:
    """Labels loaded tokens for vLLM's metrics. Only releases that have these labels ask."""
    labels = importlib.import_module("vllm.v1.metrics.cache_hit_source").CacheHitSource
    names = {"dram": labels.HOST, "disk": labels.DISK, "remote": labels.EXTERNAL_UNSPECIFIED}
    return {names[tier]: tokens for tier, tokens in tiers.items() if tokens}
