"""What the scheduler's side knows about one request."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import Request

from kvcache_connector import _native
from kvcache_connector.contents import Contents
from kvcache_connector.jobs import AdapterFiles
from kvcache_connector.keys import Keys
from kvcache_connector.wishes import Wishes


@dataclass(eq=False)
class Tracked:
    request: Request
    keys: Keys
    chains: list[_native.KeyChain]
    """The keys of each part."""
    hashed_tokens: int
    wishes: Wishes = field(default_factory=Wishes)
    contents: Contents = field(default_factory=Contents)
    retired: bool = False
    """Its keys no longer stand for its KV, so it neither loads nor stores."""
    tables: Sequence[Sequence[Any]] = ()
    """The pages of each KV group: vLLM's own lists, which it updates until it frees them."""

    pending_lookup: _native.Match | None = None
    asked_at: float = 0.0
    asked_blocks: int = 0
    hit_tokens: int = 0
    shared_tokens: int = 0
    """How far full attention hit, whatever the other parts did."""
    prefill_seen: tuple[int, float] | None = None
    """In the decode phase: the longest hit so far, and when it reached that length."""
    deferred: bool = False
    """vLLM was told to ask again, so the next answer is taken however old it is."""
    waiting_for_room: bool = False
    """vLLM has had an answer, and has not found pages for the request yet."""

    local_tokens: int = 0
    """In vLLM's own cache, when it last asked."""
    loading: range | None = None
    """Tokens, from the start of a load until the request is admitted. Empty if it all failed."""
    loading_pages: list[int] = field(default_factory=list)
    load_started: float = 0.0
    follow_until: float | None = None
    followed: tuple[int, Tracked] | None = None
    """Where its local hit ended when it last waited for another's load, and that other."""
    first_hits: tuple[int, int] | None = None
    """The tokens that came from vLLM's own cache and from a load, when it was first admitted."""

    admitted_tokens: int | None = None
    """Those whose KV was in place when it was admitted. Kept until its first step."""
    stored_blocks: list[int] | None = None
    """For each part, the first block that may need a store. None if the daemon has not said."""
    store_attempts: list[int] = field(init=False)
    last_store: int | None = None
    announced_blocks: int = 0
    """Leading blocks of its hit that routers are being told of."""

    def __post_init__(self) -> None:
        self.store_attempts = [0] * len(self.chains)

    @property
    def adapter_files(self) -> AdapterFiles | None:
        return self.contents.adapter.files if self.contents.adapter else None

    def take_new_keys(self) -> None:
        """For a request that has no KV yet. What the daemon said of its old keys is forgotten."""
        self.chains = self.keys.chains(self.request, self.contents)
        self.hashed_tokens = self.request.num_tokens
        self.pending_lookup = self.stored_blocks = self.followed = None
        self.hit_tokens = self.shared_tokens = self.announced_blocks = 0
        self.deferred = self.waiting_for_room = False

    def key(self, block: int) -> bytes:
        """In the first part."""
        return self.chains[0].keys(block, block + 1)

    def hash_new_tokens(self) -> None:
        if self.hashed_tokens < self.request.num_tokens:
            self.keys.extend(self.request, self.chains, self.hashed_tokens)
            self.hashed_tokens = self.request.num_tokens

    def store_again(self, *parts: int) -> None:
        if self.stored_blocks is not None:
            for part in parts:
                self.stored_blocks[part] = 0

    def held_pages(self, groups: Sequence[int], start: int, stop: int) -> tuple[int, list[int]]:
        """The first of these blocks that a window has not left behind, and the pages from there."""
        tables = [self.tables[group] for group in groups]
        for table in tables:
            start = bisect.bisect_left(table, True, start, max(start, stop), key=_is_held)
        if len(tables) == 1:
            return start, [page.block_id for page in tables[0][start:stop]]
        blocks = zip(*(table[start:stop] for table in tables), strict=True)
        return start, [page.block_id for block in blocks for page in block]


def _is_held(page: Any) -> bool:
    return not page.is_null
