"""Picks the connector's class: the real one if this vLLM has all that it needs, or an idle one.

`python -m kvcache_connector.admission` prints the reason, if this vLLM would serve uncached.
"""

import functools
import sys
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvcache_connector import vllm_requirements
from kvcache_connector.log import warn_caching_is_off

REFUSED_STATUS = 3
"""Differs from Python's status for an uncaught error, so that `kvcache doctor` can tell."""


def connector_class() -> type:
    if (reason := refusal()) is not None:
        return _idle_connector(reason)
    from kvcache_connector.connector import KVCacheConnector

    return KVCacheConnector


@functools.cache
def refusal() -> str | None:
    if not (problems := vllm_requirements.problems()):
        try:
            from kvcache_connector.connector import KVCacheConnector
        except (ImportError, AttributeError, TypeError) as error:
            problems = [f"lacks something that the connector imports ({error})"]
        else:
            problems = list(vllm_requirements.mismatched_hooks(KVCacheConnector))
    return f"vLLM {vllm.__version__} {'; '.join(problems)}" if problems else None


@functools.cache
def _idle_connector(reason: str) -> type:
    """It never has a hit, and takes whatever arguments this vLLM gives."""
    # Without this mark vLLM would turn its hybrid KV manager off, or refuse to start.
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


if __name__ == "__main__":
    if refusal() is not None:
        print(refusal())
        sys.exit(REFUSED_STATUS)
