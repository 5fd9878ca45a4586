"""One arm's running server, and the measurement of a batch on it."""

import asyncio
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benches.blowup.client import Client, Prompt
from benches.blowup.records import Batch, Tokens
from benches.blowup.server import Server
from benches.common.errors import BenchError
from harness.daemon import Daemon
from harness.process import ProcessError

Drive = Callable[[Client], Awaitable[None]]
"""Sends the requests of one batch."""

ENGINE = "engine"
KVCACHE = "kvcache"
HOLD = "kvcache-hold"
HBM = "kvcache-hbm"
LMCACHE = "lmcache"
OFFLOADER = "offloader"
UNNAMED = "server"
"""The arm of a `--url` that names none."""
STARTABLE_ARMS = (ENGINE, KVCACHE, HOLD, LMCACHE, OFFLOADER, HBM)

_decode_probe_line = msgspec.json.Decoder(tuple[str, Tokens]).decode


@dataclass(eq=False)
class Target:
    arm: str
    server: Server
    daemon: Daemon | None = None
    probe: Path | None = None
    first_request: Batch | None = None
    """The first request that the engine served, if the benchmark itself started the engine."""
    _probe_offset: int = field(default=0, init=False)

    def measure(self, case: str, drive: Drive) -> Batch:
        tokens, loaded = self.server.token_counts(), self._loaded_bytes()
        batch = asyncio.run(self._drive(case, drive))
        self._attribute(batch)
        try:
            batch.tokens = _since(tokens, self.server.token_counts())
            if loaded:
                moved = {tier: now - loaded[tier] for tier, now in self._loaded_bytes().items()}
                batch.loaded_bytes, batch.hbm_tier_bytes = sum(moved.values()), moved.get("hbm")
        except (BenchError, ProcessError, subprocess.TimeoutExpired):
            # If the server has died, this batch's failures are recorded first, and the run stops at
            # the next batch.
            if not batch.failed:
                raise
        return batch

    def burst(self, case: str, prompts: Sequence[Prompt], max_tokens: int) -> Batch:
        return self.measure(case, lambda client: client.burst(prompts, max_tokens))

    async def _drive(self, case: str, drive: Drive) -> Batch:
        async with Client.open(self.server.url, self.server.model) as client:
            cpu = time.process_time()
            await drive(client)
            seconds, cpu = client.now(), time.process_time() - cpu
        batch = Batch(self.arm, case, client.records, seconds, cpu)
        batch.extra, batch.gaps_ms = client.extra, client.gaps_ms
        return batch

    def _attribute(self, batch: Batch) -> None:
        if self.probe is None:
            return
        with self.probe.open("rb") as log:
            log.seek(self._probe_offset)
            whole, newline, _ = log.read().rpartition(b"\n")
        self._probe_offset += len(whole) + len(newline)
        # vLLM's request id is "cmpl-", then our id, and then suffixes of its own.
        lines = map(_decode_probe_line, whole.splitlines())
        found = {name.split("-")[1]: tokens for name, tokens in lines}
        for request in batch.requests:
            request.tokens = found.get(request.id)

    def _loaded_bytes(self) -> dict[str, int]:
        tiers = {} if self.daemon is None else self.daemon.status()["tiers"]
        return {name: tier["loaded_bytes"] for name, tier in tiers.items()}


def _since(before: Tokens | None, now: Tokens | None) -> Tokens | None:
    if before is None or now is None:
        return None
    loaded = {tier: count - before.loaded.get(tier, 0) for tier, count in now.loaded.items()}
    loaded = {tier: count for tier, count in loaded.items() if count}
    return Tokens(now.computed - before.computed, now.hbm - before.hbm, loaded)
