"""LMCache's arm of the lookup experiment: the calls of its connector's scheduler side."""

import contextlib
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import zmq

from benches.common import peers
from benches.common.backend import Backend
from benches.micro import long_context
from benches.micro.lookup import LookupClient
from harness.process import Process

_ENGINE_PAGE_TOKENS = 128
_REPLY_TIMEOUT_S = 30


@contextlib.contextmanager
def open_client(tokens: list[int], folder: Path) -> Iterator[LookupClient]:
    with (
        peers.lmcache(folder) as backend,
        # The engine stays up: the server answers only for a model that a worker has registered.
        long_context.prefilled(backend, tokens, folder, folder / "vllm-lmcache.log") as engine,
        contextlib.closing(_Client(backend, engine, long_context.model_path(folder))) as client,
    ):
        yield client


class _Client:
    def __init__(self, backend: Backend, engine: Process, model: Path) -> None:
        sys.path.insert(0, str(peers.FOLDER))
        from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
        from lmcache.v1.multiprocess.token_codec import pack_token_ids

        assert backend.server is not None
        assert backend.connector is not None
        settings = backend.connector["kv_connector_extra_config"]
        self._adapter: Any = adapters.LMCacheMPSchedulerAdapter(
            server_urls=[f"{settings['lmcache.mp.host']}:{settings['lmcache.mp.port']}"],
            context=zmq.Context.instance(),
            model_name=str(model),
            vllm_block_size=_ENGINE_PAGE_TOKENS,
            parallel_strategy=adapters.ParallelStrategy(
                mla_only=False,
                vllm_world_size=1,
                vllm_worker_id=0,
                tp_size=1,
                pp_size=1,
                n_servers=1,
            ),
            extra_config=settings,
        )
        self._pack = pack_token_ids
        self._request = uuid.uuid4().hex
        self._packed = b""
        self._matched = 0
        self.block_tokens: int = self._adapter.lmcache_tokens_per_chunk
        self.processes: Sequence[Process] = [engine, backend.server]

    def lookup(self, tokens: list[int]) -> int:
        """Pack the tokens, submit them and collect the result. The server does the hashing."""
        self._packed = self._pack(tokens)
        self._adapter.maybe_submit_lookup_request(self._request, self._packed)
        while (matched := self._adapter.check_lookup_result(self._request)) is None:
            self._wait_for_reply()
        self._matched = int(matched)
        return self._matched

    def release(self) -> None:
        self._adapter.free_lookup_locks(self._packed, 0, self._matched, self._request)
        self._adapter.end_session(self._request)
        self._adapter.cleanup_lookup_result(self._request)
        self._request = uuid.uuid4().hex  # The server remembers a request's hashes.

    def close(self) -> None:
        self._adapter.shutdown()

    def _wait_for_reply(self) -> None:
        # vLLM would poll again a millisecond later, and spinning would starve the adapter's I/O
        # thread of the GIL. Blocking on the call in flight gives LMCache its best time.
        for server in self._adapter._lookups[self._request]._servers.values():
            if (future := server.future) is not None:
                future.wait(timeout=_REPLY_TIMEOUT_S)
