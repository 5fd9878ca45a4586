"""The `hold_followers` setting: a request waits while another one computes their shared prefix.

vLLM would admit the follower in the step of the leader's last chunk. An attention kernel that
sizes its work by a step's longest query then charges every follower for that whole chunk.
"""

from vllm.v1.request import RequestStatus

from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.scheduler.request import RequestState


class SharedPrefills:
    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._leaders: set[RequestState] = set()

    def add(self, state: RequestState) -> None:
        # A request that ignores the cache never waits, so a queue of them could starve a follower.
        if not versions.must_compute_everything(state.request):
            self._leaders.add(state)

    def remove(self, state: RequestState) -> None:
        self._leaders.discard(state)

    def is_being_computed(self, state: RequestState) -> bool:
        """Whether this step computes a block of the request's prompt for another request."""
        own_key = state.keys.of_block
        for leader in list(self._leaders):
            # vLLM advances this count after scheduling, so it is where the step's chunk starts.
            block = leader.request.num_computed_tokens // self._block_tokens
            if leader.request.status != RequestStatus.RUNNING or block >= self._reusable(leader):
                self._leaders.remove(leader)
            elif block < self._reusable(state) and leader.keys.of_block(block) == own_key(block):
                return True
        return False

    def _reusable(self, state: RequestState) -> int:
        """How many blocks of the prompt can be a hit. Its last token is always computed."""
        return int(state.request.num_prompt_tokens - 1) // self._block_tokens
