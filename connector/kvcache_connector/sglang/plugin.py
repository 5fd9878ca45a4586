"""Takes the linker out of an engine's settings if SGLang would refuse to start with it.

This runs inside SGLang, since a command line does not show all such settings. Some come from a
config file, and SGLang turns its radix cache off by itself for some models.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from kvcache_connector.client.log import warn_caching_is_off

_MODELS_WITHOUT_LINKERS = ("Ernie5_5_MoeForCausalLM",)
_FLAGS_WITHOUT_LINKERS = (
    *("--enable-dsa-fp4-indexer", "--enable-kv-cache-sharding"),
    *("--enable-prefill-weight-versions", "--enable-unified-memory"),
)


def register() -> None:
    """SGLang calls this entry point in each process, before it resolves its settings."""
    register_resolution_hook("handle_model_specific_adjustments")(_check_model)
    register_resolution_hook("handle_hicache")(_check_settings)


def _check_model(args: Any, step: Callable[[Any], None]) -> None:
    if _has_our_linker(args):
        for name in model_config_of(args).hf_config.architectures or ():
            if name in _MODELS_WITHOUT_LINKERS:
                _remove_linker(args, f"SGLang allows no linker for {name}")
    step(args)


def _check_settings(args: Any, step: Callable[[Any], None]) -> None:
    if _has_our_linker(args) and (reason := _conflict(resolving_view(args))):
        _remove_linker(args, reason)
    step(args)


def _conflict(settings: Any) -> str | None:
    if settings.disable_radix_cache:
        return "SGLang has turned its own radix cache off"
    if settings.pp_size > 1:
        return "SGLang allows no outside linker under pipeline parallelism"
    # No draft model is cached, and beside a linker SGLang refuses some, such as multi-layer EAGLE.
    if (settings.speculative_algorithm or "NGRAM").upper() != "NGRAM":
        return "the KV of a draft model is not supported"
    for flag in _FLAGS_WITHOUT_LINKERS:
        if getattr(settings, flag.removeprefix("--").replace("-", "_")):
            return f"SGLang allows no linker with {flag}"
    return None


def _has_our_linker(args: Any) -> bool:
    settings = resolving_view(args)
    linker = (settings.unified_cache_external_linker_config or {}).get("linker")
    return bool(settings.enable_unified_cache_external_linker and linker == "KVCacheLinker")


def _remove_linker(args: Any, reason: str) -> None:
    warn_caching_is_off(reason)
    declare_resolution(args, "kvcache", enable_unified_cache_external_linker=False)
