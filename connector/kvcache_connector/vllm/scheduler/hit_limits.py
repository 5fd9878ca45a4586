"""Where a hit can end, for this model and this way of decoding."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvcache_connector.client.parts import Part, hit_unit
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.scheduler.request import RequestState


class HitLimits:
    def __init__(self, config: VllmConfig, parts: Sequence[Part], scheduler: Any) -> None:
        self.unit = hit_unit(part.kind for part in parts)
        self.lookahead = versions.lookahead_tokens(config)
        self.replayed_tokens = versions.replayed_tokens(scheduler)
        self.has_full_attention = not parts[0].kind.is_sparse
        self.has_sparse_part = any(part.kind.is_sparse for part in parts)
        self._kinds = [part.kind for part in parts]

    def final_tokens(self, request: Request) -> int:
        """The last token must give logits, and a draft layer may read several tokens ahead."""
        return int(request.num_tokens - max(1, self.lookahead))

    def most(self, request: Request) -> int:
        return self.final_tokens(request) // self.unit * self.unit

    def is_nearly_whole(self, request: Request, local_tokens: int) -> bool:
        """Whether vLLM's own hit leaves nothing that is worth a load."""
        # Under EAGLE vLLM drops the last block of its own hit.
        dropped = self.unit if self.lookahead and local_tokens else 0
        return local_tokens + dropped >= self.most(request)

    def longest_match(self, state: RequestState) -> int:
        """The tokens that all full attention matched, which can exceed a hybrid model's hit."""
        matches = zip(self._kinds, state.matched_blocks, strict=False)
        chains = (blocks * kind.block_tokens for kind, blocks in matches if not kind.is_sparse)
        return max(state.hit_tokens, min(chains, default=0))
