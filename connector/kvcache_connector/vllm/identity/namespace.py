"""Gathers what one host adds to an engine's namespaces."""

from typing import Any

from vllm.config import VllmConfig

from kvcache_connector.vllm.identity import facts, weights


def of_this_host(config: VllmConfig, weights_id: str | None) -> dict[str, Any]:
    """The weights and settings, which each host takes from its own files and command line."""
    return {"weights": weights.identify(config, weights_id), "engine": facts.of_engine(config)}
