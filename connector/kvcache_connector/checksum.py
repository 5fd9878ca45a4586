"""A checksum of tensors that is taken where they lie, at the speed of their memory."""

import hashlib
import math
from collections.abc import Iterable

import torch

_WORD_BYTES = 8


def of(tensors: Iterable[torch.Tensor]) -> bytes:
    """It detects changes by accident, as in training. It is no defence against a forger."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {list(tensor.shape)}".encode())
        for summary in _summaries(_bytes_in_memory_order(tensor)):
            digest.update(summary.cpu().numpy())
    return digest.digest()


def _bytes_in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A transposed tensor is not copied."""
    axes = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    flat = tensor.detach().permute(axes).contiguous().view(-1).view(torch.uint8)
    return flat.clone() if flat.storage_offset() % _WORD_BYTES else flat


def _summaries(data: torch.Tensor) -> list[torch.Tensor]:
    """The bytes as a square of words: its row sums, its column sums, and what is left over.

    In a plain sum two small changes could cancel, and values that swap places always would.
    """
    side = math.isqrt(len(data) // _WORD_BYTES)
    used = side * side * _WORD_BYTES
    if side == 0:
        return [data]
    square = data[:used].view(torch.int64).view(side, side)
    return [square.sum(0), square.sum(1), data[used:]]
