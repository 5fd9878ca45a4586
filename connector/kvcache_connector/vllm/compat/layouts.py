"""Chooses the KV memory layout to ask vLLM for.

A layout's name lists its axes from the outermost: B is blocks, L layers, N tokens and H heads.
"""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from kvcache_connector.vllm.compat import versions

# vLLM does not start with blocks outermost if a backend has to split a page into smaller blocks.
_UNSPLIT_BLOCK_TOKENS = (16, 32, 64)
# Other types, such as TurboQuant's, bring a backend of their own.
_PLAIN_KV_TYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
_BLACKWELL = 10


def preferred(config: VllmConfig) -> str | None:
    """With blocks outermost, one DMA copies a page of all layers. None lets vLLM choose.

    The workers' backends are not asked, since importing one here could start a GPU context.
    """
    if not (versions.NAMES_LAYOUTS_BY_AXES and config.device_config.device_type == "cuda"):
        return None
    cache = config.cache_config
    if cache.block_size not in _UNSPLIT_BLOCK_TOKENS or cache.cache_dtype not in _PLAIN_KV_TYPES:
        return None
    if not _has_only_full_attention(config):
        return None
    backend = getattr(config.attention_config.backend, "name", None)
    if backend == "TRITON_ATTN":
        return "BLNHC"
    # AITER, which vLLM picks on AMD, keeps layers outermost.
    if current_platform.is_rocm() or backend not in (None, "FLASH_ATTN", "FLASHINFER"):
        return None
    # On Blackwell the default backend is FlashInfer, which needs heads outside tokens.
    capability = current_platform.get_device_capability()
    return "BLHNC" if capability is not None and capability.major == _BLACKWELL else "BLNHC"


def _has_only_full_attention(config: VllmConfig) -> bool:
    model = config.model_config
    others = (model.is_hybrid, model.is_attention_free, model.is_encoder_decoder, model.use_mla)
    windows = (model.get_sliding_window(), model.attention_chunk_size)
    return not any((*others, *windows, getattr(model, "rswa_window", None)))
