"""Stands in for the kernels of one layer: it checks each byte that they would read, then writes.

What a layer reads is worked out here from its own settings, and never asked of the connector.
"""

import zlib
from typing import NamedTuple

import torch


class Step(NamedTuple):
    """One request's share of a forward pass."""

    hashes: list[int]
    """`hashes[n]` stands for the first n tokens."""
    start: int
    stop: int
    prompt_tokens: int
    replayed: range
    """The end of a hit that vLLM computes again, to rebuild the caches that it does not keep."""


class Cache(NamedTuple):
    """What vLLM says of one layer's cache."""

    spec: object
    policy: object
    """It has the size of the window or the chunk, if there is one."""
    is_kept: bool
    """Whether a hit in vLLM's own cache restores it."""


def caches_of(group):
    """The cache of each layer of a KV group, by the layer's name."""
    if hasattr(group, "manager_config"):
        policy, specs = group.manager_config.params, group.kv_cache_specs
        return {name: Cache(spec, policy, group.prefix_cacheable) for name, spec in specs.items()}
    shared = group.kv_cache_spec
    specs = getattr(shared, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, shared)
    return {name: Cache(spec, spec, spec.prefix_cacheable) for name, spec in specs.items()}


class Layer:
    def __init__(self, name, tensor, pages, cache, owner):
        """Ranks with the same `owner` have the same bytes."""
        self.name, (self.spec, self._policy, self.is_kept) = name, cache
        # The axes are the page, the kernel's block within it, the head, the slot and the byte.
        self.bytes = tensor.view(torch.uint8).unflatten(0, (pages, -1))
        self._seed = zlib.crc32(f"{name} {owner}".encode())

    def expected(self, hashes, shape):
        """For each hash, bytes of that shape which no other layer, rank or place has."""
        generator = torch.Generator().manual_seed(self._seed)
        pattern = torch.randint(256, (shape.numel(),), dtype=torch.uint8, generator=generator)
        own = torch.tensor(hashes, dtype=torch.int64).view(torch.uint8).view(len(hashes), 8)
        tiled = own.repeat(1, -(-len(pattern) // 8))[:, : len(pattern)]
        return (tiled + pattern).view(len(hashes), *shape)

    def _exchange(self, pages, slots, hashes, read):
        """Checks the first `read` slots, and writes the others."""
        pages, slots = (torch.tensor(indexes, dtype=torch.int64) for indexes in (pages, slots))
        by_slot = self.bytes.transpose(2, 3)
        places = pages, slots // by_slot.shape[2], slots % by_slot.shape[2]
        expected = self.expected(hashes, by_slot.shape[3:])
        is_right = torch.equal(by_slot[tuple(axis[:read] for axis in places)], expected[:read])
        by_slot[tuple(axis[read:] for axis in places)] = expected[read:]
        return is_right


class Attention(Layer):
    """Full, windowed or chunked attention, whose slots may each stand for several tokens."""

    def __init__(self, *layer, shard, lookahead):
        """`shard` is this rank, the ranks and the tokens in a row, under context parallelism."""
        super().__init__(*layer)
        self._shard, self._lookahead = shard, lookahead

    def forward(self, step, table):
        first, written = 0, step.start
        if window := getattr(self._policy, "sliding_window", None):
            first = max(0, step.start - window + 1)
        if chunk := getattr(self._policy, "attention_chunk_size", None):
            first = step.start // chunk * chunk
        if self.is_kept:
            written = max(written, step.replayed.stop)
        else:
            first = max(first, step.replayed.start)
        if step.start >= step.prompt_tokens:  # A draft layer now has the tokens that it lacked.
            written -= max(0, self._lookahead - 1)
        size, (rank, ranks, row) = self.spec.tokens_per_state, self._shard
        # A slot is written along with the last of its tokens.
        tokens = range(first // size * size + size - 1, step.stop, size)
        tokens = [token for token in tokens if token // row % ranks == rank]
        local = [token // (row * ranks) * row + token % row for token in tokens]
        pages = [table[place // self.spec.block_size] for place in local]
        slots = [place % self.spec.block_size // size for place in local]
        known = step.hashes + [0] * self._lookahead
        hashes = [known[token + 1 + self._lookahead] for token in tokens]
        return self._exchange(pages, slots, hashes, sum(token < written for token in tokens))


class Ring(Layer):
    """One page for each request, with the tokens that do not yet fill a compressed slot."""

    def __init__(self, *layer, compression):
        super().__init__(*layer)
        self._compression = compression

    def forward(self, step, table):
        def exchange(tokens, read):
            slots = [token % self.spec.block_size for token in tokens]
            hashes = [step.hashes[token + 1] for token in tokens]
            return self._exchange(table[:1] * len(tokens), slots, hashes, read)

        pending = range(step.start - step.start % self._compression, step.start)
        is_right = exchange(pending, read=len(pending))
        exchange(range(step.start, step.stop)[-self.spec.block_size :], read=0)
        return is_right


class Recurrent(Layer):
    """The running state fills the page of the step's last token, and moves on with it."""

    def forward(self, step, table):
        size = self.spec.block_size
        is_right = step.start == 0 or torch.equal(
            self.bytes[table[(step.start - 1) // size]], self._state(step.hashes[step.start])
        )
        self.write(table[(step.stop - 1) // size], step.hashes[step.stop])
        return is_right

    def write(self, page, prefix_hash):
        self.bytes[page] = self._state(prefix_hash)

    def _state(self, prefix_hash):
        return self.expected([prefix_hash], self.bytes.shape[1:])[0]
