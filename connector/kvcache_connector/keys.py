"""Turns a request into chains of keys."""

import hashlib
import os
import struct
from collections.abc import Iterator

import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvcache_connector import _native, block_hashes, vllm_facts, vllm_versions
from kvcache_connector.contents import Contents
from kvcache_connector.errors import NotCacheable
from kvcache_connector.jobs import Namespace
from kvcache_connector.log import logger

Extra = tuple[int, str, bytes]
"""A block, a tag, and what besides tokens changes that block's KV."""

_SCOPE_BYTES = 32


class Keys:
    def __init__(self, config: VllmConfig, *namespaces: Namespace, hash_tokens: int = 0) -> None:
        """`hash_tokens` are those of one of vLLM's block hashes, if they are not a block's."""
        self._namespaces = namespaces
        # Confines a chain to this engine, where its keys would mean something else to another.
        self._scope = os.urandom(_SCOPE_BYTES)
        self._always_scoped = vllm_facts.may_update_weights(config)
        # A block's key also covers this many tokens after it, as its draft layers' KV does.
        self._lookahead = vllm_versions.lookahead_tokens(config)
        self._hash_tokens = hash_tokens or config.cache_config.block_size
        self._covers_block_hashes: bool | None = None

    def start_afresh(self) -> None:
        """No later key equals an earlier one. The weights may no longer be those on disk."""
        self._scope = os.urandom(_SCOPE_BYTES)
        self._always_scoped = True

    def chains(self, request: Request, contents: Contents) -> list[_native.KeyChain]:
        """The keys of the request's tokens in each namespace. Raises NotCacheable."""
        common = list(self._extras_of_all_blocks(request, contents))
        if request.resumable:
            raise NotCacheable("streaming input can rewrite a request's tokens")
        # Then no copy of a long list is needed.
        plain = request.prompt_embeds is None and request.num_output_tokens == 0
        tokens = request.prompt_token_ids if plain else None
        tokens = tokens if isinstance(tokens, list) else request.all_token_ids[:]
        chains = []
        try:
            if self._lookahead:
                first, tokens = tokens[: self._lookahead], tokens[self._lookahead :]
                common.append((0, "first_tokens", struct.pack(f"<{len(first)}I", *first)))
            for digest, _, size, *_ in self._namespaces:
                extras = [*common, *self._media(request, contents, size)]
                extras += self._embeddings(request, size)
                chains.append(_native.KeyChain(digest, size, extras))
            self._extend(request, chains, tokens)
        except (OverflowError, struct.error) as error:
            raise NotCacheable("a token id is negative or too large") from error
        return chains

    def extend(self, request: Request, chains: list[_native.KeyChain], start: int) -> None:
        """Adds the request's tokens from `start` on."""
        self._extend(request, chains, request.all_token_ids[start:])

    def _extend(self, request: Request, chains: list[_native.KeyChain], tokens: list[int]) -> None:
        for chain, space in zip(chains, self._namespaces, strict=True):
            chain.extend(tokens, self._block_hashes(request, len(chain), space.block_tokens))

    def _block_hashes(self, request: Request, first: int, size: int) -> list[Extra]:
        """Of each block from `first` on that the request has filled, if keys need them."""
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
        scoped = self._always_scoped
        if request.cache_salt:
            yield 0, "salt", _encode(request.cache_salt)
        if contents.adapter is not None:
            scoped |= not contents.adapter.shareable
            yield 0, "lora", contents.adapter.digest
        if scoped:
            yield 0, "scope", self._scope

    def _media(self, request: Request, contents: Contents, size: int) -> Iterator[Extra]:
        for item, digest in zip(request.mm_features, contents.media, strict=True):
            place, name = item.mm_position, item.mm_hash or item.identifier
            block = max(0, place.offset - self._lookahead) // size
            description = f"{item.modality} {place.offset} {place.length} {name}"
            yield block, "media", _encode(description)
            yield block, "media", digest
            # vLLM hashes the identifier, which is known to add nothing but the adapter.
            is_adapted = request.lora_request is not None and item.identifier.endswith(f":{name}")
            if item.identifier != name and not is_adapted:
                yield block, "media", _encode(item.identifier)

    def _embeddings(self, request: Request, size: int) -> Iterator[Extra]:
        if (embeddings := request.prompt_embeds) is None:
            return
        is_token = vllm_versions.token_mask(request)
        for start in range(0, len(embeddings), size):
            stop = start + size + self._lookahead
            rows = embeddings[start:stop].detach().cpu().contiguous()
            header = f"{rows.dtype} {list(rows.shape)} {is_token[start:stop]}\n"
            content = hashlib.sha256(header.encode())
            content.update(rows.view(torch.uint8).numpy())
            yield start // size, "prompt_embeds", content.digest()


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
