"""Identifies images, audio and video by the tensors that the model is given.

vLLM's name for an item is not enough: a client may have chosen it, even if it looks like a hash.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.v1.request import Request

from kvcache_connector.client import checksum
from kvcache_connector.client.errors import NotCacheable

# This is more than vLLM's own caches can hold, so they forget a name before the connector does.
_NAMES_MAX = 1 << 18
# It takes the place of the digest of a name that has been used for two different items.
_REUSED = b""


class Item(NamedTuple):
    name: str
    data: Any
    tokens: int


def name_of(feature: Any) -> str:
    return str(feature.mm_hash or feature.identifier)


def items(request: Request) -> list[Item]:
    """Call it when the request arrives, since vLLM may let go of the data later."""
    return [Item(name_of(f), f.data, f.mm_position.length) for f in request.mm_features]


class MediaRegistry:
    def __init__(self) -> None:
        self._digests: OrderedDict[str, bytes] = OrderedDict()
        """By name, least recently used first."""

    def identify(self, wanted: Sequence[Item]) -> list[bytes]:
        """Raises NotCacheable."""
        digests = [_digest(item) for item in wanted]
        for item, digest in zip(wanted, digests, strict=True):
            if self._digests.setdefault(item.name, digest) != digest:
                self._digests[item.name] = _REUSED
            self._digests.move_to_end(item.name)
        while len(self._digests) > _NAMES_MAX:
            self._digests.popitem(last=False)
        self.check_names(wanted)
        return digests

    def check_names(self, wanted: Sequence[Item]) -> None:
        """Refuses a reused name, since vLLM's own caches may then serve the other item's KV."""
        if any(self._digests.get(item.name) == _REUSED for item in wanted):
            raise NotCacheable("one media uuid has named two different items in this engine")


def _digest(item: Item) -> bytes:
    # vLLM's processor cache gives the same object each time, so an item is read only once.
    if isinstance(known := getattr(item.data, "kvcache_digest", None), bytes):
        return known
    digest, values = hashlib.sha256(), 0
    for name in sorted(item.data or ()):
        for leaf in _leaves(name, item.data[name].data):
            if isinstance(leaf, str):
                digest.update(f"{leaf!r}\n".encode())
                continue
            values += leaf.numel()
            digest.update(f"{leaf.dtype} {list(leaf.shape)}\n".encode())
            digest.update(checksum.host_bytes(leaf))
    # Fewer values than tokens can only be a description of the item, or its shared-memory address.
    if values < max(item.tokens, 1):
        raise NotCacheable(
            "its media did not reach the scheduler, as with --mm-processor-cache-type shm"
        )
    item.data.kvcache_digest = digest.digest()
    return digest.digest()


def _leaves(label: str, value: Any) -> Iterator[str | torch.Tensor]:
    yield label
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for index, element in enumerate(value):
            yield from _leaves(f"{label}[{index}]", element)
    elif value is None or isinstance(value, int | float | str | bytes):
        yield repr(value)
    else:
        raise NotCacheable(f"its media has a {type(value).__name__}, which cannot be hashed")
