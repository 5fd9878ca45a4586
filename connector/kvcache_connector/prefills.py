"""Keeps requests out of the steps in which another computes their prefix."""

from vllm.v1.request import RequestStatus

from kvcache_connector import vllm_versions
from kvcache_connector.tracked import Tracked


class Prefills:
    """vLLM admits followers in the step of their leader's last chunk.

    An attention kernel that sizes its work by a step's longest query then charges each of them
    for that chunk.
    """

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._leaders: set[Tracked] = set()

    def admitted(self, tracked: Tracked) -> None:
        # Such requests are never held, so a queue of them could hold a follower without end.
        if not vllm_versions.must_compute_everything(tracked.request):
            self._leaders.add(tracked)

    def forget(self, tracked: Tracked) -> None:
        self._leaders.discard(tracked)

    def should_follow(self, tracked: Tracked) -> bool:
        """Whether this step computes, for another request, a block of this one's prompt."""
        for leader in list(self._leaders):
            # vLLM advances this count after scheduling, so it is where the step's chunk starts.
            block = leader.request.num_computed_tokens // self._block_tokens
            if leader.request.status != RequestStatus.RUNNING or block >= self._reusable(leader):
                self._leaders.remove(leader)
            elif block < self._reusable(tracked) and leader.key(block) == tracked.key(block):
                return True
        return False

    def _reusable(self, tracked: Tracked) -> int:
        return int(tracked.request.num_prompt_tokens - 1) // self._block_tokens
