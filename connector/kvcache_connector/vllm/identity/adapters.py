"""Identifies LoRA adapters by content.

vLLM reads an adapter's files when it first needs them, and may read them again later. So their
content identifies the adapter only as long as they have not changed.
"""

from dataclasses import dataclass
from pathlib import Path

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from kvcache_connector.client.digests import digest
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.fingerprint import Checkpoint
from kvcache_connector.client.jobs import AdapterFiles
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.identity import facts, weights


@dataclass(frozen=True)
class Adapter:
    files: AdapterFiles
    digest: bytes
    is_shareable: bool
    """Whether other engines may hit its blocks. Not if this one may have read other files."""


class AdapterRegistry:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._known: dict[int, Adapter] = {}
        self._distrusted: set[int] = set()

    def identify(self, lora: LoRARequest) -> Adapter:
        """Raises NotCacheable. Once an adapter may have been replaced, it always does."""
        lora_id = lora.lora_int_id
        try:
            checkpoint = scan(lora)
        except NotCacheable:
            if lora_id in self._known or lora.load_inplace:
                self._distrusted.add(lora_id)
            raise
        known = self._known.get(lora_id)
        if lora.load_inplace or (known is not None and known.files.checkpoint != checkpoint):
            self._distrusted.add(lora_id)
        self.check_trusted(lora)
        if known is None:
            known = self._known[lora_id] = self._fingerprint(lora, checkpoint)
        return known

    def check_trusted(self, lora: LoRARequest) -> None:
        if lora.lora_int_id in self._distrusted:
            raise NotCacheable(f"the adapter {lora.lora_name!r} was replaced in a running engine")

    def _fingerprint(self, lora: LoRARequest, checkpoint: Checkpoint) -> Adapter:
        started = weights.engine_started_ns(self._config)
        is_shareable = not (engine_config.may_swap_adapters() or checkpoint.changed_since(started))
        identity = {
            "files": checkpoint.digest(weights.memo_folder()).hex(),
            "settings": facts.of_lora(self._config),
            "fused_experts": versions.has_fused_experts(lora),
            "number": None if is_shareable else lora.lora_int_id,
        }
        files = AdapterFiles(lora.lora_int_id, checkpoint)
        return Adapter(files, digest(identity), is_shareable)


def scan(lora: LoRARequest) -> Checkpoint:
    return Checkpoint.scan(_folder(lora.lora_path))


def _folder(location: str) -> Path:
    try:
        local = Path(location).expanduser()
        return local if local.is_absolute() or local.exists() else weights.hub_folder(location)
    except (OSError, RuntimeError) as error:
        raise NotCacheable(f"cannot find the adapter at {location!r}: {error}") from error
