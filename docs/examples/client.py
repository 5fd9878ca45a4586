"""Stores a prompt's KV, and loads it for a longer prompt: `python client.py [SOCKET]`."""

import sys

import torch

from kvcache_connector.client import Client

LAYERS, BLOCK_TOKENS, HEADS, HEAD_SIZE = 4, 16, 2, 64


def new_cache(blocks: int) -> list[torch.Tensor]:
    """For each layer: the keys and values of each block."""
    shape = (blocks, 2, BLOCK_TOKENS, HEADS, HEAD_SIZE)
    return [torch.randn(shape, dtype=torch.float16) for _ in range(LAYERS)]


prompt, computed, fresh = list(range(1000)), new_cache(64), new_cache(64)
with Client(
    sys.argv[1] if len(sys.argv) > 1 else None,
    model="example",
    weights_id=f"random-{torch.seed()}",
    block_tokens=BLOCK_TOKENS,
    block_bytes=sum(layer[0].nbytes for layer in computed),
) as client:
    print(f"stored {client.store(prompt, computed)} of {len(prompt)} tokens")
    longer = prompt + [7] * 30
    print(f"a longer prompt hits {client.lookup(longer)} tokens")
    tokens = client.load(longer, fresh)

blocks = tokens // BLOCK_TOKENS
match = all(torch.equal(a[:blocks], b[:blocks]) for a, b in zip(computed, fresh, strict=True))
print(f"loaded {tokens} of {len(longer)} tokens, and they {'match' if match else 'differ'}")
