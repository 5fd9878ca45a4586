"""Keeps the connector's threads from all landing on one core."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def on_all_process_cores() -> Iterator[None]:
    """Threads that are started in this context may run on any core that this process uses.

    A thread inherits its creator's cores, and OpenMP binds a CPU worker's main thread to one.
    """
    own = os.sched_getaffinity(0)
    cores = set(own)
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            cores |= os.sched_getaffinity(int(thread.name))
    if cores == own:
        yield
        return
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
