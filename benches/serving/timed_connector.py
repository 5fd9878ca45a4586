"""The connector, with the CPU time of its hooks added up in a file for each process."""

import functools
import inspect
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvcache_connector.vllm.connector import KVCacheConnector

_FOLDER = Path(os.environ["BENCH_HOOK_TIMES"])


@functools.cache
def _counters(pid: int) -> memoryview:
    """The nanoseconds so far, and how deep the present call is among the hooks."""
    with (_FOLDER / str(pid)).open("w+b") as file:
        file.truncate(16)
        return memoryview(mmap.mmap(file.fileno(), 16)).cast("q")


def _timed(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def call(*args: Any, **kwargs: Any) -> Any:
        started, counters = time.thread_time_ns(), _counters(os.getpid())
        counters[1] += 1
        try:
            return hook(*args, **kwargs)
        finally:
            counters[1] -= 1
            if counters[1] == 0:
                counters[0] += time.thread_time_ns() - started

    return call


class TimedConnector(KVCacheConnector):
    pass


for _name, _hook in vars(KVCacheConnector).items():
    if inspect.isfunction(_hook) and not _name.startswith("_"):
        setattr(TimedConnector, _name, _timed(_hook))
