"""A model small enough to compute a 100k-token prompt on a CPU, to fill a cache with one."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from benches.common.backend import Backend
from benches.common.sampling import wait_for_quiet
from harness.engine import Engine

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 49_152,
    "max_position_embeddings": 131_072,
    "torch_dtype": "float32",
}
_ARGS = ("--load-format", "dummy", "--skip-tokenizer-init", "--dtype", "float32")
_POOL_BYTES = 128 << 20


def model_path(folder: Path) -> Path:
    return folder / "long-context-model"


@contextlib.contextmanager
def prefilled(backend: Backend, tokens: list[int], folder: Path, log: Path) -> Iterator[Engine]:
    """An idle engine that has computed `tokens` and handed their KV to `backend`."""
    model = model_path(folder)
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(_CONFIG))
    args = [*_ARGS, "--kv-cache-memory-bytes", str(_POOL_BYTES)]
    with Engine(str(model), log, args=args, connector=backend.connector, env=backend.env) as engine:
        engine.complete(tokens, 1)
        wait_for_quiet([engine, backend.server] if backend.server else [engine])
        yield engine
