"""Identifies a request's adapter and media on other threads, so that no step waits for a file."""

import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvcache_connector import media
from kvcache_connector.adapters import Adapter, Adapters
from kvcache_connector.errors import NotCacheable

# Most answers take less, and waiting for one saves the request a whole step.
_INLINE_WAIT_S = 0.002
_PATIENCE_S = 1.0


class Contents(NamedTuple):
    """What besides its tokens decides a request's KV."""

    adapter: Adapter | None = None
    media: Sequence[bytes] = ()


class _Pending(NamedTuple):
    adapter: futures.Future[Adapter] | None
    media: futures.Future[list[bytes]] | None
    since: float


class ContentReader:
    def __init__(self, config: VllmConfig) -> None:
        self._adapters, self._media = Adapters(config), media.Media()
        self._adapter_thread = futures.ThreadPoolExecutor(1, "kvcache-adapters")
        self._media_thread = futures.ThreadPoolExecutor(1, "kvcache-media")
        self._pending: dict[str, _Pending] = {}
        self._overdue_adapter: futures.Future[Adapter] | None = None

    def take(self, request: Request) -> Contents | None:
        """None to be asked again. Raises NotCacheable."""
        if request.lora_request is None and not request.mm_features:
            return Contents()
        pending = self._pending.pop(request.request_id, None) or self._start(request)
        tasks: list[futures.Future[Any]] = [t for t in (pending.adapter, pending.media) if t]
        age = time.monotonic() - pending.since
        if not futures.wait(tasks, max(0.0, _INLINE_WAIT_S - age)).not_done:
            adapter = pending.adapter.result() if pending.adapter else None
            return Contents(adapter, pending.media.result() if pending.media else ())
        if age > _PATIENCE_S:
            self._overdue_adapter = pending.adapter or self._overdue_adapter
            raise NotCacheable(f"hashing its adapter or media took over {_PATIENCE_S:.0f} s")
        self._pending[request.request_id] = pending
        return None

    def any_pending(self) -> bool:
        return bool(self._pending)

    def forget(self, request: Request) -> None:
        self._pending.pop(request.request_id, None)

    def check_still_valid(self, request: Request) -> None:
        """Raises NotCacheable if a later request has cast doubt on this one's contents."""
        if request.lora_request is not None:
            self._adapters.check_trusted(request.lora_request)
        self._media.check_names(media.items(request))

    def _start(self, request: Request) -> _Pending:
        adapter = digests = None
        if request.mm_features:
            digests = self._media_thread.submit(self._media.identify, media.items(request))
        if request.lora_request is not None:
            if self._overdue_adapter is not None and not self._overdue_adapter.done():
                raise NotCacheable("an adapter's files are still being read")
            adapter = self._adapter_thread.submit(self._adapters.identify, request.lora_request)
        return _Pending(adapter, digests, time.monotonic())
