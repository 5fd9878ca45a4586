"""The state of one request, from its arrival in vLLM's scheduler to its end.

    IDENTIFYING ─► QUEUED ─► LOOKING_UP ─► ALLOCATING ─► LOADING ─► RUNNING ─► FINISHED
         │           ▲                                      │        ▲  │
         ▼           │                                 LOAD_FAILED ──┘  │
      UNCACHED       └─────────────────── preempted ────────────────────┘

A request skips the phases that it does not need: one without a hit never loads, and one whose
lookup is answered in time is never LOOKING_UP. An abort ends it in any phase. New weights send a
request that has no KV yet back to QUEUED. Storing is not a phase of its own, since blocks are
stored in the background while the request runs.

A "part" is one kind of the model's KV cache, as `client/parts.py` explains. Most models have one.

Only the methods of `RequestState` write its fields, and only `ConnectorScheduler` calls them. The
scheduler's helpers read the state, and return their decisions.
"""

from __future__ import annotations

import bisect
import enum
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.v1.request import Request

from kvcache_connector.client.lookups import DaemonLookup, Explanation, Hit
from kvcache_connector.client.misses import Outcome
from kvcache_connector.client.parts import CacheKind, Part
from kvcache_connector.vllm.identity.contents import PendingContents
from kvcache_connector.vllm.identity.keys import RequestKeys
from kvcache_connector.vllm.scheduler.options import RequestOptions
from kvcache_connector.vllm.scheduler.other_hosts import JointLookup

Lookup = DaemonLookup | JointLookup


class Phase(enum.Enum):
    IDENTIFYING = enum.auto()
    """Its adapter and media are being hashed, so it has no keys yet."""
    UNCACHED = enum.auto()
    """No keys can describe it, so vLLM serves it without the cache."""
    QUEUED = enum.auto()
    """It waits for its turn in vLLM's queue, and its lookup runs in the background."""
    LOOKING_UP = enum.auto()
    """Its turn has come, but its lookup has not ended. vLLM serves others, and asks again."""
    ALLOCATING = enum.auto()
    """vLLM has the lookup's result, and has yet to find pages for the request."""
    LOADING = enum.auto()
    """The workers are copying its hit into its pages."""
    LOAD_FAILED = enum.auto()
    """None of the load can be used, so vLLM will compute those tokens."""
    RUNNING = enum.auto()
    """vLLM has admitted it. Each block is stored after the step that fills it."""
    FINISHED = enum.auto()
    """vLLM is done with it. Its last stores may still be in flight."""


WITHOUT_KEYS = (Phase.IDENTIFYING, Phase.UNCACHED)
WITH_LOAD = (Phase.LOADING, Phase.LOAD_FAILED)


class Following(NamedTuple):
    """A wait for another request's load, which brings the same prefix into vLLM's own cache."""

    leader: RequestState
    local_tokens: int
    """The length of the follower's local hit during that wait."""


class PrefillProgress(NamedTuple):
    """How much of a prompt has arrived from a prefill engine, and when that last grew."""

    tokens: int
    grew_at: float


class PageRun(NamedTuple):
    """The pages of consecutive blocks. Each block has its pages of each KV group in turn."""

    first_block: int
    pages: list[int]


class RequestState:
    keys: RequestKeys
    """It is set when the request leaves IDENTIFYING for QUEUED."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.phase = Phase.IDENTIFYING
        self.pending_contents: PendingContents | None = None
        self.options = RequestOptions()
        self.has_stale_keys = False
        """Its keys no longer describe its KV, so it neither loads nor stores."""

        self.lookup: Lookup | None = None
        """The lookup that is in flight."""
        self.blocks_so_far: list[int] | None = None
        """The `stored_blocks` that this lookup gave ahead of its answer."""
        self.looked_up_at = 0.0
        self.looked_up_blocks = 0
        self.hit_tokens = 0
        self.matched_blocks: Sequence[int] = ()
        """Each part's leading hits, which in a hybrid model can go past `hit_tokens`."""
        self.drops_duplicates = False
        self.explanation: Explanation | None = None
        """What all its lookups so far have said of where its hit lies, and why that ends."""
        self.earlier_explanation: Explanation | None = None
        """The same, without its latest lookup."""
        self.is_unanswered = False
        """Its latest lookup has failed or timed out."""
        self.prefill_progress: PrefillProgress | None = None

        self.local_tokens = 0
        """The length of its hit in vLLM's own cache, when vLLM last asked."""
        self.following: Following | None = None
        self.following_since: float | None = None
        self.load_tokens = range(0)
        self.load_pages: list[int] = []
        self.load_started_at = 0.0
        self.promised_tokens = 0
        """The end of its latest load, whether or not that arrived."""

        self.block_tables: Sequence[Sequence[Any]] = ()
        """The pages of each KV group. They are vLLM's own lists, which it keeps up to date."""
        self.outcome: Outcome | None = None
        """Where its prompt's tokens came from, as of its first admission."""
        self.admitted_tokens: int | None = None
        """The tokens that had KV at its admission. It is kept until the request's next step."""
        self.stored_blocks: list[int] | None = None
        """For each part, the first block that may need a store. None until the daemon has said."""
        self.store_retries: list[int] = []
        self.last_store_id: int | None = None
        self.announced_blocks = 0
        """How many leading blocks of its hit have been handed to the KV events."""

    # Transitions, in the order of a request's life.

    def wait_for_contents(self, pending: PendingContents) -> None:
        """It stays IDENTIFYING."""
        self.pending_contents = pending

    def refuse(self) -> None:
        """IDENTIFYING to UNCACHED."""
        self.phase, self.pending_contents = Phase.UNCACHED, None

    def enqueue(self, keys: RequestKeys, options: RequestOptions) -> None:
        """IDENTIFYING to QUEUED."""
        self.phase, self.pending_contents = Phase.QUEUED, None
        self.keys, self.options = keys, options
        self.store_retries = [0] * len(keys.chains)

    def defer(self) -> None:
        """QUEUED to LOOKING_UP."""
        self.phase = Phase.LOOKING_UP

    def offer_hit(self) -> None:
        """QUEUED or LOOKING_UP to ALLOCATING."""
        self.phase = Phase.ALLOCATING

    def offer_miss(self, has_timed_out: bool) -> None:
        """To ALLOCATING without an answer. The lookup goes on, since stores need that."""
        self.phase, self.hit_tokens, self.is_unanswered = Phase.ALLOCATING, 0, has_timed_out

    def start_load(self, tokens: range, pages: list[int]) -> None:
        """ALLOCATING to LOADING."""
        self.phase, self.promised_tokens = Phase.LOADING, tokens.stop
        self.load_tokens, self.load_pages, self.load_started_at = tokens, pages, time.monotonic()

    def fail_load(self) -> None:
        """LOADING to LOAD_FAILED."""
        self.phase, self.load_tokens, self.load_pages = Phase.LOAD_FAILED, range(0), []

    def admit(self) -> None:
        """Any phase with keys to RUNNING."""
        self.phase, self.load_tokens, self.load_pages = Phase.RUNNING, range(0), []
        self.following = self.following_since = None
        self.admitted_tokens = max(self.local_tokens, self.request.num_computed_tokens)

    def requeue(self) -> None:
        """RUNNING to QUEUED, after a preemption."""
        self.phase = Phase.QUEUED

    def rekey(self, keys: RequestKeys) -> None:
        """Back to QUEUED, for a request without KV. Answers about its old keys are forgotten."""
        self.phase, self.keys = Phase.QUEUED, keys
        self.lookup = self.stored_blocks = self.following = self.explanation = None
        self.hit_tokens, self.matched_blocks, self.announced_blocks = 0, (), 0

    def finish(self) -> None:
        """Any phase to FINISHED."""
        self.phase = Phase.FINISHED

    # Events that leave the phase as it is.

    def lookup_sent(self, lookup: Lookup | None) -> None:
        """`lookup` is None if the request has no whole block to ask about."""
        self.lookup, self.looked_up_at, self.blocks_so_far = lookup, time.monotonic(), None
        self.earlier_explanation = self.explanation
        self.looked_up_blocks = len(self.keys.chains[0])

    def lookup_progressed(self, hit: Hit) -> None:
        self.hit_tokens, self.blocks_so_far, self.drops_duplicates, latest = hit
        earlier = self.earlier_explanation
        self.explanation = earlier.updated_by(latest) if earlier else latest
        self.matched_blocks, self.stored_blocks = hit.stored_blocks, list(hit.stored_blocks)

    def lookup_answered(self, hit: Hit) -> None:
        assumed, planned = self.blocks_so_far, self.stored_blocks
        self.lookup_progressed(hit)
        if assumed is not None and planned is not None:
            # The stores that were planned meanwhile stand, unless they assumed a missing block.
            self.stored_blocks = [
                max(found, stored) if found >= start else found
                for found, start, stored in zip(hit.stored_blocks, assumed, planned, strict=True)
            ]
        self.lookup, self.is_unanswered = None, False

    def lookup_failed(self) -> None:
        self.lookup = self.stored_blocks = None
        self.hit_tokens, self.matched_blocks, self.is_unanswered = 0, (), True

    def prefill_arrived(self, tokens: int) -> PrefillProgress:
        if self.prefill_progress is None or tokens > self.prefill_progress.tokens:
            self.prefill_progress = PrefillProgress(tokens, time.monotonic())
        return self.prefill_progress

    def local_hit_found(self, tokens: int) -> None:
        self.local_tokens = tokens

    def follow(self, leader: RequestState) -> float:
        """Returns how many seconds it has spent following, since its last admission."""
        self.following = Following(leader, self.local_tokens)
        if self.following_since is None:
            self.following_since = time.monotonic()
        return time.monotonic() - self.following_since

    def explained(self, outcome: Outcome) -> None:
        self.outcome = outcome

    def set_block_tables(self, block_tables: Sequence[Sequence[Any]]) -> None:
        self.block_tables = block_tables

    def load_pages_freed(self) -> None:
        self.load_pages = []

    def take_admitted_tokens(self) -> int | None:
        tokens, self.admitted_tokens = self.admitted_tokens, None
        return tokens

    def hit_announced(self) -> None:
        self.announced_blocks = self.prefix_blocks

    def store_planned(self, store_id: int, part: int, stop_block: int) -> None:
        if self.stored_blocks is not None:
            self.stored_blocks[part], self.last_store_id = stop_block, store_id

    def store_failed(self, part: int, attempt: int) -> None:
        """The daemon may have lost the prefix, so the part is stored again from its first block.

        All stores of one attempt tend to fail together, so only the first failure counts.
        """
        if attempt == self.store_retries[part]:
            self.store_retries[part] += 1
            if self.stored_blocks is not None:
                self.stored_blocks[part] = 0

    def store_from_start(self) -> None:
        """Has every block offered to the daemon again. It skips those that it has already."""
        self.stored_blocks = [0] * len(self.keys.chains)

    def invalidate_keys(self) -> None:
        self.has_stale_keys = True

    # Queries.

    @property
    def prefix_blocks(self) -> int:
        """The first part's leading hits."""
        return self.matched_blocks[0] if self.matched_blocks else 0

    @property
    def tier_runs(self) -> Sequence[tuple[str, int]]:
        return self.explanation.tiers if self.explanation else ()

    def held_pages(self, part: Part, start: int, stop: int) -> PageRun:
        """The pages of blocks `start` to `stop`, less those that a sliding window has freed."""
        tables = [self.block_tables[group] for group in part.groups]
        if part.kind.page_tokens is not None:
            return _held_last_pages(tables, part.kind, range(start, stop))
        for table in tables:
            start = bisect.bisect_left(table, True, start, max(start, stop), key=_is_held)
        if len(tables) == 1:
            return PageRun(start, [page.block_id for page in tables[0][start:stop]])
        blocks = zip(*(table[start:stop] for table in tables), strict=True)
        return PageRun(start, [page.block_id for block in blocks for page in block])


def _held_last_pages(tables: Sequence[Sequence[Any]], kind: CacheKind, blocks: range) -> PageRun:
    """The run of a kind whose block holds the last of the pages that it spans."""

    def pages_of(block: int) -> list[Any]:
        end = (block + 1) * kind.pages_spanned
        return [page for table in tables for page in table[end - kind.pages_held : end]]

    freed = bisect.bisect_left(blocks, True, key=lambda block: all(map(_is_held, pages_of(block))))
    pages = [page.block_id for block in blocks[freed:] for page in pages_of(block)]
    return PageRun(blocks.start + freed, pages)


def _is_held(page: Any) -> bool:
    return not page.is_null
