"""The kinds of KV group that a simulated model can have, as each release of vLLM describes them."""

import inspect
from dataclasses import dataclass

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvcache_connector.vllm.compat.versions import OLD_INTERFACE

HAS_MANAGERS = hasattr(specs, "ManagerConfig")
HAS_REPLAY = hasattr(getattr(specs, "KVCacheGroup", specs.KVCacheSpec), "prefix_replay_tokens")
BLOCK = 32
LAYERS = ("first", "second")
LAYER_BYTES = BLOCK * 8


@dataclass(frozen=True)
class Cache:
    """All groups overlay the same tensors, as in vLLM, so their pages are of one size."""

    block: int = BLOCK
    dtype: torch.dtype = torch.float32
    window: int = 0
    chunk: int = 0
    """A token attends only to those in the same chunk of this many tokens."""
    compression: int = 1
    """How many tokens make one state."""
    is_replayed: bool = False
    """vLLM keeps this window out of its prefix cache, and computes it again after a hit."""
    is_ring: bool = False
    """It is one page for each request, with the tokens of a state that is not yet complete."""
    is_recurrent: bool = False
    checkpoints: bool = False
    """A prefill writes the state at its last boundary, without ending a chunk there."""
    is_mla: bool = False
    has_indexer: bool = False
    """The second layer is sparse MLA's index, which has a spec of its own."""
    lookahead: int = 0
    """A token's KV depends on this many later tokens too, as in a draft layer."""
    layers: int = len(LAYERS)
    stage: int | None = None
    """The one pipeline stage that has such layers."""
    spec: object = None
    """If set, this replaces the spec that the other fields describe."""

    def layers_on(self, stage):
        return self.layers if self.stage in (None, stage) else 0


FULL = Cache()
WINDOW = Cache(window=2 * BLOCK + 5)
STATE = Cache(is_recurrent=True)
MLA = Cache(is_mla=True)
DRAFT = Cache(lookahead=1)
CHUNKED = Cache(chunk=4 * BLOCK)


def layer_name(group, layer):
    return f"{LAYERS[layer]}.{group}"


def describe(caches, pages, config, stage=None):
    """vLLM's `KVCacheConfig` for the workers of one pipeline stage, or for the scheduler."""
    groups = []
    for index, cache in enumerate(caches):
        names = [layer_name(index, layer) for layer in range(cache.layers_on(stage or 0))]
        groups.append(_group(cache, names, config, in_worker=stage is not None))
    kv_cache = specs.KVCacheConfig(pages, [], groups)
    if not OLD_INTERFACE:
        retention = config.cache_config.prefix_cache_retention_interval
        kv_cache.prefix_cache_retention_interval = retention
    return kv_cache


def _group(cache, names, config, in_worker):
    shape = {"block_size": cache.block, "num_kv_heads": BLOCK * cache.compression // cache.block}
    shape |= {"head_size": 4 // cache.dtype.itemsize, "dtype": cache.dtype}
    manager, policy, kind = managers.FullAttentionManager, {}, "FullAttentionSpec"
    if cache.is_recurrent:
        manager, kind = managers.MambaManager, "MambaSpec"
        shape = {"block_size": cache.block, "shapes": ((BLOCK,),), "dtypes": (torch.int64,)}
        policy = _recurrent_policy(cache, config)
    elif cache.window:
        manager, kind = managers.SlidingWindowManager, "SlidingWindowSpec"
        policy = {"sliding_window": cache.window}
        policy |= {"bounded_replay": True} if cache.is_replayed else {}
    elif cache.chunk:
        manager, kind = managers.ChunkedLocalAttentionManager, "ChunkedLocalAttentionSpec"
        policy = {"attention_chunk_size": cache.chunk}
    elif cache.is_ring:
        manager, kind = managers.CircularBufferManager, "CircularBufferSpec"
    if cache.is_mla:
        kind = "SlidingWindowMLASpec" if cache.window and not HAS_MANAGERS else "MLAAttentionSpec"
        shape |= {"head_size": 2} | _if_taken(specs.MLAAttentionSpec, max_tp_shards=1)
        shape |= {"tokens_per_state": cache.compression} if cache.compression > 1 else {}
    make = getattr(specs, kind, specs.AttentionSpec)
    spec = cache.spec or make(**shape, **({} if HAS_MANAGERS else policy))
    by_layer = dict.fromkeys(names, spec)
    if cache.has_indexer and in_worker:
        by_layer[names[1]] = make(**shape | {"head_size": 8, "dtype": torch.uint8})
        if not HAS_MANAGERS:
            spec = specs.UniformTypeKVCacheSpecs(cache.block, by_layer)
    if not HAS_MANAGERS:
        return specs.KVCacheGroupSpec(names, spec)
    allocation = specs.ManagerConfig(manager, manager.Params(**policy))
    of_all_stages = _if_taken(specs.KVCacheGroup, unprojected_specs=(spec,))
    return specs.KVCacheGroup(
        by_layer, allocation, cache.block, dcp_sharded=spec.dcp_sharded, **of_all_stages
    )


def _if_taken(kind, **fields):
    return {k: v for k, v in fields.items() if k in inspect.signature(kind).parameters}


def _recurrent_policy(cache, config):
    speculation, caching = config.speculative_config, config.cache_config.enable_prefix_caching
    policy = {"num_speculative_blocks": speculation.num_speculative_tokens if speculation else 0}
    if cache.checkpoints:
        policy |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    if HAS_MANAGERS:
        return policy | {"enable_prefix_caching": caching}
    config.cache_config.mamba_cache_mode = "align" if caching else "none"
    return policy | {"mamba_cache_mode": config.cache_config.mamba_cache_mode}
