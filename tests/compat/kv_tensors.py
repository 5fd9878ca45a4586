"""Gives a dry worker the KV tensors that vLLM would give it on a GPU, but in the host's memory."""

import copy
import inspect
from unittest import mock

import torch
from vllm.v1.worker import utils
from vllm.v1.worker.gpu import attn_utils


def allocate(config, kv_cache):
    """Returns what vLLM registers with a connector, by the same calls as its model runner."""
    kv_cache, cpu = copy.deepcopy(kv_cache), torch.device("cpu")
    # The builders of attention metadata need a GPU, and have no say in the layout.
    with (
        mock.patch.object(utils.AttentionGroup, "create_metadata_builders"),
        mock.patch.object(utils.AttentionGroup, "get_metadata_builder"),
        mock.patch.object(attn_utils, "get_attn_cg_support"),
    ):
        groups, _, kernel_blocks = attn_utils.init_attn_backend(kv_cache, config, cpu)
    known = {
        "runner_kv_caches": [],
        "forward_context": config.compilation_config.static_forward_context,
        "kv_cache_config": kv_cache,
        "device": cpu,
        "kernel_block_sizes": kernel_blocks,
        "vllm_config": config,
        "attn_groups": [group for own in groups for group in own],
    }
    taken = inspect.signature(attn_utils.init_kv_cache).parameters
    return attn_utils.init_kv_cache(**{name: known[name] for name in known.keys() & taken})
