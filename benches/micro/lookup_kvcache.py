"""kvcache's arm of the lookup experiment: the calls of its connector's scheduler side."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from benches.common import arms
from benches.micro import long_context
from benches.micro.lookup import LookupClient
from harness.daemon import Daemon
from harness.native import NativeScheduler
from harness.process import Process
from kvcache_connector import _native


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
        self._scheduler = NativeScheduler(daemon.socket, namespace)

    def lookup(self, tokens: list[int]) -> int:
        chain = _native.KeyChain(self._digest, self.block_tokens)
        chain.extend(tokens)
        return self._scheduler.cached_tokens(chain, len(tokens))

    def release(self) -> None:
        """There is nothing to give up, since a lookup's hold on its blocks expires by itself."""
