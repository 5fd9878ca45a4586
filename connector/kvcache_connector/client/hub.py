"""Finds a repository's files in the Hugging Face hub's cache. It never uses the network."""

from pathlib import Path

import huggingface_hub

from kvcache_connector.client.errors import NotCacheable

_ENTRY_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "consolidated.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_config.json", "config.json"),
)


def folder(repository: str, revision: str | None = None, cache: str | None = None) -> Path:
    for name in _ENTRY_FILES:
        try:
            found = huggingface_hub.try_to_load_from_cache(repository, name, cache, revision)
        except (OSError, ValueError):
            break
        if isinstance(found, str):
            return Path(found).parent
    raise NotCacheable(f"{repository!r} is neither a local path nor in the hub's cache")
