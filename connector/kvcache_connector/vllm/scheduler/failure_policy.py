"""Has vLLM recompute this connector's failed loads, whatever its `kv_load_failure_policy`.

vLLM has one policy for all connectors. The user's policy still applies to the other connectors.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.scheduler.request import RequestState


def recompute_own_loads(
    scheduler: Any,
    wrappers: MethodWrappers,
    loading: Callable[[], Iterable[RequestState]],
    has_other_connectors: bool,
) -> None:
    def own_pages() -> set[Any]:
        return {page for state in loading() for page in state.load_pages}

    def own_requests() -> set[Any]:
        return {state.request.request_id for state in loading()}

    def handle(
        own: Callable[[], set[Any]], handler: Callable[..., set[str]], failed: set[Any], *rest: Any
    ) -> set[str]:
        """Returns the requests that vLLM is to fail."""
        if ours := failed & own():
            scheduler.recompute_kv_load_failures = True
            try:
                handler(ours, *rest)
            finally:
                scheduler.recompute_kv_load_failures = policy
        # With no other connector, the rest can only be late reports of loads that a reset undid.
        return handler(failed - ours, *rest) if has_other_connectors and failed != ours else set()

    policy = scheduler.recompute_kv_load_failures
    wrappers.around(scheduler, "_handle_invalid_blocks", functools.partial(handle, own_pages))
    if not versions.OLD_INTERFACE:
        by_request = functools.partial(handle, own_requests)
        wrappers.around(scheduler, "_handle_failed_recving", by_request)
