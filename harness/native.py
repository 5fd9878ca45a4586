"""The native module's lookups, stores and loads, with no connector around them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvcache_connector import _native
from kvcache_connector.client.jobs import NativeJob

TIMEOUT_S = 120.0


class NativeError(RuntimeError):
    """A call got no answer in time, or a copy did not move every block."""


class NativeScheduler:
    """Looks prompts up with the call that the connector's scheduler side makes."""

    def __init__(self, socket: Path, namespace: _native.Namespace) -> None:
        self._namespaces = [namespace]
        self._client = _native.Client(socket, "bench", namespace, 0)
        self._client.check_attached(TIMEOUT_S)

    def cached_tokens(self, chain: _native.KeyChain, max_tokens: int) -> int:
        search = self._client.search([(chain, None)], self._namespaces, max_tokens, False)
        if (hit := search.wait(TIMEOUT_S)) is None:
            raise NativeError("the daemon did not answer a lookup")
        return hit[0]

    def is_writing(self) -> bool:
        """Whether a lower tier has writes to finish."""
        if (answer := self._client.changes(None, self._namespaces[0], b"").wait(TIMEOUT_S)) is None:
            raise NativeError("the daemon did not list its changes")
        return answer.is_writing


class NativeWorker:
    """Copies the pages of one tensor, a row for each page. Each call waits for its copy to end."""

    def __init__(self, socket: Path, namespace: _native.Namespace, tensor: Any) -> None:
        layout = _native.Layout([tensor], len(tensor))
        self._namespace, self._part = namespace, _native.Part(0, [layout], False)
        self._worker = _native.Worker(socket, "bench", layout)
        self._worker.check_attached(TIMEOUT_S)

    def store(self, parent: bytes, keys: bytes, pages: Sequence[int]) -> None:
        self._copy(keys, pages, parent)

    def load(self, keys: bytes, pages: Sequence[int]) -> None:
        self._copy(keys, pages, None)

    def _copy(self, keys: bytes, pages: Sequence[int], parent: bytes | None) -> None:
        self._worker.submit([NativeJob(0, self._namespace, self._part, keys, pages, parent)])
        outcomes = self._worker.take_outcomes(TIMEOUT_S)
        if outcomes != [(0, len(pages), None)]:
            raise NativeError(f"a copy of {len(pages)} blocks ended as {outcomes}")
