"""A model of how llm-d-router 0.10 reads vLLM's events. llm-d itself has no package to install.

It follows that release's schema of events, and its rules for indexing and scoring them.
"""

import collections

import msgspec
import zmq

_MODEL = "model"
_INDEXED_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
DEFAULT_WEIGHTS = {"gpu": 1.0, "cpu": 0.8}


class Event(msgspec.Struct, tag=True):
    pass


class BlockStored(Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(Event):
    block_hashes: list[int]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(Event):
    pass


class Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    data_parallel_rank: int | None = None


class LlmD:
    """The index for one engine. A block's key is its parent's key, its tokens and its strings."""

    def __init__(self, stream, block_tokens, weights=DEFAULT_WEIGHTS):
        self._size, self._weights = block_tokens, weights
        self._kinds, self._key_of = {}, {}
        self._places = collections.defaultdict(collections.Counter)
        """By key: how often each medium and group has announced the block."""
        self._subscriber = zmq.Context.instance().socket(zmq.SUB)
        self._subscriber.subscribe(b"kv@")
        self._subscriber.connect(stream)

    def close(self):
        self._subscriber.close(0)

    def saved_tokens(self, prompt, salt=None, lora=None):
        """The score of the longest prefix, in tokens. A medium without a weight counts as 1."""
        while self._subscriber.poll(0):
            self.apply(self._subscriber.recv_multipart()[2])
        score = 0
        for key in self._keys(lora or _MODEL, prompt, [[salt]]):
            if not (places := self._places[key]):
                break
            score += max(self._weights.get(medium, 1.0) for medium, _ in places)
        return round(score * self._size)

    def apply(self, payload):
        for event in msgspec.msgpack.decode(payload, type=Batch).events:
            if isinstance(event, AllBlocksCleared):
                self._places.clear()
                continue
            group = event.group_idx
            if kind := getattr(event, "kv_cache_spec_kind", None):
                self._kinds[group] = kind
            if group is None or self._kinds.get(group) in _INDEXED_KINDS:
                place = collections.Counter([((event.medium or "gpu").lower(), group)])
                (self._store if isinstance(event, BlockStored) else self._remove)(event, place)

    def _store(self, event, place):
        parent = event.lora_name or _MODEL
        if event.parent_block_hash is not None:
            parent = self._key_of.get(event.parent_block_hash)
        is_dense = len(event.token_ids) == len(event.block_hashes) * event.block_size
        if parent is not None and is_dense:
            keys = self._keys(parent, event.token_ids, event.extra_keys or [])
            for block, key in zip(event.block_hashes, keys, strict=True):
                self._key_of[block] = key
                self._places[key] += place

    def _remove(self, event, place):
        for block in self._key_of.keys() & event.block_hashes:
            self._places[self._key_of[block]] -= place
            if not self._places[self._key_of[block]]:
                del self._key_of[block]

    def _keys(self, key, tokens, extra_keys):
        for turn in range(len(tokens) // self._size):
            extras = (extra_keys[turn] if turn < len(extra_keys) else None) or ()
            strings = tuple(extra for extra in extras if isinstance(extra, str))
            own = tuple(tokens[turn * self._size : (turn + 1) * self._size])
            yield (key := hash((key, own, strings)))
