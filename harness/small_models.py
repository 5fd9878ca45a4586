"""Llama models with seeded random weights, small enough for long prompts on a CPU."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 1024
_HEAD_SIZE = 64
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    context: int
    hidden: int = 64

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * self.heads * _HEAD_SIZE * 2 * _FLOAT_BYTES


def word(token: int) -> str:
    """The text of a token. Words joined by spaces encode to exactly their tokens."""
    return f"w{token}"


def write(folder: Path, shape: Shape, seed: int = 0) -> Path:
    """Writes a float32 model and its tokenizer into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": _HEAD_SIZE,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": shape.context,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(shape, np.random.default_rng(seed)), folder / "model.safetensors")

    vocabulary = {word(token): token for token in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": shape.context}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _weights(shape: Shape, rng: np.random.Generator) -> dict[str, np.ndarray]:
    def matrix(rows: int, columns: int) -> np.ndarray:
        # At this scale attention affects the logits, so that a wrong page of KV changes them.
        return (rng.standard_normal((rows, columns)) * 1.5 / columns**0.5).astype(np.float32)

    hidden, attention = shape.hidden, shape.heads * _HEAD_SIZE
    weights = {
        "model.embed_tokens.weight": matrix(VOCABULARY, hidden),
        "model.norm.weight": np.ones(hidden, np.float32),
        "lm_head.weight": matrix(VOCABULARY, hidden),
    }
    for layer in range(shape.layers):
        parts = {f"self_attn.{name}_proj": matrix(attention, hidden) for name in "qkv"}
        parts["self_attn.o_proj"] = matrix(hidden, attention)
        parts |= {f"mlp.{name}_proj": matrix(hidden, hidden) for name in ("gate", "up", "down")}
        for name in ("input", "post_attention"):
            parts[f"{name}_layernorm"] = np.ones(hidden, np.float32)
        weights |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    return weights
