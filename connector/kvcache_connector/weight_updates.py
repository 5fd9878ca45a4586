"""Notices when vLLM replaces a worker's weights or resets its own cache. It tells no connector."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from kvcache_connector.errors import NotCacheable

# Only some releases have the last two.
_METHODS = ("reload_weights", "update_weights", "finish_weight_update", "reset_weights")
_count = 0


class OwnResets:
    """Counts the resets of vLLM's prefix cache that succeed."""

    def __init__(self, pool: Any) -> None:
        self.count = 0
        self._reset = pool.reset_prefix_cache
        pool.reset_prefix_cache = self._counted

    def _counted(self, *args: Any, **kwargs: Any) -> Any:
        succeeded = self._reset(*args, **kwargs)
        self.count += bool(succeeded)
        return succeeded


def count() -> int:
    """In this process, since `watch`."""
    return _count


def watch() -> None:
    """The workers of the CPU backend inherit these methods too."""
    worker = importlib.import_module("vllm.v1.worker.gpu_worker").Worker
    for name in _METHODS[:2]:
        if not hasattr(worker, name):
            raise NotCacheable(f"this vLLM lacks Worker.{name}, so new weights would go unseen")
    for name in _METHODS:
        method = getattr(worker, name, None)
        if method is not None and not hasattr(method, "counts_weight_updates"):
            setattr(worker, name, _counted(method))


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def counted(*args: Any, **kwargs: Any) -> Any:
        global _count
        _count += 1  # First, since an update that fails may have changed some weights.
        return method(*args, **kwargs)

    counted.counts_weight_updates = True  # type: ignore[attr-defined]
    return counted
