"""The loads and stores that a worker is given. They can be pickled, to cross processes."""

from collections.abc import Sequence
from typing import NamedTuple

from kvcache_connector import _native
from kvcache_connector.client.fingerprint import Checkpoint

KEY_BYTES = 32


class Namespace(NamedTuple):
    """A set of blocks that have the same meaning and size. Each rank stores a shard of a block."""

    digest: bytes
    model: str
    block_tokens: int
    shard_bytes: tuple[int, ...]
    shard_nodes: tuple[int | None, ...] = ()
    """The NUMA node that is nearest to each shard's GPU."""

    def to_native(self) -> _native.Namespace:
        return _native.Namespace(*self)


class AdapterFiles(NamedTuple):
    """The LoRA files behind a job's keys. A worker that has read other files refuses the job."""

    lora_id: int
    checkpoint: Checkpoint


class Load(NamedTuple):
    request_id: str
    keys: bytes
    """The key of each block, joined."""
    pages: list[int]
    part: int = 0
    """An index into the model's parts, which `parts.py` explains."""
    adapter: AdapterFiles | None = None


class Store(NamedTuple):
    id: int
    parent: bytes
    """The key of the block before the first. At a prompt's start, the namespace's digest."""
    keys: bytes
    pages: list[int]
    part: int = 0
    adapter: AdapterFiles | None = None
    is_write_back: bool = False
    """It returns blocks that the pool has dropped as duplicates, and which lower tiers have."""


Job = Load | Store


class NativeJob(NamedTuple):
    """A load or a store as `_native.Worker` takes it."""

    id: int
    namespace: _native.Namespace
    part: _native.Part
    keys: bytes
    pages: Sequence[int]
    parent: bytes | None = None
    """Only a store has one."""
    is_write_back: bool = False
