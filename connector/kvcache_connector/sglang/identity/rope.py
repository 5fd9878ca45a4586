"""Refuses a RoPE under which a page is not decided by its prefix alone.

LongRoPE, and the dynamic RoPE of Transformers, change their frequencies for a whole batch once any
of its positions passes a limit. SGLang's own dynamic RoPE is fixed when the engine starts.
"""

from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding

from kvcache_connector.client.errors import NotCacheable


def check(scheduler: Any) -> None:
    """Raises NotCacheable if the engine's context reaches past such a limit."""
    drafts = context.get_spec().speculative_num_draft_tokens or 0
    for module in scheduler.tp_worker.model_runner.model.modules():
        limit = _limit_of(module)
        if limit is not None and scheduler.model_config.context_len + drafts > limit:
            raise NotCacheable(
                f"its RoPE changes the KV of every token in a batch that passes position {limit}",
                f"set --context-length {limit - drafts} or less",
            )


def _limit_of(module: Any) -> int | None:
    if isinstance(module, Phi3LongRoPEScaledRotaryEmbedding):
        return int(module.original_max_position_embeddings)
    # In Transformers this is one name, or a name for each kind of layer.
    kinds = str(getattr(module, "rope_type", ""))
    if "longrope" in kinds:
        return int(module.config.rope_parameters.get("original_max_position_embeddings"))
    return int(module.original_max_seq_len) if "dynamic" in kinds else None
