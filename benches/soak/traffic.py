"""Clients that check every reply, and hang up on some."""

import contextlib
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from http.client import HTTPException

from benches.common.errors import BenchError
from benches.soak.deployment import Deployment
from benches.soak.references import Case, ask
from harness.engine import Engine, EngineError

_HANG_S = 60
_ABORTED_SHARE = 0.15
_VICTIM_CLIENTS = 2


class Traffic:
    def __init__(
        self, deployment: Deployment, cases: Sequence[Case], clients: int, rng: random.Random
    ) -> None:
        self._deployment, self._cases, self._clients, self._rng = deployment, cases, clients, rng
        self._lock = threading.Lock()
        self._sent_at: dict[threading.Thread, float] = {}
        self._problems: list[str] = []
        self.counts: Counter[str] = Counter()
        self.slowest_s = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Sends requests during the `with` block, and waits for all of them to end after it."""
        stop = threading.Event()
        for to_victim in [False] * self._clients + [True] * _VICTIM_CLIENTS:
            arguments = (to_victim, random.Random(self._rng.random()), stop)
            thread = threading.Thread(target=self._run_client, args=arguments, daemon=True)
            self._sent_at[thread] = time.monotonic()
            thread.start()
        try:
            yield
        finally:
            stop.set()
        while any(thread.is_alive() for thread in self._sent_at):
            self.watch(0.1)
        self._sent_at.clear()
        self.watch(0)

    def watch(self, seconds: float) -> None:
        """Sleeps, and then raises the first problem that any client has met."""
        time.sleep(seconds)
        if self._problems:
            raise BenchError(self._problems[0])
        late = time.monotonic() - _HANG_S
        if any(thread.is_alive() and sent < late for thread, sent in self._sent_at.items()):
            raise BenchError(f"a hang: a request has had no reply for {_HANG_S} s")

    def _run_client(self, to_victim: bool, rng: random.Random, stop: threading.Event) -> None:
        deployment, name = self._deployment, "victim" if to_victim else "survivor"
        while not stop.is_set():
            self._sent_at[threading.current_thread()] = time.monotonic()
            engine = deployment.victim if to_victim else deployment.survivor
            if to_victim and not (
                deployment.victim_serves.wait(0.2) and engine is deployment.victim
            ):
                continue
            try:
                self._send(name, engine, rng)
            except (EngineError, HTTPException, OSError, ValueError) as error:
                killed = to_victim and not (
                    deployment.victim_serves.is_set() and engine is deployment.victim
                )
                if not killed:
                    self._problems.append(f"a request failed on the {name}: {error!r}")
                    return

    def _send(self, name: str, engine: Engine, rng: random.Random) -> None:
        case, start = rng.choice(self._cases), time.monotonic()
        if rng.random() < _ABORTED_SHARE:
            # The delay ranges from a millisecond to a few seconds, so that aborts meet requests in
            # every state.
            engine.abandon(case.prompt, 200, after=10 ** rng.uniform(-3, 0.5))
            outcome = "requests aborted"
        else:
            updates = self._deployment.victim_updates
            reply = ask(engine, case.prompt)
            if name == "victim" and (updates % 2 or updates != self._deployment.victim_updates):
                return
            if not case.agrees_with(reply):
                self._problems.append(f"wrong output on the {name}: {reply}, not {case.expected}")
            outcome = f"replies checked on the {name}"
        with self._lock:
            self.counts[outcome] += 1
            self.slowest_s = max(self.slowest_s, time.monotonic() - start)
