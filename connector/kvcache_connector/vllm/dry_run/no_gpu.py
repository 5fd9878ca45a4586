"""Keeps a dry run off the GPUs, while vLLM still learns their kind from NVML or AMD SMI."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

# The drivers of NVIDIA and AMD find no GPU if these are empty, and so cannot make a context.
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def hide_gpus() -> None:
    """Call it before vLLM is imported."""
    # vLLM turns Triton off if it finds no GPU, unless it sees that they are hidden.
    with mock.patch.dict(os.environ, dict.fromkeys((*_VISIBLE_GPUS, "HIP_VISIBLE_DEVICES"), "")):
        importlib.import_module("vllm.triton_utils")
    # This leaves `os.environ` alone, where vLLM reads which GPUs the user has chosen.
    for name in _VISIBLE_GPUS:
        os.putenv(name, "")


@contextlib.contextmanager
def on_meta_device() -> Iterator[None]:
    """New tensors have a shape but no memory, even those that are meant for a GPU."""
    with (
        torch.device("meta"),
        _MetaInPlaceOfGpu(),
        mock.patch.multiple(torch.cuda, Stream=_Idle, Event=_Idle, current_device=lambda: 0),
        mock.patch.object(torch.accelerator, "current_device_index", return_value=0),
    ):
        yield


class _Idle:
    """A stream or an event, which a layer makes for its forward pass."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass


class _MetaInPlaceOfGpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if function is torch.Tensor.to:
            args = ["meta" if _is_gpu(arg) else arg for arg in args]
        return function(*args, **kwargs)


def _is_gpu(device: Any) -> bool:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return is_named or type(device) is int
