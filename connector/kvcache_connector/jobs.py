"""The loads and stores that a worker is given."""

from typing import NamedTuple


class Namespace(NamedTuple):
    """The arguments of `_native.Namespace`, which cannot be pickled."""

    digest: bytes
    model: str
    block_tokens: int
    shard_bytes: tuple[int, ...]
    shard_nodes: tuple[int | None, ...] = ()


class Load(NamedTuple):
    request_id: str
    keys: bytes
    pages: list[int]


class Store(NamedTuple):
    id: int
    parent: bytes
    keys: bytes
    pages: list[int]
