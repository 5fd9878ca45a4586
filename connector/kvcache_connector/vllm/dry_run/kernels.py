"""Stands in for the few kernel libraries that call the GPU's driver while a model is built."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.platforms import current_platform

# NVML does not tell how many multiprocessors a GPU has, and layers size only scratch space by it.
_MULTIPROCESSORS = 128


@contextlib.contextmanager
def without_driver(config: VllmConfig) -> Iterator[None]:
    get_model_architecture(config.model_config)  # This imports the model's module.
    with contextlib.ExitStack() as patches:
        model = sys.modules.get("vllm.models.deepseek_v41.nvidia.model")
        if hasattr(model, "prepare_ampere_mhc"):  # It only compiles kernels.
            patches.enter_context(mock.patch.object(model, "prepare_ampere_mhc"))
        if current_platform.is_cuda():
            major, minor = current_platform.get_device_capability()
            gpu = SimpleNamespace(major=major, minor=minor, multi_processor_count=_MULTIPROCESSORS)
            patches.enter_context(
                mock.patch.object(torch.cuda, "get_device_properties", return_value=gpu)
            )
        if config.quant_config is not None and current_platform.is_cuda():
            # Humming asks the driver for the GPU's generation, which NVML knows too.
            with contextlib.suppress(ImportError, AttributeError):
                device = importlib.import_module("humming.device").DeviceInfo
                generation = current_platform.get_device_capability().to_int()
                patches.enter_context(mock.patch.object(device, "sm_version", generation))
        yield
