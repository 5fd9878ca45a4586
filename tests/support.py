import contextlib
import itertools
import math
import mmap
import os
import random
import signal
import socket
import time

from benches.small_models import VOCABULARY

_seeds = itertools.count()


def fresh_prompt(tokens):
    """Seeded, and unlike any earlier one."""
    return random.Random(next(_seeds)).choices(range(1, VOCABULARY), k=tokens)


def eventually(condition, timeout=15):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def same(first, second):
    assert len(first.logprobs) == len(first.token_ids) > 0
    return first.token_ids == second.token_ids and all(
        math.isclose(a, b, abs_tol=1e-4)
        for a, b in zip(first.logprobs, second.logprobs, strict=True)
    )


def idle_status(daemon):
    deadline = time.monotonic() + 15
    while (status := daemon.status())["leases"] > 0:
        assert time.monotonic() < deadline, "a lease is still held"
    return status


@contextlib.contextmanager
def frozen(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


@contextlib.contextmanager
def mapped_pool(daemon):
    """The first segment, by way of the pool socket as docs/protocol.md describes it."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{daemon.socket}.pool")
        assert connection.recv(24, socket.MSG_WAITALL).startswith(b"KVCP")
        _, (segment,), _, _ = socket.recv_fds(connection, 1, 1)
    with os.fdopen(segment) as file, mmap.mmap(file.fileno(), 0) as pool:
        yield pool
