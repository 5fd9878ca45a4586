"""The KV that a real model computes for real text. Random weights say nothing of compression."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from benches.common.arms import MODEL, download_model

BLOCK_TOKENS = 16
PROMPT_TOKENS = 512
_ROOT = Path(__file__).resolve().parents[3]
_TEXTS = (
    "docs/guides/quickstart.md",
    "docs/architecture.md",
    "kvcache/core/src/cache.rs",
    "connector/kvcache_connector/vllm/scheduler/scheduler.py",
)


def compute() -> Any:
    """A bf16 tensor with a row for each block: its layers in turn, each with K and then V."""
    download_model()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    prompts = []
    for name in _TEXTS:
        text = (_ROOT / name).read_text()
        tokens = tokenizer(text, truncation=True, max_length=PROMPT_TOKENS, return_tensors="pt")
        with torch.no_grad():
            layers = model(**tokens, use_cache=True).past_key_values.layers
        # The dimensions are the layer, K or V, the head, the token and the channel.
        kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])
        blocks = kv.unflatten(3, (PROMPT_TOKENS // BLOCK_TOKENS, BLOCK_TOKENS))
        prompts.append(blocks.permute(3, 0, 1, 4, 2, 5).flatten(1))
    return torch.cat(prompts)


def pages(kv: Any, block_bytes: int, blocks: int) -> Any:
    """The same bytes in blocks of another size, repeated if there are too few."""
    stream = kv.flatten().view(torch.uint8)
    total = blocks * block_bytes
    return stream.repeat(-(-total // len(stream)))[:total].view(blocks, block_bytes)
