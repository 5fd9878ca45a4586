"""Picks the settings that can change KV bytes or their meaning. They are hashed into the namespace.

In the sections that describe the model and its kernels, every setting counts unless it is listed
here as harmless. So a setting that is newer than this linker can cost a hit, but never a wrong one.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.version import __version__

from kvcache_connector.client.digests import without_provenance

# The weights' fingerprint stands for those that name files.
_HARMLESS = re.compile(
    r"_.*|.*_path|.*_dir|.*_port|.*_timeout|revision|model_checksum|context_length"
    r"|weight_loader_.*|(enable_)?watermark.*|(enable_)?return_.*|sampling_.*|grammar_backend"
    r"|allow.*|.*_worker_num|media_url_.*|mm_preprocess_cache_size_mb|limit_mm_data_per_request"
)
# These differ between runs or hosts, or only say where files and logs go.
_HARMLESS_VARIABLES = re.compile(r".*_(RUN_ID|IP|HOST|PORT|DIR|PATH|TIMEOUT|LOG|LOGGING)(_.*)?")
_SHOWN = ("dtype", "kv_cache_dtype", "quantization", "attention_backend", "load_format")


def of_engine(model: Any) -> dict[str, Any]:
    """`model` is SGLang's `ModelConfig`. No path or pool size is included."""
    config = without_provenance(model.hf_config.to_dict())
    is_dummy = context.get_model().load_format == "dummy"
    settings = {
        **dict(_settings()),
        **dict(_variables()),
        "dtype": str(model.dtype),
        "forward_hooks": context.get_observability().forward_hooks,
        "seed": context.get_device().random_seed if is_dummy else None,
        **{f"config.{ascii(name)[1:-1]}": value for name, value in config.items()},
    }
    given = {name: value for name, value in settings.items() if value is not None}
    return {"sglang": __version__, **given}


def of_lora() -> list[Any]:
    lora = context.get_lora()
    return [lora.lora_target_modules, lora.experts_shared_outer_loras]


def for_summary(facts: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Text may be a secret, so most of it is put in a list, which a summary shows as a hash."""
    for name, value in facts.items():
        is_shown = name in ("sglang", *_SHOWN) or name.startswith("config.")
        yield name, [value] if isinstance(value, str) and not is_shown else value


def _settings() -> Iterator[tuple[str, Any]]:
    run = context.get_exec()
    # The sections that are left out say how graphs are captured and how ranks communicate.
    kernels = (own for name, own in run._subs.items() if name not in ("graph", "comm", "overlap"))
    for section in (context.get_model(), context.get_mm(), run, *kernels):
        for name, value in section._fields.items():
            if value is not False and not _HARMLESS.fullmatch(name):
                yield name, value


def _variables() -> Iterator[tuple[str, str]]:
    for name, value in sorted(os.environ.items()):
        if name.isupper() and hasattr(envs, name) and not _HARMLESS_VARIABLES.fullmatch(name):
            yield name, value
