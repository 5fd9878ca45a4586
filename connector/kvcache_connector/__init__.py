"""The vLLM connector for kvcache."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcache_connector.connector import KVCacheConnector

__all__ = ["KVCacheConnector"]


def __getattr__(name: str) -> Any:
    # The `kvcache` command lives in this package too, and must start without vLLM.
    if name == "KVCacheConnector":
        from kvcache_connector.connector import KVCacheConnector

        return KVCacheConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
