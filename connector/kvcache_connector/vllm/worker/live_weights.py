"""Notices when one worker's weights or adapters change, whatever code changes them."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.lora.request import LoRARequest

from kvcache_connector.client import checksum
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.fingerprint import Checkpoint
from kvcache_connector.client.jobs import AdapterFiles
from kvcache_connector.client.log import warn_once
from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.vllm.identity import adapters

# A call of any of these counts as a change, since a kernel may keep weights that no checksum sees.
_UPDATES = ("reload_weights", "update_weights", "finish_weight_update", "reset_weights")


class _Snapshot(NamedTuple):
    checksum: bytes
    placeholders: list[torch.Tensor]
    """The empty parameters that vLLM makes anew each time it repacks weights for a kernel."""


class LiveWeights:
    @classmethod
    def of(cls, worker: Any) -> "LiveWeights":
        """The instance is kept on vLLM's worker, which can outlive a connector."""
        if not hasattr(worker, "kvcache_weights"):
            worker.kvcache_weights = cls(worker)
        weights: LiveWeights = worker.kvcache_weights
        return weights

    def __init__(self, worker: Any) -> None:
        self.is_updated = False
        """An update has begun since the last `check`."""
        self._worker = worker
        self._adapters: dict[int, set[Checkpoint | None]] = {}
        wrappers = MethodWrappers()
        for name in _UPDATES:
            if hasattr(worker, name):
                wrappers.before(worker, name, self._note_update)
        for model in self._models():
            if hasattr(model, "load_weights"):
                wrappers.before(model, "load_weights", self._note_update)
        if (manager := getattr(worker.model_runner, "lora_manager", None)) is not None:
            wrappers.around(manager, "_load_adapter", self._load_adapter)
        self._snapshot = self._measure()

    def check(self) -> bool:
        """Whether the weights have changed since the last check. It reads all of them."""
        was_updated, self.is_updated = self.is_updated, False
        old, new = self._snapshot, self._measure()
        self._snapshot = new
        is_repacked = list(map(id, new.placeholders)) != list(map(id, old.placeholders))
        return was_updated or is_repacked or new.checksum != old.checksum

    def was_read_from(self, adapter: AdapterFiles) -> bool:
        """Whether vLLM has never read anything but these files for this adapter's id."""
        return self._adapters.get(adapter.lora_id, set()) <= {adapter.checkpoint}

    def _note_update(self) -> None:
        self.is_updated = True

    def _models(self) -> list[Any]:
        runner = self._worker.model_runner
        drafters = (getattr(runner, name, None) for name in ("drafter", "speculator"))
        drafts = (getattr(drafter, "model", None) for drafter in drafters)
        return [self._worker.get_model(), *(d for d in drafts if hasattr(d, "state_dict"))]

    def _measure(self) -> _Snapshot:
        states = (model.state_dict(keep_vars=True).values() for model in self._models())
        try:
            tensors = {id(t): t for state in states for t in state if isinstance(t, torch.Tensor)}
            empty = [tensor for tensor in tensors.values() if tensor.numel() == 0]
            return _Snapshot(checksum.of(t for t in tensors.values() if t.numel() > 0), empty)
        except (RuntimeError, TypeError, AttributeError) as error:
            warn_once(f"the weights cannot be read, so each check counts as a change: {error}")
            return _Snapshot(os.urandom(32), [])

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
