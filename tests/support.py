import itertools
import math
import random
import time

from harness.daemon import mapped_pool
from harness.process import frozen
from harness.small_models import VOCABULARY

__all__ = [
    "eventually",
    "fresh_prompt",
    "frozen",
    "idle_status",
    "mapped_pool",
    "same",
    "write_adapter",
]

_seeds = itertools.count()


def fresh_prompt(tokens):
    """A seeded prompt that differs from every earlier one."""
    return random.Random(next(_seeds)).choices(range(1, VOCABULARY), k=tokens)


def write_adapter(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(content)
    return folder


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
