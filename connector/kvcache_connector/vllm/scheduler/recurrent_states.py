"""Finds the recurrent states that a step leaves in vLLM's pages, and picks those worth storing.

A recurrent group has one page for the running state. When a request passes the end of a block,
vLLM moves the state on to a new page, and never writes the old one again. That old page holds the
state at the block's end only if a step ended there.

A model can also write a checkpoint in the middle of a step, into a page that need not be in the
request's block table. vLLM tells connectors of such pages.
"""

from collections.abc import Mapping
from typing import Any

from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.scheduler.request import PageRun, RequestState

# A state can be as large as the KV of thousands of tokens, so not every block's state is stored.
_INTERVAL_TOKENS = 256

Checkpoints = Mapping[int, Mapping[int, Any]]
"""For each count of tokens, the page of each KV group that has the state after those tokens."""


def worth_storing(
    state: RequestState, part: Part, step: range, checkpoints: Checkpoints, after: int, until: int
) -> list[PageRun]:
    """One run for each chosen state that covers more than `after` tokens, and at most `until`."""
    size, request = part.kind.block_tokens, state.request
    available = {
        tokens: [state.block_tables[group][tokens // size - 1] for group in part.groups]
        for tokens in (step.start, step.stop)
        if tokens % size == 0 and after < tokens <= until
    }
    for tokens, by_group in checkpoints.items():
        is_within_step = tokens % size == 0 and step.start < tokens < step.stop
        if is_within_step and after < tokens <= until and by_group.keys() >= set(part.groups):
            available[tokens] = [by_group[group] for group in part.groups]
    # A later prompt is likeliest to repeat this one, extend it, or extend its whole answer.
    prompt = request.num_prompt_tokens
    ends = (prompt - 1, prompt, prompt + request.max_tokens - 1)
    chosen = []
    for tokens, pages in sorted(available.items()):
        is_an_end = any(0 <= end - tokens < size for end in ends)
        is_wanted = is_an_end or _cached_at(pages) == tokens or tokens - after >= _INTERVAL_TOKENS
        if is_wanted and not any(page.is_null for page in pages):
            chosen.append(PageRun(tokens // size - 1, [page.block_id for page in pages]))
            after = tokens
    return chosen


def _cached_at(pages: list[Any]) -> int:
    """The length of the prefix for which vLLM's own cache keeps these pages, or 0."""
    lengths = {page.block_hash_num_tokens or 0 for page in pages}
    return lengths.pop() if len(lengths) == 1 else 0
