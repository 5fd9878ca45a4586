"""Lists what went into a namespace by name, so that the daemon can say how two engines differ."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig

from kvcache_connector.client.digests import summarize
from kvcache_connector.client.namespaces import RankInfo
from kvcache_connector.client.parts import Part


def of_engine(
    config: VllmConfig,
    weights: Any,
    engine: Mapping[str, Any],
    ranks: Sequence[RankInfo],
    parts: Sequence[Part],
) -> dict[str, str]:
    """`weights` and `engine` are as they were hashed."""
    parallel, first = config.parallel_config, ranks[0].facts
    settings = {
        "weights": "dummy" if weights == ["dummy"] else weights,
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "pipeline_parallel_size": parallel.pipeline_parallel_size,
        "block_size": parts[0].kind.block_tokens,
        "attention_backend": " ".join(name for _, name in first["backends"]),
        "gpu": first["gpu"],
        "page_layout": [(rank.facts, rank.groups) for rank in ranks],
        **first.get("token_split", {}),
    }
    return summarize(itertools.chain(settings.items(), _engine_settings(engine)))


def _engine_settings(engine: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((name, engine[name]) for name in ("vllm", "lookahead", "conv_states"))
    yield from engine["cache"].items()
    # A setting that the connector does not know may be a secret. In a list, it is only hashed.
    yield from ((name, [value]) for name, value in engine.get("unknown", {}).items())
    for prefix, model in zip(("", "draft."), engine["models"], strict=False):
        for section in ("model", "load", "media"):
            yield from ((prefix + name, value) for name, value in model[section].items())
        yield from ((prefix + name, model[name]) for name in ("seed", "max_model_len"))
        yield from (
            (f"{prefix}config.{ascii(name)[1:-1]}", v) for name, v in model["config"].items()
        )
