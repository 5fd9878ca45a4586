"""Decides how long the workers may wait for their copies at the end of a step.

A busy engine never waits, and hears of its copies in a later step. An idle one would only spin.
"""

from collections.abc import Mapping

from vllm.config import VllmConfig

from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.scheduler.request import Phase, RequestState
from kvcache_connector.vllm.scheduler.stores import StorePlanner

# A request that arrives at an idle engine waits at most this long behind others' copies.
_IDLE_S = 0.02
_IN_PROCESS_S = 0.25
_LAST_STEP_S = 2.0


class CopyTimeout:
    def __init__(self, config: VllmConfig, stores: StorePlanner) -> None:
        self._stores = stores
        self._in_callers_process = engine_config.runs_in_callers_process()
        self._is_data_parallel = engine_config.is_data_parallel(config)

    def seconds(
        self, requests: Mapping[str, RequestState], scheduled: Mapping[str, int], is_last: bool
    ) -> float:
        """`scheduled` has the step's tokens by request. `is_last` says that no step may follow."""
        if is_last:
            return _LAST_STEP_S
        if self._is_data_parallel and not self._in_callers_process:
            return 0  # The data-parallel ranks step together, so all of them would wait.
        if not scheduled:
            return _IDLE_S
        if not self._stores.any_in_flight():
            return 0
        # A page that is still pinned after the last request would fail the caller's next reset.
        if self._in_callers_process:
            return _IN_PROCESS_S
        states = (state for state in requests.values() if state.phase is not Phase.IDENTIFYING)
        return _IDLE_S if all(_ends_in_step(state, scheduled) for state in states) else 0


def _ends_in_step(state: RequestState, scheduled: Mapping[str, int]) -> bool:
    """Whether a cached request reaches its token limit."""
    request = state.request
    computed = request.num_computed_tokens + scheduled.get(request.request_id, 0)
    is_at_limit = computed + 1 >= request.num_prompt_tokens + request.max_tokens
    return is_at_limit and state.phase is not Phase.UNCACHED
