"""Finds where SGLang read its weights from, and identifies them by content."""

from pathlib import Path
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.environ import envs

from kvcache_connector.client import hub
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.fingerprint import Checkpoint
from kvcache_connector.sglang import engine

_LOADERS_OF_MODEL_FILES = (
    *("auto", "pt", "safetensors", "npcache", "sharded_state", "gguf", "bitsandbytes", "mistral"),
    *("layered", "fastsafetensors", "instanttensor", "runai_streamer"),
)


def identify(model: Any, weights_id: str | None) -> Any:
    """What stands for the weights in the namespace. `model` is SGLang's `ModelConfig`."""
    if weights_id:
        return {"id": weights_id}
    settings = context.get_model()
    if settings.load_format == "dummy":
        return "dummy"
    further = (
        settings.quantization_param_path,
        settings.modelopt_checkpoint_restore_path,
        context.get_exec().moe.kt_weight_path,
    )
    try:
        if settings.load_format not in _LOADERS_OF_MODEL_FILES:
            raise NotCacheable(f"the loader {settings.load_format} does not read the model's files")
        if settings.weight_cache_mode != "off":
            raise NotCacheable("the weights may come from SGLang's weight cache instead of files")
        # The config has the commit that SGLang loaded, and another process may move the branch.
        revision = getattr(model.hf_config, "_commit_hash", None) or settings.revision
        found = [unchanged_files(model.model_path, revision)]
        found += [unchanged_files(path) for path in further if path]
        return " ".join(files.digest(engine.memo_folder()).hex() for files in found)
    except NotCacheable as error:
        raise NotCacheable(str(error), "set weights_id to name the weights yourself") from error


def files_at(location: str, revision: str | None = None) -> Checkpoint:
    """`location` is a path, or a repository in the hub's cache."""
    if (local := Path(location)).exists():
        return Checkpoint.scan(local)
    if envs.SGLANG_USE_MODELSCOPE.get():
        raise NotCacheable(f"{location!r} comes from ModelScope, whose cache is not supported")
    return Checkpoint.scan(hub.folder(location, revision, context.get_model().download_dir))


def unchanged_files(location: str, revision: str | None = None) -> Checkpoint:
    """The files that SGLang read when it started. Those in the hub's cache never change."""
    files = files_at(location, revision)
    if Path(location).exists() and files.changed_since(engine.started_ns()):
        raise NotCacheable(f"the files in {location!r} have changed since SGLang started")
    return files
