"""Describes SGLang's pools as KV groups: one each for full attention, a window and a state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import _mamba_device_pool_entry
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvcache_connector import _native
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.parts import CacheKind


class Group(NamedTuple):
    name: str
    """SGLang's name for the pool, which its transfers give."""
    kind: CacheKind
    layout: _native.Layout
    pages: int
    slots_per_page: int
    is_replicated: bool
    """Every rank has the same bytes, as under MLA."""
    facts: list[Any]

    def pages_of(self, slots: torch.Tensor) -> list[int]:
        """Raises ValueError unless the slots are whole pages, each in order."""
        size = self.slots_per_page
        rows = slots.cpu().numpy().reshape(-1, size)
        pages = rows[:, 0] // size
        if (rows - (pages * size)[:, None] != range(size)).any():
            raise ValueError(f"SGLang's slots in its {self.name} pool are not whole pages")
        numbers: list[int] = pages.tolist()
        return numbers


def groups_of(params: Any, cache: Any) -> list[Group]:
    """Raises NotCacheable. A pool's class must match exactly, since a subclass can hold more."""
    allocator, page = params.token_to_kv_pool_allocator, params.page_size
    pool, windows = allocator.get_kvcache(), cache.window_slots()
    is_hybrid = type(pool) in (SWAKVPool, memory_pool.HybridLinearKVPool)
    groups = [_attention(PoolName.KV, pool.full_kv_pool if is_hybrid else pool, CacheKind(page))]
    if len(windows) != (type(pool) is SWAKVPool):
        raise NotCacheable("its sliding window is not kept in SGLang's radix cache")
    for window in (cache.components[slot] for slot in windows):
        kind = CacheKind(page, window.sliding_window_size)
        groups.append(_attention(window.pool_name, pool.swa_kv_pool, kind))
    if ComponentType.MAMBA in cache.components:
        groups.append(_state(allocator.state, CacheKind(page, 1, is_recurrent=True)))
    elif type(pool) is memory_pool.HybridLinearKVPool:
        raise NotCacheable("its recurrent state is not kept in SGLang's radix cache")
    if not (held := [group for group in groups if group is not None]):
        raise NotCacheable("it has no KV tensors")
    return held


def _attention(name: str, pool: Any, kind: CacheKind) -> Group | None:
    is_mla = type(pool) in (memory_pool.MLATokenToKVPool, memory_pool.DSATokenToKVPool)
    if not (is_mla or type(pool) is memory_pool.MHATokenToKVPool):
        raise NotCacheable(f"SGLang keeps its KV in a {type(pool).__name__}, which is unsupported")
    if pool.layer_num == 0:
        return None
    page = kind.block_tokens
    if pool.page_size != page:
        raise NotCacheable("its pool and its radix cache have pages of different sizes")
    # The first page is padding, which no request is given.
    pages = pool.size // page + 1
    buffers = list(_buffers(pool, is_mla, page))
    if any(len(tensor) < pages * rows for tensor, rows in buffers):
        raise NotCacheable("one of its KV tensors covers only a part of its pages")
    tensors = [tensor[: pages * rows] for tensor, rows in buffers]
    return _group(name, kind, tensors, pages, page, is_mla)


def _buffers(pool: Any, is_mla: bool, page: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Each of the pool's tensors, and how many of its rows make a page."""
    kv, *indexers = (info.buffer_info for info in pool.get_device_pool_infos())
    if kv.scales is not None or getattr(pool, "native_k_scale_buffer", None) is not None:
        raise NotCacheable("KV with a scale for each token is not supported")
    if is_mla:
        yield from ((tensor, page) for tensor in kv.buffers)
    else:
        rows = page if kv.buffers.layout.value == "nhd" else 1
        yield from ((tensor, rows) for tensor in (*kv.buffers.k, *kv.buffers.v))
    for indexer in indexers:
        if indexer.compress_ratio != 1 or indexer.kernel_page_bytes != indexer.page_bytes:
            raise NotCacheable("a compressed index of sparse attention is not supported")
        yield from ((tensor, 1) for tensor in indexer.buffers)


def _state(state: Any, kind: CacheKind) -> Group:
    try:
        # This refuses the states that SGLang keeps outside that pool.
        tensors = _mamba_device_pool_entry(state, start_layer=0).kv_buffer
    except ValueError as error:
        raise NotCacheable(str(error)) from error
    return _group(PoolName.MAMBA, kind, tensors, len(tensors[0]), 1, is_replicated=False)


def _group(
    name: str,
    kind: CacheKind,
    tensors: list[torch.Tensor],
    pages: int,
    slots_per_page: int,
    is_replicated: bool,
) -> Group:
    try:
        layout = _native.Layout(tensors, pages)
    except (ValueError, RuntimeError) as error:
        raise NotCacheable(str(error)) from error
    # Only the order of the strides counts, since the outer ones grow with the pool.
    shapes = [
        (str(t.dtype), list(t.shape[1:]), sorted(range(t.dim()), key=lambda axis: -t.stride(axis)))
        for t in tensors
    ]
    facts = [tensors[0].device.type, layout.gpu_name, layout.run_bytes, shapes]
    return Group(name, kind, layout, pages, slots_per_page, is_replicated, facts)
