"""The vLLM connector for kvcache."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcache_connector.connector import KVCacheConnector

__all__ = ["KVCacheConnector"]


def __getattr__(name: str) -> Any:
    # The `kvcache` command lives in this package too, and must start without vLLM.
    if name == "KVCacheConnector":
        try:
            from kvcache_connector.connector import KVCacheConnector
        except ImportError as error:
            needs = "the kvcache connector needs vLLM 0.19, 0.32 or 0.35"
            raise ImportError(f"{needs}: {error}") from error
        return KVCacheConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
