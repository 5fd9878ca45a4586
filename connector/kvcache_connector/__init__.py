"""kvcache for Python: a client in `client/`, and the engines' sides in `vllm/` and `sglang/`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcache_connector.sglang.linker import KVCacheLinker
    from kvcache_connector.vllm.connector import KVCacheConnector

__all__ = ["KVCacheConnector", "KVCacheLinker"]


def __getattr__(name: str) -> Any:
    # The `kvcache` command lives in this package too, and must start without an engine.
    if name == "KVCacheConnector":
        try:
            from kvcache_connector.vllm.entry import connector_class
        except ImportError as error:
            raise ImportError(f"the kvcache connector needs vLLM: {error}") from error
        return connector_class()
    if name == "KVCacheLinker":
        try:
            from kvcache_connector.sglang.linker import KVCacheLinker
        except ImportError as error:
            raise ImportError(f"the kvcache linker needs SGLang 1.0: {error}") from error
        return KVCacheLinker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
