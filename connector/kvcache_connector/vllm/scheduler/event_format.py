"""Builds KV events in the form that llm-d and Dynamo read correctly."""

import functools
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.scheduler.event_blocks import DRAM, LOWER_TIERS, EventBlock

# Dynamo's workers put this before each salt that they pass to vLLM.
_DYNAMO_SALT_PREFIX = "dynamo-cache-salt:"


class EventFormat:
    def __init__(self, part: Part, cache_manager: Any, storage_medium: str) -> None:
        self._block_tokens, self._group = part.kind.block_tokens, part.groups[0]
        self._kind = versions.event_cache_kind(cache_manager, self._group)
        # llm-d has no weight for STORAGE unless it is given one. It then scores such a block as a
        # GPU hit or as a miss, depending on its release.
        if storage_medium == "storage" or (storage_medium == "auto" and _is_dynamo_worker()):
            self.media = {"CPU": DRAM, "STORAGE": LOWER_TIERS}
        else:
            self.media = {"CPU": DRAM | LOWER_TIERS}

    def stored(self, run: Sequence[EventBlock], medium: str) -> Any:
        """`run` is consecutive blocks of one prompt."""
        first = run[0]
        salt = first.salt or ""
        # vLLM gives a salt only with a prompt's first block. Dynamo does not carry it on to later
        # events of STORAGE, nor past a block that has left one tier, so each event repeats it.
        has_dynamo_salt = salt.startswith(_DYNAMO_SALT_PREFIX)
        return versions.make_event(
            _stored_with_salt() if has_dynamo_salt else BlockStored,
            block_hashes=[maybe_convert_block_hash(block.hash) for block in run],
            parent_block_hash=first.parent_hash and maybe_convert_block_hash(first.parent_hash),
            token_ids=array("I", b"".join(block.tokens for block in run)).tolist(),
            block_size=self._block_tokens,
            lora_id=first.lora and first.lora.adapter_id,
            medium=medium,
            lora_name=first.lora and first.lora.name,
            extra_keys=[block.extra_keys for block in run],
            group_idx=self._group,
            # Both routers drop the events of a group whose kind they have not been told.
            kv_cache_spec_kind=self._kind,
            cache_salt=salt.removeprefix(_DYNAMO_SALT_PREFIX),
        )

    def removed(self, blocks: Sequence[EventBlock], medium: str) -> Any:
        hashes = [maybe_convert_block_hash(block.hash) for block in blocks]
        return versions.make_event(
            BlockRemoved, block_hashes=hashes, medium=medium, group_idx=self._group
        )


def _is_dynamo_worker() -> bool:
    """Whether this is `python -m dynamo.vllm`. vLLM's processes inherit its `sys.argv`."""
    return Path(*sys.argv[:1]).match("dynamo/vllm/__main__.py")


@functools.cache
def _stored_with_salt() -> Any:
    if BlockStored.__struct_config__.array_like:
        return BlockStored  # This release's events are lists, in which a field has no name.
    field = ("cache_salt", str | None, None)
    return msgspec.defstruct("BlockStored", [field], bases=(BlockStored,))
