"""kvcache's arm of the lookup experiment: the calls of its connector's scheduler side."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from benches import arms, long_context
from benches.errors import BenchError
from benches.lookup import LookupClient
from harness.daemon import Daemon
from harness.process import Process
from kvcache_connector import _native

_REPLY_TIMEOUT_S = 30


@contextlib.contextmanager
def open_client(tokens: list[int], folder: Path) -> Iterator[LookupClient]:
    with (
        arms.kvcache(folder) as backend,
        long_context.prefilled(backend, tokens, folder, folder / "vllm-kvcache.log") as engine,
    ):
        assert isinstance(backend.server, Daemon)
        yield _Client(backend.server, engine)


class _Client:
    def __init__(self, daemon: Daemon, engine: Process) -> None:
        (model,) = daemon.status()["models"]
        self.block_tokens: int = model["block_tokens"]
        self.processes: Sequence[Process] = [engine, daemon]
        self._digest = bytes.fromhex(model["namespace"])
        shard_bytes = [model["bytes_per_token"] * self.block_tokens]
        namespace = _native.Namespace(self._digest, model["name"], self.block_tokens, shard_bytes)
        self._namespaces = [namespace]
        self._client = _native.Client(daemon.socket, "lookup benchmark", namespace, 0)
        self._client.check_attached(_REPLY_TIMEOUT_S)

    def lookup(self, tokens: list[int]) -> int:
        chain = _native.KeyChain(self._digest, self.block_tokens)
        chain.extend(tokens)
        search = self._client.search([(chain, None)], self._namespaces, len(tokens), False)
        if (hit := search.wait(_REPLY_TIMEOUT_S)) is None:
            raise BenchError("kvcache did not answer a lookup")
        return hit[0]

    def release(self) -> None:
        """A lookup takes only a hint, which lapses by itself."""
