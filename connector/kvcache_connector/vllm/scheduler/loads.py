"""Plans loads, and lets requests that share a prefix wait for one load of it.

The request that loads is the leader. Its followers wait, and then hit vLLM's own cache.
"""

from collections.abc import Sequence

from vllm.v1.request import RequestStatus

from kvcache_connector.client.jobs import Load
from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.scheduler.request import Phase, RequestState


class LoadPlanner:
    def __init__(self, parts: Sequence[Part], engine_has_own_cache: bool) -> None:
        self._parts = parts
        self._can_share = engine_has_own_cache
        self._planned: list[Load] = []
        self._leaders: dict[bytes, RequestState] = {}
        """Leaders by their load's first key, which is where a follower's local hit ends too."""

    def leader_for(self, state: RequestState) -> RequestState | None:
        """The request that is loading what comes after this one's local hit, if it should wait."""
        if not self._leaders:
            return None
        leader, earlier = (
            self._leaders.get(self._key_at(state, state.local_tokens)),
            state.following,
        )
        if earlier and earlier.local_tokens == state.local_tokens and earlier.leader is not leader:
            # This request has waited through a whole load, and gained nothing. If it waited again,
            # the followers would load one after another.
            was_aborted = earlier.leader.request.status == RequestStatus.FINISHED_ABORTED
            return leader if was_aborted else None
        return leader

    def plan(self, state: RequestState, tokens: range) -> list[int]:
        """Plans one job for each part. Returns all the pages that they will write."""
        request_id, keys, written = state.request.request_id, state.keys, []
        for index, part in enumerate(self._parts):
            size = part.kind.block_tokens
            stop = tokens.stop // size
            start, pages = state.held_pages(part, tokens.start // size, stop)
            block_keys = keys.chains[index].keys(start, stop)
            self._planned.append(Load(request_id, block_keys, pages, index, keys.adapter_files))
            written += pages
        if self._can_share:
            self._leaders.setdefault(self._key_at(state, tokens.start), state)
        return written

    def release_followers(self, state: RequestState) -> None:
        """Call it before the request leaves LOADING. In any other phase it has no followers."""
        if state.phase is Phase.LOADING:
            key = self._key_at(state, state.load_tokens.start)
            if self._leaders.get(key) is state:
                del self._leaders[key]

    def take_planned(self) -> list[Load]:
        planned, self._planned = self._planned, []
        return planned

    def _key_at(self, state: RequestState, token: int) -> bytes:
        return state.keys.of_block(token // self._parts[0].kind.block_tokens)
