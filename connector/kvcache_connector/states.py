"""Finds the recurrent states that a step leaves in vLLM's pages, and picks those worth storing.

A recurrent group has one page for the running state. When a request passes the end of a block,
vLLM moves the state on to a new page, and the old one is not written again. But it holds the state
at the block's end only if a step ended there. A model can also write a checkpoint from within a
step, into a page that need not be in the request's table. vLLM then offers that page to connectors.
"""

from collections.abc import Mapping
from typing import Any

from kvcache_connector.parts import Part
from kvcache_connector.tracked import Tracked

# A state can be as large as the KV of thousands of tokens, and a block as short as 16.
_INTERVAL_TOKENS = 256

Offers = Mapping[int, Mapping[int, Any]]
"""For each count of tokens, the page of each KV group that has the state after them."""


def worth_storing(
    tracked: Tracked, part: Part, step: range, offers: Offers, after: int, until: int
) -> list[tuple[int, list[int]]]:
    """Each state's block and pages. `after` and `until` bound the tokens that it has seen."""
    size, request = part.kind.block_tokens, tracked.request
    settled = {
        tokens: _column(tracked, part, tokens // size - 1)
        for tokens in (step.start, step.stop)
        if tokens % size == 0 and after < tokens <= until
    }
    for tokens, offered in offers.items():
        is_checkpoint = tokens % size == 0 and step.start < tokens < step.stop
        if is_checkpoint and after < tokens <= until and offered.keys() >= set(part.groups):
            settled[tokens] = [offered[group] for group in part.groups]
    prompt = request.num_prompt_tokens
    ends = (prompt - 1, prompt, prompt + request.max_tokens - 1)
    chosen = []
    for tokens, pages in sorted(settled.items()):
        is_an_end = any(0 <= end - tokens < size for end in ends)
        is_wanted = is_an_end or _cached_at(pages) == tokens or tokens - after >= _INTERVAL_TOKENS
        if is_wanted and not any(page.is_null for page in pages):
            chosen.append((tokens // size - 1, [page.block_id for page in pages]))
            after = tokens
    return chosen


def _column(tracked: Tracked, part: Part, index: int) -> list[Any]:
    return [tracked.tables[group][index] for group in part.groups]


def _cached_at(pages: list[Any]) -> int:
    """The tokens for which vLLM's own cache would serve these pages, or 0."""
    lengths = {page.block_hash_num_tokens or 0 for page in pages}
    return lengths.pop() if len(lengths) == 1 else 0
