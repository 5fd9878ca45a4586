"""Checks that this vLLM has every hook and field that the connector relies on while it serves.

A release is never judged by its number. What is read only at start needs no entry here, since a
failure there turns caching off too. This module imports nothing of vLLM until it is asked.
"""

import dis
import functools
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
CONNECTOR = f"{_BASE}:KVConnectorBase_V1"
_REQUEST = "vllm.v1.request:Request"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_PAGE = "vllm.v1.core.kv_cache_utils:KVCacheBlock"
_STEP = "vllm.v1.core.sched.output:SchedulerOutput"
_LORA = "vllm.lora.request:LoRARequest"


class Interface(NamedTuple):
    hooks: str
    """The connector's methods that vLLM must have, and must call."""
    fields: dict[str, str]
    """What each of vLLM's classes or modules must have."""


_COMMON = Interface(
    """
    register_kv_caches bind_connector_metadata wait_for_save
    get_block_ids_with_load_errors build_connector_worker_meta
    get_num_new_matched_tokens update_state_after_alloc build_connector_meta
    update_connector_output request_finished reset_cache
    """,
    {
        f"{_BASE}:SupportsHMA": "request_finished_all_groups",
        _REQUEST: """
            request_id status prompt_token_ids all_token_ids prompt_embeds mm_features cache_salt
            lora_request resumable kv_transfer_params max_tokens num_tokens num_prompt_tokens
            arrival_time
            num_output_tokens num_computed_tokens num_preemptions block_hashes _block_hasher
        """,
        "vllm.v1.request:RequestStatus": """
            RUNNING WAITING_FOR_REMOTE_KVS FINISHED_STOPPED FINISHED_LENGTH_CAPPED FINISHED_ABORTED
        """,
        "vllm.v1.core.block_pool:BlockPool": """
            blocks touch free_blocks reset_prefix_cache hash_block_size get_cached_block
        """,
        _SCHEDULER: "requests running failed_recving_kv_req_ids",
        "vllm.v1.core.kv_cache_manager:KVCacheManager": "get_blocks free",
        "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "blocks",
        _PAGE: "block_id is_null ref_cnt",
        "vllm.v1.core.kv_cache_utils": "generate_block_hash_extra_keys maybe_convert_block_hash",
        _STEP: "num_scheduled_tokens",
        "vllm.v1.outputs:KVConnectorOutput": "kv_connector_worker_meta invalid_block_ids",
        _LORA: "lora_name lora_int_id lora_path load_inplace name adapter_id",
        "vllm.multimodal.inputs:MultiModalFeatureSpec": """
            data modality identifier mm_hash mm_position
        """,
        "vllm.multimodal.inputs:PlaceholderRange": "offset length",
        "vllm.distributed.kv_events:BlockStored": """
            block_hashes parent_block_hash token_ids block_size medium extra_keys
        """,
        "vllm.distributed.kv_events:BlockRemoved": "block_hashes medium",
        "vllm.distributed.kv_transfer.kv_connector.v1.metrics:KVConnectorPromMetrics": """
            _counter_cls _labelnames per_engine_labelvalues
        """,
        "vllm.envs": "VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_CACHE_ROOT VLLM_USE_MODELSCOPE",
    },
)
_CURRENT = Interface(
    """
    get_transfer_results set_xfer_handshake_metadata_pp_aware has_pending_push_work
    has_pending_block_frees
    """,
    {
        f"{_BASE}:KVConnectorTransferResults": "finished_recving failed_recving",
        _REQUEST: """
            skip_reading_external_kv|skip_reading_prefix_cache prompt_is_token_ids
            shared_prefix_boundary prefill_stats
        """,
        "vllm.v1.metrics.stats:PrefillStats": "set",
        _STEP: "kv_connector_block_state",
        "vllm.v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
        _PAGE: "block_hash_num_tokens",
        _LORA: "is_3d_lora_weight",
    },
)
_OF_0_19 = Interface(
    "get_finished set_xfer_handshake_metadata",
    {_REQUEST: "skip_reading_prefix_cache num_cached_tokens"},
)


def has_old_interface() -> bool:
    """Whether this vLLM counts a request's hits and reports its loads as 0.19 does."""
    return has(_REQUEST, "num_cached_tokens") and not has(CONNECTOR, "get_transfer_results")


def problems() -> list[str]:
    """Describes each thing that this vLLM lacks."""
    found = []
    for hooks, fields in (_COMMON, _OF_0_19 if has_old_interface() else _CURRENT):
        for owner, names in (fields | {CONNECTOR: hooks}).items():
            if _resolve(owner) is None:
                found.append(f"lacks {owner.replace(':', '.')}")
                continue
            for choices in (name.split("|") for name in names.split()):
                if not any(has(owner, choice) for choice in choices):
                    found.append(f"lacks {owner.rpartition(':')[2]}.{choices[0]}")
        uncalled = (h for h in hooks.split() if has(CONNECTOR, h) and h not in _connector_calls())
        found += [f"never calls the connector's {hook}" for hook in uncalled]
    return found


def mismatched_hooks(connector: type) -> Iterator[str]:
    """Describes each hook that `connector` lacks, or whose arguments it cannot take."""
    for name in sorted(getattr(connector, "__abstractmethods__", ())):
        yield f"requires the hook {name}, which this connector does not have"
    for name in vars(connector):
        for hook in (getattr(base, name, None) for base in connector.__bases__):
            if not (inspect.isfunction(hook) or inspect.ismethod(hook)):
                continue
            parameters = inspect.signature(hook).parameters.values()
            by_place = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            by_name = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
            try:
                inspect.signature(getattr(connector, name)).bind(*by_place, **by_name)
            except TypeError:
                yield f"calls {name} with ({', '.join(p.name for p in parameters)})"


def has(owner: str, name: str) -> bool:
    """Whether a module, a class or that class's instances have `name`."""
    found = _resolve(owner)
    if found is None or hasattr(found, name):
        return found is not None
    return any(name in _instance_fields(base) for base in getattr(found, "__mro__", ()))


def _resolve(owner: str) -> Any:
    try:
        return pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        return None


def _instance_fields(kind: type) -> set[str]:
    """The fields that a class declares, or that its methods assign."""
    methods = filter(inspect.isfunction, vars(kind).values())
    steps = (step for method in methods for step in dis.get_instructions(inspect.unwrap(method)))
    return {*inspect.get_annotations(kind), *(s.argval for s in steps if s.opname == "STORE_ATTR")}


@functools.cache
def _connector_calls() -> frozenset[str]:
    """The hooks that vLLM's engine calls. A release can keep a hook that it no longer calls."""
    base = Path(inspect.getfile(_resolve(_BASE))).read_text(encoding="utf-8")
    engine = Path(inspect.getfile(_resolve("vllm"))).parent.glob("v1/**/*.py")
    calls = (hooks_called_in(source.read_text(encoding="utf-8")) for source in engine)
    return frozenset(re.findall(r"self\.(\w+)\(", base)).union(*calls)


def hooks_called_in(source: str) -> list[str]:
    """Counts only calls on a KV connector. vLLM's other connectors have the same hook names."""
    return re.findall(r"\b(?:connector|kv_connector|get_kv_transfer_group\(\))\s*\.(\w+)\(", source)
