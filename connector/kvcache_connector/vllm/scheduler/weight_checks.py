"""Decides when the workers must check their weights, and whether vLLM's own cache is stale.

A check reads all the weights, so it is made only after something that may have changed them.
"""

from typing import Any

from kvcache_connector.vllm.worker import rpc


class WeightChecks:
    def __init__(self, executor: Any, has_own_cache: bool) -> None:
        self._executor, self._has_own_cache = executor, has_own_cache
        self._is_due = self._own_cache_has_kv = False
        self.own_cache_is_stale = False
        """vLLM's prefix cache has KV of old weights, which must not be stored under new keys."""

    def schedule(self) -> None:
        """The check is put off until the model is about to run, since the engine may be asleep."""
        self._is_due = True

    def have_changed(self) -> bool:
        """Runs the check if one is scheduled, and otherwise returns False."""
        is_due, self._is_due = self._is_due, False
        if not (is_due and any(self._executor.collective_rpc(rpc.have_weights_changed))):
            return False
        self.own_cache_is_stale |= self._own_cache_has_kv
        return True

    def note_new_kv(self) -> None:
        self._own_cache_has_kv = self._has_own_cache

    def note_own_cache_reset(self) -> None:
        self._own_cache_has_kv = self.own_cache_is_stale = False
