"""Stores and loads synthetic prompts on a real daemon, as one rank of an engine would."""

import json
import subprocess
import time
from typing import Any

import torch

from benches.common.errors import BenchError
from harness.daemon import Daemon
from harness.native import NativeScheduler, NativeWorker
from harness.process import installed_program
from kvcache_connector import _native


class Driver:
    def __init__(self, daemon: Daemon, block_bytes: int, blocks: int, pages: Any = None) -> None:
        """`pages` is a tensor with a row for each block. By default its bytes are random."""
        self.daemon, self.block_bytes, self.blocks = daemon, block_bytes, blocks
        self.bytes = blocks * block_bytes
        self._digest = block_bytes.to_bytes(32, "little")
        namespace = _native.Namespace(self._digest, "bench", 1, [block_bytes])
        if pages is None:
            pages = torch.randint(1 << 62, (blocks, block_bytes // 8))
        self._worker = NativeWorker(daemon.socket, namespace, pages)
        self._scheduler = NativeScheduler(daemon.socket, namespace)

    def chain(self, prompt: int, blocks: int | None = None) -> _native.KeyChain:
        chain = _native.KeyChain(self._digest, 1)
        chain.extend([prompt] * (blocks or self.blocks))
        return chain

    def store(self, chain: _native.KeyChain) -> None:
        self._worker.store(self._digest, chain.keys(0, len(chain)), range(len(chain)))

    def look_up(self, chain: _native.KeyChain) -> int:
        return self._scheduler.cached_tokens(chain, len(chain))

    def hit(self, chain: _native.KeyChain, start: int = 0) -> float:
        """Times a lookup of the chain and a load of its blocks from `start` on, in seconds."""
        keys, pages = chain.keys(start, len(chain)), list(range(start, len(chain)))
        started = time.perf_counter()
        if (found := self.look_up(chain)) != len(chain):
            raise BenchError(f"a lookup of {len(chain)} blocks found {found}")
        self._worker.load(keys, pages)
        return time.perf_counter() - started

    def reload(self, chain: _native.KeyChain, tier: str, start: int = 0) -> float:
        """Empties DRAM and times a `hit` from the tier. Returns its speed in bytes a second."""
        self.empty_dram()
        before = self.tier(tier)["loaded_bytes"]
        seconds = self.hit(chain, start)
        if self.tier(tier)["loaded_bytes"] - before != self.bytes:
            raise BenchError(f"not every block came from the {tier} tier, once")
        return self.bytes / seconds

    def is_writing(self) -> bool:
        """Unlike `tier`, this starts no process, so it is cheap enough to poll."""
        return self._scheduler.is_writing()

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
