"""Small models of each kind, with seeded weights and no tokenizer."""

import json
import re

import numpy as np
from safetensors.numpy import load_file, save_file

from harness.small_models import VOCABULARY

IMAGE_TOKEN = VOCABULARY
IMAGE_PIXELS = 48
IMAGE_TOKENS = 36

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"

KINDS = {
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _SLIDING, _FULL],
        "sliding_window": 64,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL] * 2,
        "sliding_window": 32,
        "head_dim": 64,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,
    },
    # Each fourth layer has full attention and no rotary embedding, as in the published models.
    "llama4_text": {
        "num_hidden_layers": 4,
        "attention_chunk_size": 96,
        "head_dim": 64,
        "intermediate_size_mlp": 128,
        "num_local_experts": 2,
        "moe_layers": [],
        "interleave_moe_layer_step": 8,
    },
    "qwen3_next": {
        "num_hidden_layers": 3,
        "layer_types": [_LINEAR, _LINEAR, _FULL],
        "head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 128,
        "attention_multiplier": 0.125,
        "position_embedding_type": "nope",
    },
    "mamba2": {
        "intermediate_size": 256,
        "num_heads": 4,
        "head_dim": 64,
        "state_size": 16,
        "n_groups": 1,
    },
    # The CPU backend's MLA kernel takes only DeepSeek's own latent size.
    "deepseek_v3": {
        "kv_lora_rank": 512,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "first_k_dense_replace": 2,
    },
}


def write(folder, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **_COMMON | KINDS[kind])
    return _save(AutoModelForCausalLM.from_config(config), folder)


def write_llava(folder, llama):
    """A vision tower before a model like `llama`, whose tokenizer gains the image token."""
    import transformers

    text = transformers.LlamaConfig(**_COMMON | {"vocab_size": VOCABULARY + 1})
    text.architectures = ["LlamaForCausalLM"]
    vision = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=1,
        image_size=IMAGE_PIXELS,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_index=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens("<image>", special_tokens=True)
    images = transformers.CLIPImageProcessor(size=IMAGE_PIXELS, crop_size=IMAGE_PIXELS)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, patch_size=8, **options).save_pretrained(folder)
    file = _save(transformers.LlavaForConditionalGeneration(config), folder) / "model.safetensors"
    # Newer transformers leave out a level that published checkpoints, and so vLLM, have.
    tower = re.compile(r"vision_tower\.(vision_model\.)?")
    weights = load_file(file).items()
    save_file({tower.sub("vision_tower.vision_model.", k): v for k, v in weights}, file)
    return folder


def _save(model, folder):
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.data.fill_(-3)  # A slow decay, so that a state depends on distant tokens.
        elif weight.dim() > 1:
            # Large enough that attention, and so each page of KV, moves the logits.
            weight.data.normal_(std=1.5 / weight.shape[-1] ** 0.5, generator=generator)
        elif "norm" not in name:
            weight.data.normal_(std=0.1, generator=generator)
    model.save_pretrained(folder)
    return folder


def write_adapter(folder, shape, seed):
    """A LoRA adapter for the Llama of that shape. It changes keys and values."""
    rng, rank, weights = np.random.default_rng(seed), 8, {}
    for layer in range(shape.layers):
        for name in "kv":
            stem = f"base_model.model.model.layers.{layer}.self_attn.{name}_proj"
            weights[f"{stem}.lora_A.weight"] = rng.normal(0, 0.1, (rank, shape.hidden))
            weights[f"{stem}.lora_B.weight"] = rng.normal(0, 0.1, (shape.heads * 64, rank))
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_eagle(folder, llama):
    """An EAGLE head that mimics a one-layer Llama, so that its KV decides what is accepted."""
    target = load_file(llama / "model.safetensors")
    embeddings = target["model.embed_tokens.weight"]
    hidden = embeddings.shape[1]
    weights = {
        name.removeprefix("model."): weight
        for name, weight in target.items()
        if name.startswith("model.layers.0.") and "input_layernorm" not in name
    }
    for name in "qkv":  # Stands in for the norm that EAGLE's first layer lacks.
        weights[f"layers.0.self_attn.{name}_proj.weight"] /= embeddings.std()
    weights["fc.weight"] = np.eye(hidden, 2 * hidden, dtype=np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text((llama / "config.json").read_text())
    return folder
