"""Turns changes of blocks into events, in an order in which a router can follow them.

A router finds a block's place through its parent. llm-d drops a block whose parent it does not
know, and does not ask again. So a block is announced only once its parent has been, by the
connector or by vLLM. This matters when a remote store has lost a block in the middle of a prompt.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from kvcache_connector.vllm.scheduler.event_blocks import EventBlock
from kvcache_connector.vllm.scheduler.event_format import EventFormat

# This bounds the work in one step of the engine.
_ANNOUNCED_AT_ONCE = 4096


class Announcements:
    def __init__(
        self, blocks: Mapping[bytes, EventBlock], event_format: EventFormat, pool: Any, group: int
    ) -> None:
        """`blocks` are the tracked blocks by key, and `pool` is vLLM's own cache."""
        self._blocks, self._format, self._pool, self._group = blocks, event_format, pool, group
        self._changed: set[EventBlock] = set()
        self._backlog: list[EventBlock] = []
        """Changed blocks, sorted so that the next to be announced is last."""
        self._orphans: dict[bytes | None, set[EventBlock]] = {}
        """Blocks that are held back, by the key of the parent that they wait for."""

    def is_pending(self) -> bool:
        return bool(self._changed or self._backlog)

    def note_change(self, block: EventBlock) -> None:
        self._changed.add(block)
        if siblings := self._orphans.get(block.parent_key):
            siblings.discard(block)
            if not siblings:
                del self._orphans[block.parent_key]

    def retry_descendants(self, keys: Iterable[bytes]) -> None:
        """Call it when routers may have learned of these blocks."""
        parents = [key for key in keys if key in self._orphans]
        while parents:
            children = self._orphans.pop(parents.pop(), ())
            self._changed.update(children)
            parents.extend(child.key for child in children)

    def start_again(self) -> None:
        """Call it when routers have been told to forget every block."""
        self._changed, self._backlog, self._orphans = set(self._blocks.values()), [], {}
        for block in self._changed:
            block.announced_tiers = 0

    def take(self) -> list[Any]:
        if not self._backlog:
            self._backlog = sorted(self._changed, key=_announcement_order, reverse=True)
            self._changed = set()
        changed = self._backlog[-_ANNOUNCED_AT_ONCE:]
        del self._backlog[-_ANNOUNCED_AT_ONCE:]

        runs: list[tuple[list[EventBlock], str]] = []
        ending_in: dict[tuple[bytes | None, str], list[EventBlock]] = {}
        removed: dict[str, list[EventBlock]] = {}
        for block in sorted(changed, key=lambda block: block.depth):
            before, now = block.announced_tiers, self._tiers_to_announce(block)
            block.announced_tiers = now
            for medium, tiers in self._format.media.items():
                if now & tiers and not before & tiers:
                    if (run := ending_in.pop((block.parent_key, medium), None)) is None:
                        runs.append((run := [], medium))
                    run.append(block)
                    ending_in[block.key, medium] = run
                elif before & tiers and not now & tiers:
                    removed.setdefault(medium, []).append(block)
        self.retry_descendants(block.key for block in changed if block.announced_tiers)
        events = [self._format.stored(run, medium) for run, medium in runs]
        return events + [self._format.removed(gone[::-1], name) for name, gone in removed.items()]

    def _tiers_to_announce(self, block: EventBlock) -> int:
        """Until its parent is known, a block can only leave a medium."""
        media = self._format.media.values()
        unannounced = sum(tiers for tiers in media if not block.announced_tiers & tiers)
        if not block.tiers & unannounced or self._is_parent_known(block):
            return block.tiers
        self._orphans.setdefault(block.parent_key, set()).add(block)
        return block.tiers & ~unannounced

    def _is_parent_known(self, block: EventBlock) -> bool:
        if block.parent_key is None:
            return True
        if (parent := self._blocks.get(block.parent_key)) and parent.announced_tiers:
            return True
        # vLLM's events of this step go out before the connector's, so routers know its cache.
        return bool(self._pool.get_cached_block(block.parent_hash, [self._group]))


def _announcement_order(block: EventBlock) -> int:
    """Removals go deepest first, then additions shallowest first, so no router sees an orphan."""
    return block.depth if block.tiers & ~block.announced_tiers else -1 - block.depth
