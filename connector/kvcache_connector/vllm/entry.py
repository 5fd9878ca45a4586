"""Picks the class that vLLM gets: the real connector, or an idle one if vLLM lacks something."""

import functools
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvcache_connector.client.log import warn_caching_is_off
from kvcache_connector.vllm.compat import requirements


def connector_class() -> type:
    if (reason := refusal()) is not None:
        return _idle_connector(reason)
    from kvcache_connector.vllm.connector import KVCacheConnector

    return KVCacheConnector


@functools.cache
def refusal() -> str | None:
    """Why the connector cannot work with this vLLM. None if it can."""
    if not (problems := requirements.problems()):
        try:
            from kvcache_connector.vllm.connector import KVCacheConnector
        except (ImportError, AttributeError, TypeError) as error:
            problems = [f"lacks something that the connector imports ({error})"]
        else:
            problems = list(requirements.mismatched_hooks(KVCacheConnector))
    return f"vLLM {vllm.__version__} {'; '.join(problems)}" if problems else None


@functools.cache
def _idle_connector(reason: str) -> type:
    """A connector that never has a hit. Its hooks take whatever arguments this vLLM gives."""
    # Without this base class vLLM would turn its hybrid KV manager off, or refuse to start.
    hybrid = [base.SupportsHMA] if hasattr(base, "SupportsHMA") else []
    bases = (base.KVConnectorBase_V1, *hybrid)

    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        base.KVConnectorBase_V1.__init__(self, *args, **kwargs)
        if self.role == base.KVConnectorRole.SCHEDULER:
            warn_caching_is_off(reason)

    answers: dict[str, Any] = {name: None for b in bases for name in b.__abstractmethods__}
    answers |= {
        "get_num_new_matched_tokens": (0, False),
        "build_connector_meta": base.KVConnectorMetadata(),
        "request_finished_all_groups": (False, None),
    }
    hooks = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    # vLLM reads this signature to see that the constructor takes the KV cache's config.
    constructor = functools.wraps(base.KVConnectorBase_V1.__init__)(start)
    return type("KVCacheConnector", bases, {**hooks, "__init__": constructor})
