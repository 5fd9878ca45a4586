"""The loads and stores that a worker is given."""

from typing import NamedTuple

from kvcache_connector.fingerprint import Checkpoint

KEY_BYTES = 32


class Namespace(NamedTuple):
    """The arguments of `_native.Namespace`, which cannot be pickled."""

    digest: bytes
    model: str
    block_tokens: int
    shard_bytes: tuple[int, ...]
    shard_nodes: tuple[int | None, ...] = ()


class Route(NamedTuple):
    """Where one rank has a namespace's blocks. A job lists a page of each group for each block."""

    shard: int
    groups: tuple[int, ...]
    is_sparse: bool


class AdapterFiles(NamedTuple):
    """What a job's keys take an adapter to be. A worker that has read other files refuses it."""

    number: int
    checkpoint: Checkpoint


class Load(NamedTuple):
    request_id: str
    keys: bytes
    pages: list[int]
    part: int = 0
    adapter: AdapterFiles | None = None


class Store(NamedTuple):
    id: int
    parent: bytes
    keys: bytes
    pages: list[int]
    part: int = 0
    adapter: AdapterFiles | None = None
