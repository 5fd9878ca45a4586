"""Makes sure that a key covers whatever vLLM's own block hash does.

The connector hashes every input that vLLM is known to hash. If vLLM's hashing code uses a name that
is not known here it may have another input, and each key then covers vLLM's hash of its block too.
That hash is left out otherwise, since it has an adapter's name and path, and can have a random
seed, which would keep equal blocks apart.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from vllm.v1.request import Request

# The names that the hashing code of vLLM 0.19 and 0.30 to 0.36 uses, apart from its own functions.
_KNOWN = """
    __getitem__ _all_token_ids _block_hasher _prompt_embeds_per_block_hashes all_token_ids append
    array bisect bisect_left block_hashes BlockHash cache_salt cast contiguous cpu data digest dtype
    extend flatten get hashlib identifier is_contiguous is_cpu isinstance len length lora_name
    lora_path lora_request memoryview mm_features mm_position NONE_HASH num_tokens numpy offset
    prompt_embeds RuntimeError sha256 slice torch TORCH_DTYPE_TO_NUMPY_DTYPE tuple TypeError uint8
    view
"""


def unknown_names(request: Request) -> set[str]:
    """The names that vLLM's code for this request's block hashes uses, and `_KNOWN` lacks."""
    functions, seen, names = [type(request).update_block_hashes, request._block_hasher], [], set()
    while functions:
        if (function := functions.pop()) is None or function in seen:
            continue
        seen.append(function)
        if not inspect.isfunction(function):
            names.add(type(function).__name__)
            continue
        functions += filter(
            _may_read_a_request, inspect.getclosurevars(function).nonlocals.values()
        )
        for name in _names(function.__code__):
            if inspect.isfunction(called := function.__globals__.get(name)):
                functions.append(called)
            else:
                names.add(name)
    return names - set(_KNOWN.split())


def hash_at(request: Request, tokens: int, hash_tokens: int) -> bytes:
    """vLLM's hash of that many leading tokens. If it has none, bytes that will never match."""
    index = (tokens - 1) // hash_tokens
    return request.block_hashes[index] if index < len(request.block_hashes) else os.urandom(32)


def _may_read_a_request(value: Callable[..., Any]) -> bool:
    """The hash function itself, such as SHA-256, is skipped: it never sees the request."""
    return callable(value) and getattr(value, "__module__", None) != "vllm.utils.hashing"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
