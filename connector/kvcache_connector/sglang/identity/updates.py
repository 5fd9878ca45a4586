"""Follows changes of the weights in a running engine, from the requests that its scheduler gets.

After a change, keys are those of this engine alone. SGLang's own cache may then still hold KV of
the old weights, so nothing is stored or loaded until that cache has been flushed.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context as context

from kvcache_connector.client.log import logger
from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.sglang.engine import Engine

# Any other request with "Weight" in its name counts as a change, even one of a later release.
_READERS = (
    *("GetWeightsByNameReqInput", "SendWeightsToRemoteInstanceReqInput"),
    *("InitWeightsUpdateGroupReqInput", "DestroyWeightsUpdateGroupReqInput"),
    "InitWeightsSendGroupForRemoteInstanceReqInput",
)
_READING_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")


class WeightUpdates:
    """Make it while the scheduler starts. Its wrappers stay, even while no linker is attached."""

    def __init__(self, engine: Engine) -> None:
        self.count = 0
        """It is the same on every rank, since all get the same requests."""
        self.is_cache_stale = False
        self._engine, self._has_cached = engine, False
        self._wrappers = wrappers = MethodWrappers()
        wrappers.around(engine.scheduler, "init_request_dispatcher", self._watch_dispatcher)
        wrappers.before(engine.cache, "insert", self._note_insert)
        wrappers.before(engine.cache, "reset", self._note_flush)

    def _watch_dispatcher(self, make_dispatcher: Callable[[], None]) -> None:
        make_dispatcher()
        self._wrappers.around(self._engine.scheduler, "_request_dispatcher", self._dispatch)

    def _dispatch(self, dispatch: Callable[[Any], Any], request: Any) -> Any:
        if not may_change_weights(request):
            return dispatch(request)
        if self.count == 0:
            logger.info("kvcache: the weights change, so this engine shares no more blocks")
        self.count += 1
        linker = self._engine.cache.linker
        is_loading = linker is not None and bool(linker.prefetches)
        self.is_cache_stale |= self._has_cached or is_loading or self._engine.is_computing
        return dispatch(request)

    def _note_insert(self) -> None:
        self._has_cached = True

    def _note_flush(self) -> None:
        self.is_cache_stale = self._has_cached = False


def may_change_weights(request: Any) -> bool:
    kind = type(request).__name__
    if kind == "CheckWeightsReqInput":
        return request.action not in _READING_CHECKS
    if kind == "ReleaseMemoryOccupationReqInput":
        features = context.get_exec().features
        is_lossy = features.enable_memory_saver and not features.enable_weights_cpu_backup
        return bool(is_lossy and (not request.tags or "weights" in request.tags))
    return "Weight" in kind and kind not in _READERS
