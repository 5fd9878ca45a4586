"""Keeps loads from deadlocking vLLM 0.19, which reserves no pages for a loaded request to run.

That release cannot preempt a request that holds loaded pages. It also admits requests in order,
and stops at the first that does not fit. So all loads must fit in its pool together with any one
request that is ahead of them.
"""

from vllm.config import VllmConfig

from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.scheduler.request import WITH_LOAD, RequestState


class LoadAdmission:
    def __init__(self, pool_pages: int, block_tokens: int, spare_tokens: int) -> None:
        self._pages = pool_pages - 1  # One is vLLM's null page.
        self._block_tokens, self._spare_tokens = block_tokens, spare_tokens
        self._waiting: dict[RequestState, None] = {}
        """In the order in which vLLM first asked about them."""

    @classmethod
    def if_needed(
        cls, config: VllmConfig, pool_pages: int, block_tokens: int
    ) -> "LoadAdmission | None":
        drafts = engine_config.draft_tokens(config)
        is_needed = not versions.RESERVES_PAGES_FOR_LOADS
        return cls(pool_pages, block_tokens, 2 * drafts) if is_needed else None

    def add(self, state: RequestState) -> None:
        self._waiting.setdefault(state)

    def remove(self, state: RequestState) -> None:
        self._waiting.pop(state, None)

    def allows_load(self, state: RequestState) -> bool:
        loads = largest_ahead = 0
        is_ahead = True
        for other in self._waiting:
            if other is state:
                is_ahead = False
            elif other.phase in WITH_LOAD:
                loads += self._pages_needed(other)
            elif is_ahead:
                largest_ahead = max(largest_ahead, self._pages_needed(other))
        others = loads + largest_ahead
        return others == 0 or others + self._pages_needed(state) <= self._pages

    def _pages_needed(self, state: RequestState) -> int:
        return int(state.request.num_tokens + self._spare_tokens) // self._block_tokens + 1
