"""Stores, looks up and loads torch tensors by token prefix. It needs a daemon, but no vLLM."""

import ctypes
import hashlib
import json
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from kvcache_connector import _native
from kvcache_connector._native import DaemonError
from kvcache_connector.client.jobs import Job, Load, Store
from kvcache_connector.client.transfers import Route, TransferQueue

if TYPE_CHECKING:
    from torch import Tensor

Tensors: TypeAlias = "Tensor | Sequence[Tensor]"

_ATTACH_TIMEOUT_S = 5.0
# A lookup is awaited in short waits, so that Ctrl-C is noticed.
_WAIT_S = 0.1
_live_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class _LookedUp(NamedTuple):
    last_key: bytes
    blocks: int


class Client:
    """One model's blocks in a daemon, in all of its tiers. Threads may share it, and take turns.
    It does not outlast a `fork`: the child must make its own.

    Clients share blocks if all four keyword arguments agree. So `weights_id` must change with
    anything else that changes a block's bytes: the weights, the dtype, the layout.

    A block is one row of a tensor, or the same row of several, such as one for each layer. Each
    call raises DaemonError while there is no daemon, and works again once there is.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        model: str,
        weights_id: str,
        block_tokens: int,
        block_bytes: int,
    ) -> None:
        if not (0 < block_tokens < 1 << 32 and 0 < block_bytes < 1 << 32):
            raise ValueError("block_tokens and block_bytes must be positive, and below 2**32")
        self._socket = _native.default_socket() if socket is None else Path(socket).expanduser()
        self._block_tokens, self._block_bytes = block_tokens, block_bytes
        facts = ["kvcache client 1", model, weights_id, block_tokens, block_bytes]
        self._digest = hashlib.sha256(json.dumps(facts).encode()).digest()
        self._namespace = _native.Namespace(self._digest, model, block_tokens, [block_bytes])
        self._name = f"python client {os.getpid()}"
        self._client: _native.Client | None = None
        self._queues: dict[object, TransferQueue] = {}
        """One for each device."""
        self._lock = threading.Lock()
        self._looked_up: _LookedUp | None = None
        client = _native.Client(self._socket, self._name, self._namespace, 0)
        client.check_attached(_ATTACH_TIMEOUT_S)
        self._client = client
        self._is_inherited = False
        _live_clients.add(self)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._client = None
            self._queues.clear()

    def lookup(self, tokens: Sequence[int], *, salt: str = "") -> int:
        """How many leading tokens can be loaded. The daemon starts to fetch them into DRAM."""
        chain = self._chain(tokens, salt)
        with self._lock:
            self._looked_up = _LookedUp(chain.parent(len(chain)), self._search(chain))
            return self._looked_up.blocks * self._block_tokens

    def store(
        self,
        tokens: Sequence[int],
        tensors: Tensors,
        *,
        rows: Sequence[int] | None = None,
        salt: str = "",
    ) -> int:
        """Stores each full block of `tokens`. Returns how many leading tokens the daemon took.

        Block `i` is row `i`, or else row `rows[i]`.
        """
        chain = self._chain(tokens, salt)
        with self._lock:
            self._looked_up = None
            return self._copy(chain, len(chain), tensors, rows, is_store=True)

    def load(
        self,
        tokens: Sequence[int],
        tensors: Tensors,
        *,
        rows: Sequence[int] | None = None,
        salt: str = "",
    ) -> int:
        """Fills the rows of the leading blocks that are cached. Returns their number of tokens."""
        chain = self._chain(tokens, salt)
        with self._lock:
            # A load reuses the lookup before it, so that the daemon counts one use of the prompt.
            (last_key, blocks), self._looked_up = self._looked_up or (b"", 0), None
            if last_key != chain.parent(len(chain)) or blocks < len(chain):
                blocks = self._search(chain, resumes=last_key == chain.parent(len(chain)))
            loaded = self._copy(chain, blocks, tensors, rows, is_store=False)
            self._open_client().report(loaded, None)
            return loaded

    def _open_client(self) -> _native.Client:
        if self._is_inherited:
            raise RuntimeError("this client was made before a fork: make a new one in the child")
        if self._client is None:
            raise ValueError("the client is closed")
        return self._client

    def _disown(self) -> None:
        """Leaks the native objects in a forked child: dropping them would wait for lost threads."""
        for native in (self._client, *self._queues.values()):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))
        self._is_inherited, self._lock = True, threading.Lock()

    def _chain(self, tokens: Sequence[int], salt: str) -> _native.KeyChain:
        extras = [(0, "salt", salt.encode())] if salt else []
        chain = _native.KeyChain(self._digest, self._block_tokens, extras)
        try:
            chain.extend(list(tokens))
        except OverflowError as error:
            raise ValueError("a token id is negative or too large") from error
        return chain

    def _search(self, chain: _native.KeyChain, resumes: bool = False) -> int:
        tokens = len(chain) * self._block_tokens
        search = self._open_client().search(
            [(chain, None)], [self._namespace], tokens, False, resumes=resumes
        )
        while (answer := search.wait(_WAIT_S)) is None:
            pass
        return answer[0] // self._block_tokens

    def _copy(
        self,
        chain: _native.KeyChain,
        blocks: int,
        tensors: Tensors,
        rows: Sequence[int] | None,
        is_store: bool,
    ) -> int:
        self._open_client()
        layers = list(tensors) if isinstance(tensors, Sequence) else [tensors]
        pages = list(range(len(chain)) if rows is None else rows)[: len(chain)]
        route = Route(self._namespace, 0, self._layouts(layers, pages, len(chain)))
        if blocks == 0:
            return 0
        queue, keys = self._queue(layers[0]), chain.keys(0, blocks)
        # For each block, a job lists one row of each layout.
        pages = [page for page in pages[:blocks] for _ in layers]
        job: Job = Store(0, self._digest, keys, pages) if is_store else Load("", keys, pages)
        queue.submit([job], {job.part: route})
        # One long wait, so that an interrupt cannot hand the tensors back while they are in use.
        while not (ended := [own for own in queue.take_outcomes(3600) if own.job is job]):
            pass
        _, moved, error = ended[0]
        if error is not None:
            raise DaemonError(error)
        return moved * self._block_tokens

    def _layouts(
        self, layers: list["Tensor"], pages: list[int], blocks: int
    ) -> list[_native.Layout]:
        """One for each tensor, so that a block's bytes follow the list's order, not addresses."""
        if not layers or any(layer.dim() == 0 or len(layer) == 0 for layer in layers):
            raise ValueError("give one or more tensors, with a row for each block")
        if len({layer.device for layer in layers}) > 1:
            raise ValueError("the tensors are on different devices")
        if not all(layer[0].is_contiguous() for layer in layers):
            raise ValueError("each row must be contiguous")
        if (size := sum(layer[0].nbytes for layer in layers)) != self._block_bytes:
            raise ValueError(f"a row has {size} bytes, but block_bytes is {self._block_bytes}")
        held = min(len(layer) for layer in layers)
        if len(set(pages)) < blocks or not all(0 <= page < held for page in pages):
            raise ValueError(f"{blocks} blocks need as many different rows, of the {held} given")
        return [_native.Layout([layer], len(layer)) for layer in layers]

    def _queue(self, tensor: "Tensor") -> TransferQueue:
        if tensor.device not in self._queues:
            # The queue keeps this layout's tensor alive, so it must not be one of the caller's.
            layout = _native.Layout([tensor.new_empty((2, 64))], 2)
            self._queues[tensor.device] = TransferQueue(self._socket, self._name, layout)
        queue = self._queues[tensor.device]
        queue.wait_for_daemon(_ATTACH_TIMEOUT_S)
        return queue


def _disown_clients() -> None:
    for client in _live_clients:
        client._disown()


os.register_at_fork(after_in_child=_disown_clients)
