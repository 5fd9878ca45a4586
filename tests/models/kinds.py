"""Each kind of model or engine that must hit, and how to start one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benches import small_models
from tests.conftest import SHAPE
from tests.models import zoo
from tests.models.engine import with_torch

_BF16 = {"dtype": "bfloat16"}  # The CPU's kernels for these models take nothing wider.
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
_NGRAM |= {"prompt_lookup_min": 1}


def _llama(folder):
    return {"model": small_models.write(folder, SHAPE)}


def _generated(kind, folder):
    return {"model": with_torch(zoo.write, folder, kind)}


def _with_eagle(folder):
    shape = small_models.Shape(layers=1, heads=2, context=4096, hidden=128)
    model = small_models.write(folder / "target", shape)
    return _drafted(model, "eagle", zoo.write_eagle(folder / "head", model))


def _with_draft_model(folder):
    model = small_models.write(folder, SHAPE)
    return _drafted(model, "draft_model", model)


def _drafted(model, method, draft):
    speculation = {"method": method, "model": str(draft), "num_speculative_tokens": 2}
    return {"model": model, "speculative_config": speculation}


@dataclass(frozen=True)
class Kind:
    write: Callable[[Path], dict]
    """Writes the model into a folder, and returns the arguments that name it."""
    specs: set[str] = field(default_factory=lambda: {"FullAttentionSpec"})
    args: dict = field(default_factory=dict)

    def prepare(self, folder):
        """Returns all of the engine's arguments."""
        return self.write(folder) | self.args


_WINDOWED = {"SlidingWindowSpec", "FullAttentionSpec"}
_RECURRENT = {"MambaSpec", "FullAttentionSpec"}
_gemma, _qwen = partial(_generated, "gemma3_text"), partial(_generated, "qwen3_next")
_deepseek = partial(_generated, "deepseek_v3")
_granite = partial(_generated, "granitemoehybrid")

KINDS = {
    "llama": Kind(_llama),
    "fp8": Kind(_llama, args={"kv_cache_dtype": "fp8", **_BF16}),
    "tp2": Kind(_llama, args={"tensor_parallel_size": 2}),
    "pp2": Kind(_llama, args={"pipeline_parallel_size": 2}),
    "dp2": Kind(_llama, args={"data_parallel_size": 2}),
    "ngram": Kind(_llama, args={"speculative_config": _NGRAM}),
    "eagle": Kind(_with_eagle),
    "draft": Kind(_with_draft_model),
    "mla": Kind(_deepseek, {"MLAAttentionSpec"}),
    "mla_tp2": Kind(_deepseek, {"MLAAttentionSpec"}, {"tensor_parallel_size": 2}),
    "gemma3": Kind(_gemma, _WINDOWED),
    "gemma3_tp2": Kind(_gemma, _WINDOWED, {"tensor_parallel_size": 2}),
    "gpt_oss": Kind(partial(_generated, "gpt_oss"), _WINDOWED, _BF16),
    "gpt_oss_pp2": Kind(
        partial(_generated, "gpt_oss"), _WINDOWED, {"pipeline_parallel_size": 2, **_BF16}
    ),
    "qwen3_next": Kind(_qwen, _RECURRENT, _BF16),
    "qwen3_next_ngram": Kind(_qwen, _RECURRENT, {"speculative_config": _NGRAM, **_BF16}),
    "mamba_hybrid": Kind(_granite, _RECURRENT),
    "mamba": Kind(partial(_generated, "mamba2"), {"MambaSpec"}, {"mamba_block_size": 32}),
}
