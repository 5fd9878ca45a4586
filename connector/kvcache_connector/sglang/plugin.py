"""Takes the linker out of an engine's settings if SGLang would refuse to start with it.

`kvcache run` does that for the flags that it can see. But SGLang also turns its radix cache off by
itself, as for some embedding models, and knows that only once it has read the model's config.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from kvcache_connector.client.log import warn_caching_is_off

_MODELS_WITHOUT_LINKERS = ("Ernie5_5_MoeForCausalLM",)


def register() -> None:
    """SGLang calls this entry point in each process, before it resolves its settings."""
    register_resolution_hook("handle_model_specific_adjustments")(_check_model)
    register_resolution_hook("handle_hicache")(_check_radix_cache)


def _check_model(args: Any, step: Callable[[Any], None]) -> None:
    if _has_our_linker(args):
        for name in model_config_of(args).hf_config.architectures or ():
            if name in _MODELS_WITHOUT_LINKERS:
                _remove_linker(args, f"SGLang allows no linker for {name}")
    step(args)


def _check_radix_cache(args: Any, step: Callable[[Any], None]) -> None:
    if _has_our_linker(args) and resolving_view(args).disable_radix_cache:
        _remove_linker(args, "SGLang has turned its own radix cache off")
    step(args)


def _has_our_linker(args: Any) -> bool:
    settings = resolving_view(args)
    linker = (settings.unified_cache_external_linker_config or {}).get("linker")
    return bool(settings.enable_unified_cache_external_linker and linker == "KVCacheLinker")


def _remove_linker(args: Any, reason: str) -> None:
    warn_caching_is_off(reason)
    declare_resolution(args, "kvcache", enable_unified_cache_external_linker=False)
