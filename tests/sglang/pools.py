"""SGLang's real pools for each kind of cache, and where their bytes lie."""

from typing import Any, NamedTuple

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

PAGES = 48
WINDOW = 40
_ON_CPU = {"device": "cpu", "enable_memory_saver": False}
_HEADS = {"head_num": 2, "head_dim": 16}
_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16}


class Kind(NamedTuple):
    attention: str = "heads"
    has_window: bool = False
    has_state: bool = False
    page: int = 16
    dtype: torch.dtype = torch.bfloat16
    layout: str | None = None


KINDS = {
    "full attention": Kind(),
    "pages of one token": Kind(page=1),
    "fp8": Kind(dtype=torch.float8_e4m3fn),
    "heads before tokens": Kind(layout="hnd"),
    "MLA": Kind("latent"),
    "MLA with an indexer": Kind("indexed", page=64),
    "window": Kind(has_window=True),
    "state": Kind(has_state=True),
    "state at any token": Kind(has_state=True, page=1),
    "MLA and state": Kind("latent", has_state=True),
    "window and state": Kind(has_window=True, has_state=True),
}


class Pools(NamedTuple):
    requests: Any
    allocator: Any
    pages: dict[str, list[torch.Tensor]]
    """For each of SGLang's pool names, every tensor as bytes, with one row for each page."""


def build(kind, pool_class=None):
    size = max(PAGES * kind.page, 512)
    common = {"size": size, "page_size": kind.page, "dtype": kind.dtype, **_ON_CPU}
    requests = _requests(kind)
    if kind.has_window:
        layers = {"swa_attention_layer_ids": [0, 1], "full_attention_layer_ids": [2]}
        pool = SWAKVPool(**common, **_HEADS, **layers, size_swa=size)
    elif kind.has_state:
        latent = {"use_mla": True, **_LATENT} if kind.attention == "latent" else {}
        layers = {"full_attention_layer_ids": [2], "mamba_pool": requests.mamba_pool}
        pool = memory_pool.HybridLinearKVPool(**common, **_HEADS, **latent, **layers)
    elif kind.attention == "latent":
        pool = memory_pool.MLATokenToKVPool(**common, **_LATENT, layer_num=2)
    elif kind.attention == "indexed":
        index = {"index_head_dim": 128, "kv_cache_dim": 48}
        pool = memory_pool.DSATokenToKVPool(**common, **_LATENT, **index, layer_num=2)
    else:
        pool_class = pool_class or memory_pool.MHATokenToKVPool
        pool = pool_class(**common, **_HEADS, layer_num=2, kv_cache_layout=kind.layout)

    rest = (kind.dtype, "cpu", pool, False)
    if kind.has_window:
        allocator = SWATokenToKVPoolAllocator(size, size, kind.page, *rest)
    elif kind.page > 1:
        allocator = PagedTokenToKVPoolAllocator(size, kind.page, *rest)
    else:
        allocator = TokenToKVPoolAllocator(size, *rest)

    rows = size // kind.page + 1
    pages = {"kv": _as_pages(_tensors(getattr(pool, "full_kv_pool", pool)), rows)}
    if kind.has_window:
        pages["swa"] = _as_pages(_tensors(pool.swa_kv_pool), rows)
    if kind.has_state:
        allocator.state = requests.state
        state = requests.mamba_pool.mamba_cache
        layers = [layer for tensor in (state.temporal, *state.conv) for layer in tensor]
        pages["mamba"] = _as_pages(layers, len(layers[0]))
    return Pools(requests, allocator, pages)


def _requests(kind):
    if not kind.has_state:
        return memory_pool.ReqToTokenPool(size=4, row_width=1024, **_ON_CPU)
    sizes = {"intermediate_size": 32, "num_heads": 2, "head_dim": 16, "state_size": 16}
    shape = Mamba2StateShape.create(tp_world_size=1, n_groups=1, conv_kernel=4, **sizes)
    layers = [3, 4] if kind.has_window else [0, 1]
    return memory_pool.HybridReqToTokenPool(
        size=4,
        mamba_size=16,
        mamba_spec_state_size=0,
        row_width=1024,
        cache_params=Mamba2CacheParams(shape=shape, layers=layers),
        mamba_layer_ids=layers,
        enable_mamba_extra_buffer=kind.page > 1,
        **_ON_CPU,
    )


def _tensors(pool):
    """This reads the pool's own fields, instead of the description that the linker reads."""
    names = ("kv_buffer", "index_k_with_scale_buffer")
    if not isinstance(pool, memory_pool.MLATokenToKVPool):
        names = ("k_buffer", "v_buffer")
    return [tensor for name in names for tensor in getattr(pool, name, ())]


def _as_pages(tensors, rows):
    whole = (tensor[: len(tensor) // rows * rows] for tensor in tensors)
    return [tensor.view(torch.uint8).view(rows, -1) for tensor in whole]
