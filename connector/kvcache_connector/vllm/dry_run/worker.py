"""A vLLM worker whose model has its real layers, but no weights and no KV tensors."""

from typing import Any

import torch
from vllm.config import VllmConfig, replace
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import worker_base, workspace
from vllm.v1.worker.gpu import attn_utils

from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.dry_run import kernels, no_gpu

# This fits any context. Whether the model fits the real GPU is no matter for the connector.
_MEMORY_BYTES = 1 << 44


class DryWorker(worker_base.WorkerBase):  # type: ignore[misc]
    """Its methods are those that vLLM's engine core calls at start, in that order."""

    def __init__(self, config: VllmConfig, rank: int) -> None:
        super().__init__(config, rank, rank, "")
        workspace.init_workspace_manager(torch.device("meta"))
        with (
            kernels.without_driver(config),
            no_gpu.on_meta_device(),
            set_default_torch_dtype(config.model_config.dtype),
        ):
            self.model = initialize_model(config)
            if engine_config.has_draft_kv(config) and get_pp_group().is_last_rank:
                _add_draft_layers(config)
        current_platform.update_block_size_for_backend(config)

    def get_kv_cache_layer_configs(self) -> Any:
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def get_kv_cache_spec(self) -> Any:
        """Releases up to 0.34 call this in place of `get_kv_cache_layer_configs`."""
        return attn_utils.get_kv_cache_spec(self.vllm_config)

    def extensible_kv_cache_unsupported_reason(self) -> None:
        """vLLM would otherwise turn that cache off, which changes the choice of layouts."""

    def determine_available_memory(self) -> int:
        return _MEMORY_BYTES

    def update_max_model_len(self, tokens: int) -> None:
        self.model_config.max_model_len = tokens

    def initialize_from_config(self, kv_caches: list[Any]) -> None:
        self.kv_cache = kv_caches[self.rank]

    def compile_or_warm_up_model(self) -> Any:
        times = getattr(worker_base, "CompilationTimes", None)
        return times(0.0, 0.0) if times else 0.0

    def extend_kv_cache(self, pages: int) -> None:
        self.kv_cache.num_blocks = pages

    def notify_kv_cache_ready(self) -> None:
        """vLLM's own would wait for the GPU."""


def _add_draft_layers(config: VllmConfig) -> None:
    """vLLM's speculators need a GPU to be made, so this builds their model without them."""
    speculation = config.speculative_config
    layers = config.compilation_config.static_forward_context
    target_layers, draft, prefix = set(layers), speculation.draft_model_config, ""
    if hasattr(speculation, "apply_draft_overrides"):
        config = speculation.apply_draft_overrides(config)
    if speculation.method == "draft_model":
        config, prefix = replace(config, model_config=draft, quant_config=None), "draft_model"
    initialize_model(config, model_config=draft, prefix=prefix)
    for name in layers.keys() - target_layers:
        layers[name].is_draft_layer = True
