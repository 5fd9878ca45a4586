"""Notices when one worker's weights or adapters change, by whatever code."""

import os
from collections.abc import Callable
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from kvcache_connector import adapters, checksum
from kvcache_connector.engine_core import Wrappers
from kvcache_connector.errors import NotCacheable
from kvcache_connector.fingerprint import Checkpoint
from kvcache_connector.jobs import AdapterFiles
from kvcache_connector.log import warn_once

# A checksum cannot see weights that a kernel keeps in a form of its own, so these count too.
_UPDATES = ("reload_weights", "update_weights", "finish_weight_update", "reset_weights")


class LiveWeights:
    @classmethod
    def of(cls, worker: Any) -> "LiveWeights":
        """It stays with the worker, which can outlive a connector."""
        if not hasattr(worker, "kvcache_weights"):
            worker.kvcache_weights = cls(worker)
        weights: LiveWeights = worker.kvcache_weights
        return weights

    def __init__(self, worker: Any) -> None:
        self.is_updated = False
        """An update has begun since the last `check`."""
        self._worker = worker
        self._adapters: dict[int, set[Checkpoint | None]] = {}
        wrappers = Wrappers()
        for name in _UPDATES:
            if hasattr(worker, name):
                wrappers.before(worker, name, self._note_update)
        for model in self._models():
            if hasattr(model, "load_weights"):
                wrappers.before(model, "load_weights", self._note_update)
        if (manager := getattr(worker.model_runner, "lora_manager", None)) is not None:
            wrappers.around(manager, "_load_adapter", self._load_adapter)
        self._checksum, self._emptied = self._measure()

    def check(self) -> bool:
        """Whether the weights have changed since the last check. It reads all of them."""
        was_updated, self.is_updated = self.is_updated, False
        old_checksum, old_emptied = self._checksum, self._emptied
        self._checksum, self._emptied = self._measure()
        is_repacked = list(map(id, self._emptied)) != list(map(id, old_emptied))
        return was_updated or is_repacked or self._checksum != old_checksum

    def has_only(self, adapter: AdapterFiles) -> bool:
        """Whether vLLM has never read anything but these files for this adapter's number."""
        return self._adapters.get(adapter.number, set()) <= {adapter.checkpoint}

    def _note_update(self) -> None:
        self.is_updated = True

    def _models(self) -> list[Any]:
        runner = self._worker.model_runner
        drafters = (getattr(runner, name, None) for name in ("drafter", "speculator"))
        drafts = (getattr(drafter, "model", None) for drafter in drafters)
        return [self._worker.get_model(), *(d for d in drafts if hasattr(d, "state_dict"))]

    def _measure(self) -> tuple[bytes, list[torch.Tensor]]:
        """Also returns the empty parameters that vLLM leaves each time it repacks weights."""
        states = (model.state_dict(keep_vars=True).values() for model in self._models())
        try:
            tensors = {id(t): t for state in states for t in state if isinstance(t, torch.Tensor)}
            emptied = [tensor for tensor in tensors.values() if tensor.numel() == 0]
            return checksum.of(t for t in tensors.values() if t.numel() > 0), emptied
        except (RuntimeError, TypeError, AttributeError) as error:
            warn_once(f"the weights cannot be read, so each check counts as a change: {error}")
            return os.urandom(32), []

    def _load_adapter(self, load: Callable[[Any], Any], lora_request: LoRARequest) -> Any:
        before = _scan(lora_request)  # None if vLLM has yet to download them.
        adapter = load(lora_request)
        after = _scan(lora_request)
        read = after if before in (None, after) else None
        self._adapters.setdefault(lora_request.lora_int_id, set()).add(read)
        return adapter


def _scan(lora: LoRARequest) -> Checkpoint | None:
    try:
        # Training frameworks pass tensors in a subclass, whose path means nothing.
        return adapters.scan(lora) if type(lora) is LoRARequest else None
    except NotCacheable:
        return None
