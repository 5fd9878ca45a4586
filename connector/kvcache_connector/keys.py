"""Turns a request into a chain of keys."""

import hashlib
import os
import re
from collections.abc import Iterator

import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvcache_connector import _native, vllm_facts
from kvcache_connector.adapters import Adapters
from kvcache_connector.errors import NotCacheable
from kvcache_connector.jobs import Namespace

Extra = tuple[int, str, bytes]
"""A block, a tag, and what besides tokens changes that block's KV."""

_SCOPE_BYTES = 32
_CONTENT_HASH = re.compile(r"[0-9a-f]{64,}")


class Keys:
    def __init__(self, config: VllmConfig, namespace: Namespace) -> None:
        self._namespace = namespace
        self._adapters = Adapters(config)
        # Confines a chain to this engine, where its keys would mean something else to another.
        self._scope = os.urandom(_SCOPE_BYTES)
        self._always_scoped = vllm_facts.may_update_weights(config)
        self._media_is_numbered = vllm_facts.numbers_media(config)

    def start_afresh(self) -> None:
        """No later key equals an earlier one. The weights may no longer be those on disk."""
        self._scope = os.urandom(_SCOPE_BYTES)
        self._always_scoped = True

    def chain(self, request: Request) -> _native.KeyChain:
        """The keys of the request's prompt. Raises NotCacheable."""
        extras = list(self._extras(request))
        if request.resumable:
            raise NotCacheable("streaming input can rewrite a request's tokens")
        chain = _native.KeyChain(self._namespace.digest, self._namespace.block_tokens, extras)
        plain = request.prompt_embeds is None  # Then no copy of a long list is needed.
        tokens = request.prompt_token_ids if plain else None
        try:
            chain.extend(tokens if isinstance(tokens, list) else request.all_token_ids[:])
        except OverflowError as error:
            raise NotCacheable("a token id is negative or too large") from error
        return chain

    def check_still_valid(self, request: Request) -> None:
        """Raises NotCacheable if what the keys stand for has changed since `chain`."""
        if request.lora_request is not None:
            self._adapters.identify(request.lora_request)

    def _extras(self, request: Request) -> Iterator[Extra]:
        scoped = self._always_scoped
        if request.cache_salt:
            yield 0, "salt", _encode(request.cache_salt)
        if request.lora_request is not None:
            adapter = self._adapters.identify(request.lora_request)
            scoped |= not adapter.shareable
            yield 0, "lora", adapter.digest
        if scoped:
            yield 0, "scope", self._scope
        yield from self._media(request)
        if request.prompt_embeds is not None:
            yield from self._embeddings(request)

    def _media(self, request: Request) -> Iterator[Extra]:
        for item in request.mm_features:
            place, name = item.mm_position, item.mm_hash or item.identifier
            block = place.offset // self._namespace.block_tokens
            yield block, "media", _encode(f"{item.modality} {place.offset} {place.length} {name}")
            # A caller may name an image "1", and another engine's caller another image.
            if self._media_is_numbered or not _CONTENT_HASH.fullmatch(name):
                yield block, "scope", self._scope

    def _embeddings(self, request: Request) -> Iterator[Extra]:
        size, embeddings = self._namespace.block_tokens, request.prompt_embeds
        is_token = request.prompt_is_token_ids or []
        for start in range(0, len(embeddings), size):
            rows = embeddings[start : start + size].detach().cpu().contiguous()
            header = f"{rows.dtype} {list(rows.shape)} {is_token[start : start + size]}\n"
            content = hashlib.sha256(header.encode())
            content.update(rows.view(torch.uint8).numpy())
            yield start // size, "prompt_embeds", content.digest()


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
