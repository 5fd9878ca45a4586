"""The class that SGLang makes for each rank. For a model that is refused, it does nothing."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from kvcache_connector.client.affinity import on_all_process_cores
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.log import warn_caching_is_off, warn_once
from kvcache_connector.client.settings import Given, Settings
from kvcache_connector.sglang.rank import Rank, Submit
from kvcache_connector.sglang.startup import start


class KVCacheLinker(UnifiedCacheLinker):
    # In SGLang's other mode, `layer_wise`, a load that fails aborts its request.
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    prefetch_async_lookup = True
    layer_done_counter = None

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        extra_config: dict[str, Any],
        forward_stream: Any = None,
        **_: Any,
    ) -> None:
        """Raises ValueError for a bad setting, which stops SGLang."""
        settings = Settings(**Given(extra_config, "linker_extra_config", Settings).common())
        self.forward_stream = forward_stream
        self.pools: dict[str, object] = {}
        self._rank: Rank | None = None
        try:
            with on_all_process_cores():
                self._rank, self.pools = start(params, settings, forward_stream)
        except NotCacheable as reason:
            warn_caching_is_off(reason)

    def submit_lookup(self, *_: Any, **__: Any) -> Future[Any] | None:
        return None if self._rank is None else self._rank.look_up()

    def lookup(self, *_: Any, **__: Any) -> list[int]:
        """SGLang calls this only if `prefetch_async_lookup` was turned off."""
        warn_once("nothing is loaded, since prefetch_async_lookup is false")
        return []

    def select_prefetch_path(
        self, result: Any, num_pages: int, _: Any, reduce: Callable[..., None]
    ) -> tuple[int, Submit] | None:
        return None if self._rank is None else self._rank.plan_load(result, num_pages, reduce)

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        if self._rank is not None:
            self._rank.store(transfers)
        return self._rank is not None

    def num_completed_offloads(self) -> int:
        return 0 if self._rank is None else self._rank.ended_stores()

    def pop_completed_offload(self) -> bool:
        return self._rank is not None and self._rank.pop_store()

    def reset(self) -> None:
        if self._rank is not None:
            self._rank.quiesce()

    def close(self) -> None:
        rank, self._rank = self._rank, None
        if rank is not None:
            rank.close()

    # SGLang requires the methods of its layer-wise mode, which never has a load.

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        return False

    def cancel_queued_load(self, rid: str) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True
