"""Publishes KV events, which tell routers in which of the daemon's tiers this engine's blocks are.

The daemon knows where blocks are, but only by their keys. An event needs a block's tokens and
vLLM's hash, so those are kept here for the blocks that this engine has stored or hit.
"""

import itertools
import time
from collections import OrderedDict
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector import _native
from kvcache_connector.client.jobs import KEY_BYTES
from kvcache_connector.client.log import warn_once
from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.scheduler.announcements import Announcements
from kvcache_connector.vllm.scheduler.event_blocks import LOWER_TIERS, EventBlock
from kvcache_connector.vllm.scheduler.event_format import EventFormat
from kvcache_connector.vllm.scheduler.request import RequestState
from kvcache_connector.vllm.scheduler.startup import EngineParts

_BLOCKS_MAX = 1 << 18
# This bounds the work in one step of the engine.
_LOCATED_AT_ONCE = 2048
_POLL_S = 0.02
# After its last request, an engine keeps stepping this long to hear of writes to lower tiers.
_AWAKE_S = 10.0


class KVEvents:
    def __init__(
        self,
        client: _native.Client,
        part: Part,
        cache_manager: Any,
        storage_medium: str,
        writes_back: bool,
    ) -> None:
        self._writes_back = writes_back
        self._client, self._part = client, part
        self._namespace = part.namespace.to_native()
        pool = cache_manager.block_pool
        self._hashes_per_block = part.kind.block_tokens // pool.hash_block_size
        self._blocks: OrderedDict[bytes, EventBlock] = OrderedDict()
        """By key, least recently used first."""
        event_format = EventFormat(part, cache_manager, storage_medium)
        self._announcements = Announcements(self._blocks, event_format, pool, part.groups[0])
        self._unwritten: set[bytes] = set()
        """Stored blocks that may yet be written to a lower tier."""
        self._unlocated: dict[bytes, None] = {}
        """Blocks about which the daemon must be asked, in order."""
        self._in_no_tier: set[bytes] = set()
        self._cursor: int | None = None
        self._call: _native.PendingChanges | None = None
        self._called_at = self._awake_until = 0.0
        self._is_poll_due = self._is_disconnected = self._own_cache_was_reset = False

    @classmethod
    def if_enabled(
        cls,
        config: VllmConfig,
        client: _native.Client,
        engine: EngineParts,
        cache_manager: Any,
        storage_medium: str,
        writes_back: bool,
    ) -> "KVEvents | None":
        if not (config.kv_events_config and config.kv_events_config.enable_kv_cache_events):
            return None
        if (part := engine.parts[0]).kind.is_sparse or part.host != engine.own_host:
            warn_once("no KV events are published, since no layer on this host has full attention")
            return None
        return cls(client, part, cache_manager, storage_medium, writes_back)

    def track_store(self, state: RequestState, blocks: range) -> None:
        keys = self.track(state, blocks)
        self._unwritten.update(keys)
        # Known blocks are located again too, since an answer in flight may predate the store.
        self._unlocated.update(dict.fromkeys(keys))

    def track(self, state: RequestState, blocks: range) -> list[bytes]:
        """Starts to follow blocks that the daemon may have. Returns their keys."""
        if state.has_stale_keys:
            return []
        request, size = state.request, self._part.kind.block_tokens
        hashed_blocks = len(request.block_hashes) // self._hashes_per_block
        blocks = blocks[: max(0, hashed_blocks - blocks.start)]
        chain, start = state.keys.chains[0], blocks.start
        keys = _split(chain.keys(start, blocks.stop)) if blocks else []
        parent = chain.keys(start - 1, start) if blocks and start else None
        for depth, key in zip(blocks, keys, strict=True):
            if key not in self._blocks:
                block = EventBlock.of(request, depth, size, self._hashes_per_block, key, parent)
                self._blocks[key], self._unlocated[key] = block, None
            parent = key
        # vLLM has these blocks now, and announces them itself.
        self._announcements.retry_descendants(keys)
        for key in reversed(keys):
            self._blocks.move_to_end(key)
        while len(self._blocks) > _BLOCKS_MAX:
            self._withdraw(self._blocks.popitem(last=False)[1])
        self.wake()
        return keys

    def wake(self) -> None:
        self._is_poll_due, self._awake_until = True, time.monotonic() + _AWAKE_S

    def note_own_cache_reset(self) -> None:
        """vLLM then tells routers that all of this engine's blocks are gone, in every tier."""
        self._own_cache_was_reset = True

    def withdraw_all(self) -> None:
        while self._blocks:
            self._withdraw(self._blocks.popitem()[1])
        self._unwritten.clear()
        self.wake()

    def is_busy(self) -> bool:
        """Whether there are events to publish, or some are expected soon."""
        is_waiting = self._is_poll_due or self._call is not None or bool(self._unwritten)
        has_events = self._announcements.is_pending() or self._own_cache_was_reset
        return has_events or (is_waiting and time.monotonic() < self._awake_until)

    def take(self) -> list[Any]:
        if self._own_cache_was_reset:
            self._own_cache_was_reset = False
            self._announcements.start_again()
        self._collect_changes()
        if self._call is None and time.monotonic() - self._called_at >= _POLL_S:
            self._ask_for_changes()
        return self._announcements.take()

    def _ask_for_changes(self) -> None:
        count = 0 if self._is_disconnected else _LOCATED_AT_ONCE
        keys = list(itertools.islice(self._unlocated, count))
        for key in keys:
            del self._unlocated[key]
        self._called_at, self._is_poll_due = time.monotonic(), bool(self._unlocated)
        if not self._blocks:
            self._unwritten.clear()
        else:
            self._call = self._client.changes(self._cursor, self._namespace, b"".join(keys))

    def _collect_changes(self) -> None:
        try:
            if self._call is None or (answer := self._call.wait(0)) is None:
                return
        except _native.DaemonError:
            if not self._is_disconnected:
                for block in self._blocks.values():
                    self._withdraw(block)
            self._call, self._is_disconnected, self._awake_until = None, True, 0.0
            return
        self._cursor, keys, changes = answer.cursor, answer.keys, answer.states
        if answer.lost or self._is_disconnected:
            # All blocks are located again, shallowest first, since a router needs the parent.
            by_depth = sorted(self._blocks, key=lambda key: self._blocks[key].depth)
            self._unlocated = dict.fromkeys(by_depth)
        self._call, self._is_disconnected = None, False
        if self._unlocated:
            self.wake()
        for key, change in zip(_split(keys), changes, strict=True):
            if (known := self._blocks.get(key)) is not None:
                tier, is_present = divmod(change, 2)
                known.tiers = known.tiers & ~(1 << tier) | is_present << tier
                # A block that waits to be located may have a parent that routers do not know yet.
                if key not in self._unlocated:
                    self._announcements.note_change(known)
                (self._in_no_tier.discard if known.tiers else self._in_no_tier.add)(key)
                if known.tiers & LOWER_TIERS:
                    self._unwritten.discard(key)
        if not answer.is_writing and not self._unlocated:
            self._unwritten.clear()
        # A block on its way to a lower tier may be in none yet, so it is kept while writes go on.
        if not answer.is_writing or len(self._in_no_tier) > _BLOCKS_MAX // 8:
            for key in self._in_no_tier:
                # A write-back can return a block at any time, and routers must then hear of it.
                if key not in self._unlocated and not self._writes_back:
                    self._blocks.pop(key, None)
            self._in_no_tier.clear()

    def _withdraw(self, block: EventBlock) -> None:
        block.tiers = 0
        self._announcements.note_change(block)


def _split(joined: bytes) -> list[bytes]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]
