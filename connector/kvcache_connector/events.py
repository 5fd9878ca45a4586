"""Follows the blocks that this engine has stored or hit through the daemon's tiers, for routers.

The daemon knows where blocks are, but only by their keys. Their tokens are kept here.
"""

import itertools
import time
from collections import OrderedDict
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector import _native
from kvcache_connector.announcements import STORAGE, Block, announce
from kvcache_connector.jobs import KEY_BYTES
from kvcache_connector.log import warn_once
from kvcache_connector.parts import Part
from kvcache_connector.resets import Resets
from kvcache_connector.tracked import Tracked

_BLOCKS_MAX = 1 << 18
# These bound what one step of the engine pays.
_LOCATED_AT_ONCE = 2048
_ANNOUNCED_AT_ONCE = 4096
_POLL_S = 0.02
# How long after its last request an engine steps to hear of writes to lower tiers.
_AWAKE_S = 10.0


class Events:
    def __init__(
        self, client: _native.Client, part: Part, hash_tokens: int, own_resets: Resets
    ) -> None:
        self._client, self._part = client, part
        self._namespace = _native.Namespace(*part.namespace)
        self._hashes_each = part.kind.block_tokens // hash_tokens
        self._own_resets, self._seen_resets = own_resets, own_resets.count
        self._blocks: OrderedDict[bytes, Block] = OrderedDict()
        """Least recently used first."""
        self._changed: set[Block] = set()
        self._backlog: list[Block] = []
        """The next to be announced is last."""
        self._unwritten: set[bytes] = set()
        self._unlocated: dict[bytes, None] = {}
        self._nowhere: set[bytes] = set()
        self._cursor: int | None = None
        self._call: _native.Changes | None = None
        self._called_at = self._awake_until = 0.0
        self._is_due = self._is_cut_off = False

    @classmethod
    def if_wanted(
        cls, config: VllmConfig, client: _native.Client, part: Part, pool: Any, resets: Resets
    ) -> "Events | None":
        if not (config.kv_events_config and config.kv_events_config.enable_kv_cache_events):
            return None
        if part.kind.is_sparse:
            warn_once("no KV events are published for a model without full attention")
            return None
        return cls(client, part, pool.hash_block_size, resets)

    def note_hit(self, tracked: Tracked) -> None:
        blocks = tracked.shared_tokens // self._part.kind.block_tokens
        if blocks > tracked.announced_blocks:
            self._note(tracked, range(tracked.announced_blocks, blocks))
            tracked.announced_blocks = blocks

    def note_store(self, tracked: Tracked, blocks: range) -> None:
        keys = self._note(tracked, blocks)
        self._unwritten.update(keys)
        # Even known ones: an answer that is on its way may be from before the store.
        self._unlocated.update(dict.fromkeys(keys))

    def _note(self, tracked: Tracked, blocks: range) -> list[bytes]:
        """Blocks that the daemon may have. Returns their keys."""
        if tracked.retired:
            return []
        request, size = tracked.request, self._part.kind.block_tokens
        blocks = blocks[: max(0, len(request.block_hashes) // self._hashes_each - blocks.start)]
        keys = _split(tracked.chains[0].keys(blocks.start, blocks.stop)) if blocks else []
        for depth, key in zip(blocks, keys, strict=True):
            if key not in self._blocks:
                self._blocks[key] = Block.of(request, depth, size, self._hashes_each)
                self._unlocated[key] = None
        for key in reversed(keys):
            self._blocks.move_to_end(key)
        while len(self._blocks) > _BLOCKS_MAX:
            self._withdraw(self._blocks.popitem(last=False)[1])
        self.wake()
        return keys

    def wake(self) -> None:
        self._is_due, self._awake_until = True, time.monotonic() + _AWAKE_S

    def withdraw_all(self) -> None:
        while self._blocks:
            self._withdraw(self._blocks.popitem()[1])
        self._unwritten.clear()
        self.wake()

    def is_busy(self) -> bool:
        is_waiting = self._is_due or self._call is not None or bool(self._unwritten)
        has_news = self._changed or self._backlog or self._seen_resets != self._own_resets.count
        return bool(has_news) or (is_waiting and time.monotonic() < self._awake_until)

    def take(self) -> list[Any]:
        if self._seen_resets != self._own_resets.count:
            # vLLM has just told routers that all of this engine's blocks are gone.
            self._seen_resets = self._own_resets.count
            self._changed, self._backlog = set(self._blocks.values()), []
            for block in self._changed:
                block.announced = 0
        self._collect()
        if self._call is None and time.monotonic() - self._called_at >= _POLL_S:
            self._ask()
        if not self._backlog:
            self._backlog, self._changed = sorted(self._changed, key=_turn, reverse=True), set()
        changed = self._backlog[-_ANNOUNCED_AT_ONCE:]
        del self._backlog[-_ANNOUNCED_AT_ONCE:]
        return announce(changed, self._part.kind.block_tokens, self._part.groups[0])

    def _ask(self) -> None:
        keys = [] if self._is_cut_off else list(itertools.islice(self._unlocated, _LOCATED_AT_ONCE))
        for key in keys:
            del self._unlocated[key]
        self._called_at, self._is_due = time.monotonic(), bool(self._unlocated)
        if not self._blocks:
            self._unwritten.clear()
        else:
            self._call = self._client.changes(self._cursor, self._namespace, b"".join(keys))

    def _collect(self) -> None:
        try:
            if self._call is None or (answer := self._call.wait(0)) is None:
                return
        except _native.DaemonError:
            if not self._is_cut_off:
                for block in self._blocks.values():
                    self._withdraw(block)
            self._call, self._is_cut_off, self._awake_until = None, True, 0.0
            return
        self._cursor, is_lost, keys, states, is_writing = answer
        if is_lost or self._is_cut_off:
            # Heads first, since a router needs a block's parent.
            self._unlocated = dict.fromkeys(
                sorted(self._blocks, key=lambda k: self._blocks[k].depth)
            )
        self._call, self._is_cut_off = None, False
        if self._unlocated:
            self.wake()
        for key, state in zip(_split(keys), states, strict=True):
            if (known := self._blocks.get(key)) is not None:
                tier, is_there = divmod(state, 2)
                known.tiers = known.tiers & ~(1 << tier) | is_there << tier
                # Until its turn to be located, its parent may be unknown to routers.
                if key not in self._unlocated:
                    self._changed.add(known)
                (self._nowhere.discard if known.tiers else self._nowhere.add)(key)
                if known.tiers & STORAGE:
                    self._unwritten.discard(key)
        if not is_writing and not self._unlocated:
            self._unwritten.clear()
        # One that only passes through the pool is in no tier until it has been written.
        if not is_writing or len(self._nowhere) > _BLOCKS_MAX // 8:
            for key in self._nowhere:
                if key not in self._unlocated:
                    self._blocks.pop(key, None)
            self._nowhere.clear()

    def _withdraw(self, block: Block) -> None:
        block.tiers = 0
        self._changed.add(block)


def _turn(block: Block) -> int:
    """Tails go before heads, and then heads come before tails."""
    return block.depth if block.tiers & ~block.announced else -1 - block.depth


def _split(joined: bytes) -> list[bytes]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]
