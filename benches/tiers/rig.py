"""One rank's pages on a real daemon, with nothing between them and the native client."""

import json
import subprocess
import time
from typing import Any

import torch

from benches.errors import BenchError
from harness.daemon import Daemon
from harness.process import installed_program
from kvcache_connector import _native

_PATIENCE_S = 120.0


class Rig:
    def __init__(self, daemon: Daemon, block_bytes: int, blocks: int) -> None:
        self.daemon, self.block_bytes, self.blocks = daemon, block_bytes, blocks
        self.bytes = blocks * block_bytes
        self._digest = block_bytes.to_bytes(32, "little")
        self._namespace = _native.Namespace(self._digest, "bench", 1, [block_bytes])
        pages = torch.randint(1 << 62, (blocks, block_bytes // 8))
        self._worker = _native.Worker(daemon.socket, "bench", _native.Layout([pages], blocks), 0)
        self._client = _native.Client(daemon.socket, "bench", self._namespace, 0)
        self._worker.check_attached(_PATIENCE_S)
        self._client.check_attached(_PATIENCE_S)

    def chain(self, prompt: int, blocks: int | None = None) -> _native.KeyChain:
        chain = _native.KeyChain(self._digest, 1)
        chain.extend([prompt] * (blocks or self.blocks))
        return chain

    def store(self, chain: _native.KeyChain) -> None:
        keys, pages = chain.keys(0, len(chain)), range(len(chain))
        self._worker.store(0, self._namespace, self._digest, keys, pages)
        self._expect(len(chain))

    def hit(self, chain: _native.KeyChain, start: int = 0) -> float:
        """The seconds that a lookup takes, and a load of its blocks from `start` on."""
        keys, pages = chain.keys(start, len(chain)), list(range(start, len(chain)))
        started = time.perf_counter()
        search = self._client.search([(chain, None)], [self._namespace], len(chain), False)
        if (found := search.wait(_PATIENCE_S)) is None or found[0] != len(chain):
            raise BenchError(f"a lookup of {len(chain)} blocks found {found}")
        self._worker.load(0, self._namespace, keys, pages)
        self._expect(len(pages))
        return time.perf_counter() - started

    def tier(self, name: str) -> dict[str, Any]:
        tier: dict[str, Any] = self.daemon.status()["tiers"][name]
        return tier

    def wait_for_writes(self, tier: str) -> None:
        self.daemon.wait_until(lambda: not self.tier(tier)["queued_blocks"], "writes", 600)

    def admin(self, *args: str) -> Any:
        command = [str(installed_program("kvcache")), *args, f"--socket={self.daemon.socket}"]
        return json.loads(subprocess.check_output([*command, "--json"]))

    def empty_dram(self) -> None:
        def is_empty() -> bool:
            self.admin("quota", "--model=bench", "--dram=0B")
            return bool(self.tier("dram")["blocks"] == 0)

        self.daemon.wait_until(is_empty, "DRAM to be empty")
        self.admin("quota", "--model=bench", "--none")

    def _expect(self, blocks: int) -> None:
        outcomes = self._worker.take_outcomes(_PATIENCE_S)
        if outcomes != [(0, blocks, None)]:
            raise BenchError(f"a job of {blocks} blocks ended as {outcomes}")
