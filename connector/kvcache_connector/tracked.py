"""What the scheduler's side knows about one request."""

from dataclasses import dataclass

from vllm.v1.request import Request

from kvcache_connector import _native


@dataclass(eq=False)
class Tracked:
    request: Request
    chain: _native.KeyChain
    hashed_tokens: int
    retired: bool = False
    """Its keys no longer stand for its KV, so it neither loads nor stores."""

    pending_lookup: _native.Lookup | None = None
    asked_at: float = 0.0
    asked_blocks: int = 0
    hit_blocks: int = 0
    deferred: bool = False
    """vLLM was told to ask again, so the next answer is taken however old it is."""
    waiting_for_room: bool = False
    """vLLM has had an answer, and has not found pages for the request yet."""

    offered: range = range(0)
    """The blocks last promised to vLLM."""
    loading: range | None = None
    """From the start of a load until the request is admitted."""
    follow_until: float | None = None

    stored_blocks: int | None = None
    """Leading blocks that are in the pool or on their way. None if the daemon has not said."""
    store_attempt: int = 0
    last_store: int | None = None

    def key(self, block: int) -> bytes:
        return self.chain.keys(block, block + 1)

    def hash_new_tokens(self) -> None:
        if self.hashed_tokens < self.request.num_tokens:
            self.chain.extend(self.request.all_token_ids[self.hashed_tokens :])
            self.hashed_tokens = self.request.num_tokens
