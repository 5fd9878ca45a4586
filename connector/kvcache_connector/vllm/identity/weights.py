"""Finds where vLLM read its weights from, on this host or in a bucket, and identifies them."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig

from kvcache_connector.client import hub
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.fingerprint import Checkpoint
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.identity.bucket import BucketModel

_STREAMERS = ("runai_streamer", "runai_streamer_sharded")
_SCHEMES = ("s3://", "gs://", "az://")
_LOADERS_OF_MODEL_FILES = (
    *("auto", "hf", "mistral", "npcache", "pt", "safetensors", "sharded_state", "gguf"),
    *("bitsandbytes", "fastsafetensors", "instanttensor", *_STREAMERS),
)


class _Location(NamedTuple):
    path: Path
    is_immutable: bool
    """Files in the hub's cache never change."""


def identify(config: VllmConfig, weights_id: str | None) -> Any:
    """What stands for the weights in the namespace. Raises NotCacheable."""
    if weights_id:
        return {"id": weights_id}
    return [_fingerprint(config, *model) for model in engine_config.models(config)]


def check_can_identify(config: VllmConfig, weights_id: str | None) -> None:
    """Raises NotCacheable where `identify` would not find the files. It reads none of them."""
    for model, load in engine_config.models(config):
        if not weights_id and load.load_format != "dummy":
            _locate(config, model, load)


def _fingerprint(config: VllmConfig, model: Any, load: Any) -> str:
    if load.load_format == "dummy":
        return "dummy"
    try:
        location = _locate(config, model, load)
        if isinstance(location, BucketModel):
            return location.digest(engine_started_ns(config), memo_folder())
        path, is_immutable = location
        checkpoint = Checkpoint.scan(path)
        if not is_immutable and checkpoint.changed_since(engine_started_ns(config)):
            raise NotCacheable(f"the files in {str(path)!r} have changed since vLLM started")
        return checkpoint.digest(memo_folder()).hex()
    except NotCacheable as error:
        raise NotCacheable(f"{error}; set weights_id to name the weights yourself") from error


def engine_started_ns(config: VllmConfig) -> int:
    """A moment before the engine read any weights."""
    stamp = str(config.instance_id).partition("_")[0]  # Ray appends the data-parallel rank.
    if stamp.isdigit() and 0 < time.time_ns() - int(stamp) < 365 * 86_400 * 10**9:
        return int(stamp)
    raise NotCacheable("vLLM's start time is unknown, so its weights cannot be identified")


def memo_folder() -> Path:
    return Path(envs.VLLM_CACHE_ROOT) / "kvcache" / "fingerprints"


def _locate(config: VllmConfig, model: Any, load: Any) -> _Location | BucketModel:
    if load.load_format not in _LOADERS_OF_MODEL_FILES:
        raise NotCacheable(f"the loader {load.load_format} does not read the model's own files")
    if getattr(config, "model_share_config", None) is not None:
        raise NotCacheable("the weights may come from another engine instead of local files")
    if is_sharded := load.load_format in ("sharded_state", "runai_streamer_sharded"):
        pattern = (load.model_loader_extra_config or {}).get("pattern")
        if pattern and ("/" in pattern or not pattern.endswith(".safetensors")):
            raise NotCacheable(f"the shards {pattern!r} are not the model's own safetensors files")
    if url := model.model_weights:
        # vLLM copies a bucket's config into this folder, unless it was given one from elsewhere.
        is_pulled = Path(model.model).parent.name == "model_streamer"
        if not (is_pulled and url.startswith(_SCHEMES) and load.load_format in _STREAMERS):
            raise NotCacheable(f"the weights in {url!r} are not streamed together with the model")
        return BucketModel(url, Path(model.model), is_sharded)
    if (local := Path(model.model)).exists():
        return _Location(local, is_immutable=False)
    # This takes the commit that vLLM loaded, since another process may have moved the branch.
    commit = getattr(model.revision, "resolved", model.revision)
    return _Location(hub_folder(model.model, commit, load.download_dir), is_immutable=True)


def hub_folder(repository: str, revision: str | None = None, cache: str | None = None) -> Path:
    """Where the hub's cache has this repository. Never uses the network."""
    if envs.VLLM_USE_MODELSCOPE:
        raise NotCacheable(f"{repository!r} comes from ModelScope, whose cache is not supported")
    return hub.folder(repository, revision, cache)
