"""Hashes a request's adapter and media on other threads, so that no step waits for a file."""

import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.lookups import INLINE_WAIT_S
from kvcache_connector.vllm.identity import media
from kvcache_connector.vllm.identity.adapters import Adapter, AdapterRegistry

_TIMEOUT_S = 1.0


class Contents(NamedTuple):
    """The digests of what decides a request's KV besides its tokens."""

    adapter: Adapter | None = None
    media: Sequence[bytes] = ()


class PendingContents(NamedTuple):
    adapter: futures.Future[Adapter] | None
    media: futures.Future[list[bytes]] | None
    started_at: float


class ContentHasher:
    def __init__(self, config: VllmConfig) -> None:
        self._adapters, self._media = AdapterRegistry(config), media.MediaRegistry()
        self._adapter_thread = futures.ThreadPoolExecutor(1, "kvcache-adapters")
        self._media_thread = futures.ThreadPoolExecutor(1, "kvcache-media")
        self._overdue_adapter: futures.Future[Adapter] | None = None

    def start(self, request: Request) -> PendingContents:
        """Raises NotCacheable."""
        adapter = digests = None
        if request.mm_features:
            digests = self._media_thread.submit(self._media.identify, media.items(request))
        if request.lora_request is not None:
            if self._overdue_adapter is not None and not self._overdue_adapter.done():
                raise NotCacheable("an adapter's files are still being read")
            adapter = self._adapter_thread.submit(self._adapters.identify, request.lora_request)
        return PendingContents(adapter, digests, time.monotonic())

    def poll(self, pending: PendingContents) -> Contents | None:
        """Returns None while the hashing goes on. Raises NotCacheable."""
        if pending.adapter is None and pending.media is None:
            return Contents()
        tasks: list[futures.Future[Any]] = [t for t in (pending.adapter, pending.media) if t]
        age = time.monotonic() - pending.started_at
        if not futures.wait(tasks, max(0.0, INLINE_WAIT_S - age)).not_done:
            adapter = pending.adapter.result() if pending.adapter else None
            return Contents(adapter, pending.media.result() if pending.media else ())
        if age > _TIMEOUT_S:
            self._overdue_adapter = pending.adapter or self._overdue_adapter
            raise NotCacheable(f"hashing its adapter or media took over {_TIMEOUT_S:.0f} s")
        return None

    def check_still_valid(self, request: Request) -> None:
        """Raises NotCacheable if a later request gave one of this one's names to other content."""
        if request.lora_request is not None:
            self._adapters.check_trusted(request.lora_request)
        self._media.check_names(media.items(request))
