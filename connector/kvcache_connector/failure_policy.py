"""Has vLLM recompute this connector's failed loads, whatever its `kv_load_failure_policy`.

vLLM has one policy for all connectors. The others' failures still meet the user's.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from kvcache_connector import vllm_versions
from kvcache_connector.engine_core import Wrappers
from kvcache_connector.tracked import Tracked


def recompute_own_loads(
    scheduler: Any, wrappers: Wrappers, loading: Callable[[], Iterable[Tracked]], has_others: bool
) -> None:
    def own_pages() -> set[Any]:
        return {page for tracked in loading() for page in tracked.loading_pages}

    def own_requests() -> set[Any]:
        return {tracked.request.request_id for tracked in loading()}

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
        # With no other connector, the rest is late news of a load that a reset has undone.
        return handler(failed - ours, *rest) if has_others and failed != ours else set()

    policy = scheduler.recompute_kv_load_failures
    wrappers.around(scheduler, "_handle_invalid_blocks", functools.partial(handle, own_pages))
    if not vllm_versions.OLD_INTERFACE:
        by_request = functools.partial(handle, own_requests)
        wrappers.around(scheduler, "_handle_failed_recving", by_request)
