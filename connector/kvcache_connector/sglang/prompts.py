"""Follows each prompt from its lookup to its end, and tells the daemon where its tokens came from.

Only a host's first rank asks the daemon, so that the daemon counts each prompt once.
"""

from dataclasses import dataclass
from typing import Any

from kvcache_connector import _native
from kvcache_connector.client.lookups import DaemonLookup, DaemonLookups, Hit, NoAnswer, Query
from kvcache_connector.client.misses import Causes, RecentPrompts, split_by_tier
from kvcache_connector.client.parts import Part
from kvcache_connector.client.prefill_rate import TIMED_TOKENS_MIN, PrefillRate
from kvcache_connector.client.settings import FIRST_ATTACH_TIMEOUT_S
from kvcache_connector.sglang.identity.keys import PromptKeys


@dataclass
class Prompt:
    keys: PromptKeys | None
    """None if it cannot be cached."""
    local_tokens: int
    """The hit in SGLang's own cache when the request arrived."""
    max_tokens: int
    """The longest hit that SGLang could use."""
    lookup: DaemonLookup | None = None
    hit: Hit | None = None
    loaded_tokens: int = 0


class Prompts:
    def __init__(self, client: _native.Client, parts: list[Part], timeout_ms: int) -> None:
        self._client, self._block_tokens = client, parts[0].kind.block_tokens
        self._has_full_attention = not parts[0].kind.is_sparse
        self._has_sparse_part = parts[-1].kind.is_sparse
        self._daemon = DaemonLookups(client, parts, timeout_ms)
        self._daemon.wait_for_daemon(FIRST_ATTACH_TIMEOUT_S)
        self.rate = PrefillRate(client)
        # The daemon remembers only the prompts of models that have full attention.
        self._recent = RecentPrompts("evicted" if self._has_full_attention else "no_state")

    def look_up(self, prompt: Prompt, is_repeat: bool) -> None:
        if prompt.keys is not None and prompt.max_tokens and not self._daemon.is_stalled():
            rate = self.rate.tokens_per_second
            prompt.lookup = self._daemon.send(
                Query(prompt.keys.chains, prompt.max_tokens, is_repeat, rate)
            )

    def poll(self, prompt: Prompt) -> bool:
        """Whether the prompt's lookup has ended. It has no hit if the daemon did not answer."""
        if (lookup := prompt.lookup) is None:
            return True
        answer = lookup.poll()
        if answer is NoAnswer.PENDING and not lookup.is_overdue():
            return False
        prompt.lookup, prompt.hit = None, answer if isinstance(answer, Hit) else lookup.so_far()
        if prompt.hit is not None:
            self.rate.note_remembered(prompt.hit.explanation.prefill_tokens_per_second)
        return True

    def report(self, request: Any, prompt: Prompt) -> None:
        """Call it when the request ends. Only then is it known what SGLang has computed."""
        total, times = len(request.origin_input_ids), request.time_stats
        cached = min(request.cached_tokens, prompt.max_tokens)
        seconds = times.prefill_finished_time - times.forward_entry_time
        if total - cached >= TIMED_TOKENS_MIN and seconds > 0 and not request.retraction_count:
            self.rate.note_prefill(total - cached, seconds)
        loaded = min(prompt.loaded_tokens, max(0, cached - prompt.local_tokens))
        runs = prompt.hit.explanation.tiers if prompt.hit else ()
        tiers = split_by_tier(runs, range(prompt.local_tokens, prompt.local_tokens + loaded))
        misses = self._causes(prompt, cached).of_prompt(total)
        request_id = request.rid.encode(errors="replace").decode()
        self._client.report_request(request_id, (cached - loaded, *tiers.values()), misses)

    def _causes(self, prompt: Prompt, cached: int) -> Causes:
        causes = Causes(cached, prompt.max_tokens, self._block_tokens)
        if prompt.keys is None:
            causes.add("uncacheable", prompt.max_tokens)
            return causes
        if (hit := prompt.hit) is None:
            causes.add("unavailable", prompt.max_tokens)
        else:
            causes.add("unavailable", hit.tokens)
            causes.add("slower_than_compute", hit.explanation.bypassed_tokens)
            if self._has_full_attention and self._has_sparse_part:
                causes.add("no_state", hit.stored_blocks[0] * self._block_tokens)
            causes.add_recalled(hit.explanation)
        self._recent.add(prompt.keys.scope, prompt.keys.tokens, prompt.keys.chains[0], causes)
        return causes
