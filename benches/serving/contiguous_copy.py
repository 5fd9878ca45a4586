"""The least time in which this host can move a prompt's KV: one copy of contiguous bytes."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from harness.daemon import Daemon
from harness.native import NativeWorker
from kvcache_connector import _native

_DIGEST, _KEY = b"\x01" * 32, b"\x02" * 32
_THREADS = min(8, len(os.sched_getaffinity(0)))


class ContiguousCopy:
    """It takes the faster of libc's copy and kvcache's own kernels, on as many threads."""

    def __init__(self, daemon: Daemon, size: int) -> None:
        self._source, self._target = (torch.ones(1, size, dtype=torch.uint8) for _ in range(2))
        self._threads = ThreadPoolExecutor(_THREADS)
        namespace = _native.Namespace(_DIGEST, "one page", 1, [size])
        self._worker = NativeWorker(daemon.socket, namespace, self._target)
        self._worker.store(_DIGEST, _KEY, [0])
        for _ in range(20):  # The kernels take turns during a process's first copies.
            self.seconds()

    def seconds(self) -> float:
        times = []
        for copy in (self._with_libc, lambda: self._worker.load(_KEY, [0])):
            started = time.perf_counter()
            copy()
            times.append(time.perf_counter() - started)
        return min(times)

    def _with_libc(self) -> None:
        def copy(target: torch.Tensor, source: torch.Tensor) -> None:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.numel())

        shares = (tensor[0].chunk(_THREADS) for tensor in (self._target, self._source))
        list(self._threads.map(copy, *shares))
