"""Reads the bytes of tensors for hashing."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import torch

_WORD_BYTES = 8


def host_bytes(tensor: torch.Tensor) -> Any:
    """The tensor's values in row-major order, as a buffer that `hashlib` takes."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def of(tensors: Iterable[torch.Tensor]) -> bytes:
    """A checksum that is computed on the tensors' own device, at the speed of its memory.

    It detects ordinary changes, such as training. It is no defence against a deliberate collision.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {list(tensor.shape)}".encode())
        for summary in _summaries(_bytes_in_memory_order(tensor)):
            digest.update(summary.cpu().numpy())
    return digest.digest()


def _bytes_in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Taking the axes in memory order avoids a copy of a transposed tensor."""
    axes = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    flat = tensor.detach().permute(axes).contiguous().view(-1).view(torch.uint8)
    return flat.clone() if flat.storage_offset() % _WORD_BYTES else flat


def _summaries(data: torch.Tensor) -> list[torch.Tensor]:
    """Arranges the bytes as a square of words. Returns its column sums, row sums and remainder.

    In a plain sum two small changes could cancel, and values that swap places always would.
    """
    side = math.isqrt(len(data) // _WORD_BYTES)
    used = side * side * _WORD_BYTES
    if side == 0:
        return [data]
    square = data[:used].view(torch.int64).view(side, side)
    return [square.sum(0), square.sum(1), data[used:]]
