"""What routers have been told of each block, and the events that bring them up to date."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash
from vllm.v1.request import Request

from kvcache_connector.vllm.compat import versions

# vLLM's events name a medium. These are the bits of the daemon's tiers that count as each.
CPU, STORAGE = 0b001, 0b110
_MEDIA = {"CPU": CPU, "STORAGE": STORAGE}


@dataclass(eq=False, slots=True)
class EventBlock:
    """A block as vLLM's own events describe it."""

    hash: Any
    parent: Any
    depth: int
    tokens: bytes
    lora: Any
    extra_keys: tuple[Any, ...] | None
    tiers: int = 0
    """A bit for each tier that has the block."""
    announced_tiers: int = 0
    """The value of `tiers` that routers last heard of."""

    @classmethod
    def of(cls, request: Request, depth: int, size: int, hashes_per_block: int) -> "EventBlock":
        def hash_of(block: int) -> Any:
            return maybe_convert_block_hash(
                request.block_hashes[(block + 1) * hashes_per_block - 1]
            )

        tokens = range(depth * size, (depth + 1) * size)
        return cls(
            hash_of(depth),
            hash_of(depth - 1) if depth else None,
            depth,
            array("I", request.all_token_ids[tokens.start : tokens.stop]).tobytes(),
            request.lora_request,
            versions.event_extra_keys(request, tokens),
        )


def announce(blocks: Iterable[EventBlock], block_tokens: int, group: int) -> list[Any]:
    """Makes the events. A parent is added before its children, and removed after them."""
    changed = [block for block in blocks if block.tiers != block.announced_tiers]
    changed.sort(key=lambda block: block.depth)
    stored, removed = [], []
    for medium, bits in _MEDIA.items():
        ending_in: dict[Any, Any] = {}
        for block in (b for b in changed if b.tiers & bits and not b.announced_tiers & bits):
            if (event := ending_in.pop(block.parent, None)) is None:
                stored.append(event := _stored(block, medium, block_tokens, group))
            event.block_hashes.append(block.hash)
            event.token_ids.extend(array("I", block.tokens))
            event.extra_keys.append(block.extra_keys)
            ending_in[block.hash] = event
        if gone := [
            b.hash for b in changed[::-1] if b.announced_tiers & bits and not b.tiers & bits
        ]:
            fields = {"block_hashes": gone, "medium": medium, "group_idx": group}
            removed.append(versions.make_event(BlockRemoved, **fields))
    for block in changed:
        block.announced_tiers = block.tiers
    return stored + removed


def _stored(first: EventBlock, medium: str, block_tokens: int, group: int) -> Any:
    return versions.make_event(
        BlockStored,
        block_hashes=[],
        parent_block_hash=first.parent,
        token_ids=[],
        block_size=block_tokens,
        lora_id=first.lora and first.lora.adapter_id,
        medium=medium,
        lora_name=first.lora and first.lora.name,
        extra_keys=[],
        group_idx=group,
    )
