"""kvcache for Python: a client in `client/`, and the vLLM connector in `vllm/`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcache_connector.vllm.connector import KVCacheConnector

__all__ = ["KVCacheConnector"]


def __getattr__(name: str) -> Any:
    # The `kvcache` command lives in this package too, and must start without vLLM.
    if name == "KVCacheConnector":
        try:
            from kvcache_connector.vllm.entry import connector_class
        except ImportError as error:
            raise ImportError(f"the kvcache connector needs vLLM: {error}") from error
        return connector_class()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
