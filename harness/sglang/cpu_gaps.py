"""Starts SGLang's server, with plain torch in the few places where it insists on CUDA.

LoRA and HiCache pin memory, and HiCache copies with CUDA kernels. The CPU's attention has only one
of MLA's two forms, and reads a sliding window from the wrong slots, with or without a linker.
It is also slow after a long hit.
SGLang's other processes import this module again, and so get the same changes.
"""

import functools
import runpy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind, TorchNativeAttnBackend
from sglang.srt.mem_cache.pool_host import common, mha
from sglang.srt.models import deepseek_v2


def _unpinned(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def wrapped(*args: Any, pin_memory: bool = False, **options: Any) -> Any:
        return make(*args, **options)

    return wrapped


def _reading_window_slots(attend: Callable[..., Any]) -> Callable[..., Any]:
    """SGLang writes a window to slots of its own, but reads it at those of full attention."""

    def wrapped(backend: Any, *args: Any, **options: Any) -> Any:
        if options["sliding_window_size"] is not None and backend.use_sliding_window_kv_pool:
            slots = args[4][args[5]].long()  # These are the table of slots, and the batch's rows.
            own = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.flatten())
            args = (*args[:4], own.view_as(slots), torch.arange(len(slots)), *args[6:])
        return attend(backend, *args, **options)

    return wrapped


def _extend(backend: Any, *args: Any, **options: Any) -> Any:
    """SGLang's own attends from every cached token too, which takes seconds after a long hit."""
    if (args[8] == 1).all():  # These are the requests' numbers of new tokens.
        return backend._run_sdpa_forward_decode(*args[:7], *args[9:], **options | {"causal": False})
    return _extend_from_every_token(backend, *args, **options)


def _runs(first: Any, second: Any, page_size: int) -> Iterator[tuple[slice, slice]]:
    """The runs of pages that are consecutive in both lists of slots. Each takes only one copy."""
    left, right = ((slots[::page_size] // page_size).tolist() for slots in (first, second))
    start = 0
    for end in range(1, len(left) + 1):
        if end == len(left) or (left[end] - left[end - 1], right[end] - right[end - 1]) != (1, 1):
            yield slice(left[start], left[end - 1] + 1), slice(right[start], right[end - 1] + 1)
            start = end


def _load_layer(
    src_ptrs: Sequence[Any],
    dst_ptrs: Sequence[Any],
    src_indices: Any,
    dst_indices: Any,
    layer_id: int,
    page_size: int,
) -> None:
    for source, target in _runs(src_indices, dst_indices, page_size):
        for host, device in zip(src_ptrs, dst_ptrs, strict=True):
            device.unflatten(0, (-1, page_size))[target].copy_(host[source, layer_id])


def _store_layers(
    src_ptrs: Sequence[Any],
    dst_ptrs: Sequence[Any],
    src_indices: Any,
    dst_indices: Any,
    page_size: int,
) -> None:
    """`src_ptrs` has every layer's keys, and then every layer's values."""
    layers = len(src_ptrs) // len(dst_ptrs)
    for source, target in _runs(src_indices, dst_indices, page_size):
        for index, device in enumerate(src_ptrs):
            host = dst_ptrs[index // layers][target, index % layers]
            host.copy_(device.unflatten(0, (-1, page_size))[source])


for _name in ("tensor", "zeros", "empty"):
    setattr(torch, _name, _unpinned(getattr(torch, _name)))
for _name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
    _attend = getattr(TorchNativeAttnBackend, _name)
    setattr(TorchNativeAttnBackend, _name, _reading_window_slots(_attend))
_extend_from_every_token = TorchNativeAttnBackend._run_sdpa_forward_extend
TorchNativeAttnBackend._run_sdpa_forward_extend = _extend
torch.Tensor.pin_memory = lambda self: self
common._cuda_host_register = lambda *_: None
mha.transfer_kv_per_layer_direct_pf_lf = _load_layer
mha.transfer_kv_all_layer_direct_lf_pf = _store_layers
deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: (
    deepseek_v2.AttnForwardMethod.MLA
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
