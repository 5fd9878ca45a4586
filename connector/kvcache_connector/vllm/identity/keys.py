"""Turns a request into keys: one chain for each part, in which a key covers its whole prefix."""

import hashlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvcache_connector import _native
from kvcache_connector.client import checksum
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.jobs import AdapterFiles, Namespace
from kvcache_connector.client.log import logger
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.identity import block_hashes, media
from kvcache_connector.vllm.identity.contents import Contents

Extra = tuple[int, str, bytes]
"""An input besides tokens, as the native chain takes it: its first block, a tag, and its value."""

_SCOPE_BYTES = 32


@dataclass
class RequestKeys:
    """One request's chains. They grow on demand, as the request generates tokens."""

    chains: list[_native.KeyChain]
    contents: Contents
    scope: bytes
    """It is equal for requests that can share blocks: those of one salt, adapter and weights."""
    _factory: "KeyFactory"
    _request: Request
    _hashed_tokens: int

    @property
    def adapter_files(self) -> AdapterFiles | None:
        return self.contents.adapter.files if self.contents.adapter else None

    def of_block(self, block: int) -> bytes:
        """The key of that block of the first part."""
        return self.chains[0].keys(block, block + 1)

    def hash_new_tokens(self) -> None:
        request = self._request
        if self._hashed_tokens < request.num_tokens:
            self._factory.extend(request, self.chains, request.all_token_ids[self._hashed_tokens :])
            self._hashed_tokens = request.num_tokens


class KeyFactory:
    def __init__(self, config: VllmConfig, *namespaces: Namespace, hash_tokens: int = 0) -> None:
        """`hash_tokens` is how many tokens one of vLLM's block hashes covers, if not a block."""
        self._namespaces = namespaces
        # A key that includes this random scope can match no key of another engine.
        self._scope = os.urandom(_SCOPE_BYTES)
        self._always_scoped = engine_config.may_update_weights(config)
        # A draft layer's KV depends on this many later tokens, so a block's key covers them too.
        self._lookahead = versions.lookahead_tokens(config)
        self._hash_tokens = hash_tokens or config.cache_config.block_size
        self._covers_block_hashes: bool | None = None

    def start_new_scope(self) -> None:
        """Makes later keys differ from all others, since the weights may not be those on disk."""
        self._scope = os.urandom(_SCOPE_BYTES)
        self._always_scoped = True

    def for_request(self, request: Request, contents: Contents) -> RequestKeys:
        """Raises NotCacheable."""
        common = list(self._extras_of_all_blocks(request, contents))
        scope = repr(common).encode()
        if request.resumable:
            raise NotCacheable("streaming input can rewrite a request's tokens")
        if request.num_tokens < self._lookahead:
            raise NotCacheable("its prompt has fewer tokens than the model has MTP modules")
        # The prompt is used as it is where it has the right tokens, which saves a long copy.
        is_plain_prompt = request.prompt_embeds is None and request.num_output_tokens == 0
        prompt = (
            versions.prompt_tokens(request) if is_plain_prompt and not self._lookahead else None
        )
        tokens = prompt or request.all_token_ids[self._lookahead :]
        chains = []
        try:
            if self._lookahead:
                first = request.all_token_ids[: self._lookahead]
                common.append((0, "first_tokens", struct.pack(f"<{len(first)}I", *first)))
            for digest, _, size, *_ in self._namespaces:
                extras = [*common, *self._media(request, contents, size)]
                extras += self._embeddings(request, size)
                chains.append(_native.KeyChain(digest, size, extras))
            self.extend(request, chains, tokens)
        except (OverflowError, struct.error) as error:
            raise NotCacheable("a token id is negative or too large") from error
        return RequestKeys(chains, contents, scope, self, request, request.num_tokens)

    def extend(
        self, request: Request, chains: list[_native.KeyChain], tokens: list[int] | bytes
    ) -> None:
        for chain, namespace in zip(chains, self._namespaces, strict=True):
            chain.extend(tokens, self._block_hashes(request, len(chain), namespace.block_tokens))

    def _block_hashes(self, request: Request, first: int, size: int) -> list[Extra]:
        """vLLM's own hash of each full block from `first` on, if `block_hashes.py` calls for it."""
        if self._covers_block_hashes is None:
            self._covers_block_hashes = bool(names := block_hashes.unknown_names(request))
            if names:
                used = ", ".join(sorted(names))
                logger.info("kvcache: keys cover vLLM's block hashes, whose code now uses %s", used)
        if not self._covers_block_hashes:
            return []
        unit, blocks = self._hash_tokens, (request.num_tokens - self._lookahead) // size
        return [
            (block, "engine_hash", block_hashes.hash_at(request, (block + 1) * size, unit))
            for block in range(first, blocks)
        ]

    def _extras_of_all_blocks(self, request: Request, contents: Contents) -> Iterator[Extra]:
        is_scoped = self._always_scoped
        if request.cache_salt:
            yield 0, "salt", _encode(request.cache_salt)
        if contents.adapter is not None:
            is_scoped |= not contents.adapter.is_shareable
            yield 0, "lora", contents.adapter.digest
        if is_scoped:
            yield 0, "scope", self._scope

    def _media(self, request: Request, contents: Contents, size: int) -> Iterator[Extra]:
        for item, digest in zip(request.mm_features, contents.media, strict=True):
            place, name = item.mm_position, media.name_of(item)
            block = max(0, place.offset - self._lookahead) // size
            description = f"{item.modality} {place.offset} {place.length} {name}"
            yield block, "media", _encode(description)
            yield block, "media", digest
            # vLLM hashes the identifier, so the key covers it too. The exception is an identifier
            # that only adds the adapter's name, since the key has the adapter's content.
            adds_adapter = request.lora_request is not None and item.identifier.endswith(f":{name}")
            if item.identifier != name and not adds_adapter:
                yield block, "media", _encode(item.identifier)

    def _embeddings(self, request: Request, size: int) -> Iterator[Extra]:
        if (embeddings := request.prompt_embeds) is None:
            return
        is_token = versions.token_mask(request)
        for start in range(0, len(embeddings), size):
            stop = start + size + self._lookahead
            rows = embeddings[start:stop]
            header = f"{rows.dtype} {list(rows.shape)} {is_token[start:stop]}\n"
            content = hashlib.sha256(header.encode())
            content.update(checksum.host_bytes(rows))
            yield start // size, "prompt_embeds", content.digest()


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
