"""Hashing and looking up 100,000 cached tokens, from a Python list to the matched count.

An arm is a module `benches.micro.lookup_<arm>` with a context manager
`open_client(tokens: list[int], folder: Path) -> Iterator[LookupClient]`. It starts the system's
real server with its logs in `folder`, stores `tokens` there, and yields a connected client.
"""

import contextlib
import importlib
import json
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from benches.common import stats
from benches.common.arms import random_prompt
from benches.common.errors import BenchError
from benches.common.report import Figure
from benches.common.sampling import Sample, Samples, alternate, wait_for_quiet
from harness.process import Process

# Mooncake has no arm: it does no hashing of its own, but reuses vLLM's block hashes.
ARMS = ("kvcache", "lmcache")
SAMPLES = 100

_TOKENS = 100_000


class LookupClient(Protocol):
    @property
    def block_tokens(self) -> int:
        """A full hit is the prompt rounded down to a multiple of this."""

    @property
    def processes(self) -> Sequence[Process]:
        """All the processes that the arm runs. Timing starts once they are idle."""

    def lookup(self, tokens: list[int]) -> int:
        """Timed: the number of leading tokens that are cached. Reuses nothing between calls."""

    def release(self) -> None:
        """Not timed: give up whatever the last lookup took hold of."""


def run(names: Sequence[str], rounds: int, folder: Path) -> Samples:
    tokens = random_prompt(random.Random(0), _TOKENS)
    with contextlib.ExitStack() as stack:
        clients: dict[str, LookupClient] = {}
        for name in names:
            module = importlib.import_module(f"benches.micro.lookup_{name}")
            clients[name] = stack.enter_context(module.open_client(tokens, folder))
        processes = [process for client in clients.values() for process in client.processes]

        def measure(name: str, _index: int) -> Sample:
            wait_for_quiet(processes)
            # The list is newly decoded, like the one that reaches vLLM's scheduler.
            fresh = json.loads(json.dumps(tokens))
            return {"lookup_ms": _time_full_hit(name, clients[name], fresh) * 1e3}

        return alternate("lookup", names, rounds, measure)


def figures(samples: Samples) -> Iterator[Figure]:
    times = {name: arm["lookup_ms"] for name, arm in samples.items()}
    for name, values in times.items():
        yield Figure(f"{name}: {_TOKENS:,} tokens", stats.median(values), "ms")
    if {"kvcache", "lmcache"} <= times.keys():
        ratio = stats.paired_ratio(times["kvcache"], times["lmcache"])
        yield Figure("kvcache / lmcache", ratio, "x", at_most=0.2)


def _time_full_hit(name: str, client: LookupClient, tokens: list[int]) -> float:
    start = time.perf_counter()
    matched = client.lookup(tokens)
    seconds = time.perf_counter() - start
    client.release()
    expected = len(tokens) - len(tokens) % client.block_tokens
    if matched != expected:
        raise BenchError(f"{name} matched {matched} tokens, not {expected}")
    return seconds
