"""A small vision model, LoRA adapter and EAGLE head, with seeded weights."""

import json
import re

import numpy as np
from safetensors.numpy import load_file, save_file

from harness import model_kinds
from harness.small_models import VOCABULARY

IMAGE_TOKEN = VOCABULARY
IMAGE_PIXELS = 48
IMAGE_TOKENS = 36


def write_llava(folder, llama):
    """A vision tower before a model like `llama`, whose tokenizer gains the image token."""
    import transformers

    text = transformers.LlamaConfig(**model_kinds.COMMON | {"vocab_size": VOCABULARY + 1})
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
    model_kinds.save(transformers.LlavaForConditionalGeneration(config), folder)
    file = folder / "model.safetensors"
    # Newer transformers leave out a level that published checkpoints, and so vLLM, have.
    tower = re.compile(r"vision_tower\.(vision_model\.)?")
    weights = load_file(file).items()
    save_file({tower.sub("vision_tower.vision_model.", k): v for k, v in weights}, file)
    return folder


def write_adapter(folder, shape, seed, projections="kv"):
    """A LoRA adapter for the Llama of that shape. It changes keys and values."""
    rng, rank, weights = np.random.default_rng(seed), 8, {}
    for layer in range(shape.layers):
        for name in projections:
            stem = f"base_model.model.model.layers.{layer}.self_attn.{name}_proj"
            weights[f"{stem}.lora_A.weight"] = rng.normal(0, 0.1, (rank, shape.hidden))
            weights[f"{stem}.lora_B.weight"] = rng.normal(0, 0.1, (shape.heads * 64, rank))
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "peft_type": "LORA"}
    config["target_modules"] = [f"{name}_proj" for name in projections]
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
