"""Turns a key of SGLang's radix cache into one chain of keys for each part.

They are the protocol's keys, instead of SGLang's page hashes, so that `kvcache warm` and
`kvcache pin` can compute them too.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sglang.srt import runtime_context as context

from kvcache_connector import _native
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.jobs import Namespace
from kvcache_connector.sglang.identity.adapters import Adapters
from kvcache_connector.sglang.identity.updates import WeightUpdates

Extra = tuple[int, str, bytes]
"""An input besides tokens, as the native chain takes it: its first block, a tag, and its value."""

# SGLang starts a request's salt with this if its tokens alone do not tell its media apart.
_MEDIA_SALT = "sglang-mm-"
_TOKEN_MAX = (1 << 31) - 1
# This is the most that the protocol takes in one call.
_BLOCKS_MAX = 1 << 18


class PromptKeys(NamedTuple):
    chains: list[_native.KeyChain]
    tokens: bytes
    scope: bytes
    """It is equal for requests that can share blocks: those of one salt, adapter and weights."""


class KeyFactory:
    def __init__(
        self,
        namespaces: Sequence[Namespace],
        adapters: Adapters,
        updates: WeightUpdates,
        secret: bytes,
    ) -> None:
        """`secret` is random, and the same on every rank. No other engine's keys have it."""
        self._namespaces, self._adapters, self._updates = namespaces, adapters, updates
        self._secret, self._block_tokens = secret, namespaces[0].block_tokens
        self._clients_name_media = bool(context.get_mm().trust_mm_content_hashes)

    def of(self, key: Any) -> PromptKeys:
        """`key` is a `RadixKey` that starts at the prompt's first token. Raises NotCacheable."""
        if self._updates.is_cache_stale:
            raise NotCacheable("the weights have changed, and SGLang's cache awaits a flush")
        if key.is_bigram or key.media_identity.boundaries:
            raise NotCacheable("SGLang's key for it has parts that are not supported")
        common = list(self._extras_of_all_blocks(key))
        ids = np.asarray(key.raw_token_ids(), np.int64)[: _BLOCKS_MAX * self._block_tokens]
        # SGLang puts 62 bits of an item's digest in the place of each of its tokens.
        is_media = (ids < 0) | (ids > _TOKEN_MAX)
        tokens = np.where(is_media, _TOKEN_MAX, ids).astype(np.int32).tobytes()
        extras, size = list(common), self._block_tokens
        scope = self._secret if self._clients_name_media else b""
        for block in np.unique(np.flatnonzero(is_media) // size).tolist():
            media = ids[block * size : (block + 1) * size].tobytes()
            extras.append((block, "media", scope + media))
        chains = [_native.KeyChain(own.digest, size, extras) for own in self._namespaces]
        for chain in chains:
            chain.extend(tokens)
        return PromptKeys(chains, tokens, repr(common).encode())

    def _extras_of_all_blocks(self, key: Any) -> Iterator[Extra]:
        salt = key.cache_salt or ""
        extra_key, adapter = self._adapters.split(key.extra_key or "")
        if salt:
            yield 0, "salt", salt.encode(errors="surrogatepass")
        if adapter is not None:
            yield 0, "lora", adapter
        if self._updates.count or (self._clients_name_media and salt.startswith(_MEDIA_SALT)):
            yield 0, "scope", self._secret + self._updates.count.to_bytes(8, "little")
        if extra_key:
            yield 0, "engine_hash", extra_key.encode(errors="surrogatepass")
