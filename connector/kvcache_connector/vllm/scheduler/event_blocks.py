"""The blocks that KV events describe."""

from array import array
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import Request

from kvcache_connector.vllm.compat import versions

# The daemon's tiers, as bits of `EventBlock.tiers`.
DRAM, LOWER_TIERS = 0b001, 0b110


@dataclass(eq=False, slots=True)
class EventBlock:
    """A block as vLLM's own events describe it, and what routers have been told of it."""

    key: bytes
    parent_key: bytes | None
    hash: bytes
    parent_hash: bytes | None
    depth: int
    tokens: bytes
    lora: Any
    salt: str | None
    extra_keys: tuple[Any, ...] | None
    tiers: int = 0
    """A bit for each tier that has the block."""
    announced_tiers: int = 0
    """The value of `tiers` that routers last heard of."""

    @classmethod
    def of(
        cls,
        request: Request,
        depth: int,
        size: int,
        hashes_per_block: int,
        key: bytes,
        parent_key: bytes | None,
    ) -> "EventBlock":
        tokens = range(depth * size, (depth + 1) * size)
        return cls(
            key,
            parent_key,
            request.block_hashes[(depth + 1) * hashes_per_block - 1],
            request.block_hashes[depth * hashes_per_block - 1] if depth else None,
            depth,
            array("I", request.all_token_ids[tokens.start : tokens.stop]).tobytes(),
            request.lora_request,
            request.cache_salt,
            versions.event_extra_keys(request, tokens),
        )
