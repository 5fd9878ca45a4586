"""The model under test: one of two that are generated, or any other by name."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benches.common import host
from benches.common.errors import BenchError
from harness import small_models

_CONTEXT = 262_144
GENERATED = {
    "thin": small_models.Shape(layers=1, heads=1, context=_CONTEXT),
    "wide": small_models.Shape(layers=1, heads=8, context=_CONTEXT),
}
_FILES = ["*.json", "*.txt", "*.safetensors", "*.model", "*.tiktoken", "*.jinja", "*.py"]


@dataclass(frozen=True)
class Model:
    path: str
    dtype: str
    context: int
    kv_bytes_per_token: int


def download(name: str, files: list[str] = _FILES) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise BenchError(f"{name} is not a folder, and cannot be downloaded: {error}") from error


def prepare(name: str, scratch: Path, on_cpu: bool) -> Model:
    if name in GENERATED:
        if not on_cpu:
            raise BenchError(f"the {name} model is for vLLM's CPU backend; on a GPU give --model")
        shape = GENERATED[name]
        folder = small_models.write(scratch / name, shape)
        return Model(str(folder), "float32", shape.context, shape.kv_bytes_per_token)
    folder = download(name)
    dtype = host.fastest_dtype() if on_cpu else "auto"
    try:
        config = json.loads((folder / "config.json").read_text("utf-8-sig"))
        config = config.get("text_config", config)
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        values = 2 * config["num_hidden_layers"] * config.get("num_key_value_heads", heads)
        kv_bytes = values * head_size * (4 if dtype == "float32" else 2)
        return Model(str(folder), dtype, config["max_position_embeddings"], kv_bytes)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BenchError(f"cannot read the shape of {name} from config.json: {error!r}") from error
