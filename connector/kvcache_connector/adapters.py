"""Identifies LoRA adapters by content.

vLLM reads an adapter's files at a moment of its own choosing, and may read them again. Their
content stands for the adapter only as long as they cannot have changed in between.
"""

from dataclasses import dataclass
from pathlib import Path

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from kvcache_connector import namespace, vllm_facts, vllm_versions
from kvcache_connector.errors import NotCacheable
from kvcache_connector.fingerprint import Checkpoint
from kvcache_connector.jobs import AdapterFiles


@dataclass(frozen=True)
class Adapter:
    files: AdapterFiles
    digest: bytes
    shareable: bool
    """False if the engine may hold other weights than these files have."""


class Adapters:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._known: dict[int, Adapter] = {}
        self._distrusted: set[int] = set()

    def identify(self, lora: LoRARequest) -> Adapter:
        """Raises NotCacheable, now and from now on, once the adapter may have been replaced."""
        number = lora.lora_int_id
        try:
            checkpoint = scan(lora)
        except NotCacheable:
            if number in self._known or lora.load_inplace:
                self._distrusted.add(number)
            raise
        known = self._known.get(number)
        if lora.load_inplace or (known is not None and known.files.checkpoint != checkpoint):
            self._distrusted.add(number)
        self.check_trusted(lora)
        if known is None:
            known = self._known[number] = self._fingerprint(lora, checkpoint)
        return known

    def check_trusted(self, lora: LoRARequest) -> None:
        if lora.lora_int_id in self._distrusted:
            raise NotCacheable(f"the adapter {lora.lora_name!r} was replaced in a running engine")

    def _fingerprint(self, lora: LoRARequest, checkpoint: Checkpoint) -> Adapter:
        started = vllm_facts.started_ns(self._config)
        shareable = not (vllm_facts.may_swap_adapters() or checkpoint.changed_since(started))
        facts = {
            "files": checkpoint.digest(vllm_facts.memo_folder()).hex(),
            "settings": vllm_facts.lora_facts(self._config),
            "fused_experts": vllm_versions.has_fused_experts(lora),
            "number": None if shareable else lora.lora_int_id,
        }
        files = AdapterFiles(lora.lora_int_id, checkpoint)
        return Adapter(files, namespace.digest(facts), shareable)


def scan(lora: LoRARequest) -> Checkpoint:
    return Checkpoint.scan(_folder(lora.lora_path))


def _folder(location: str) -> Path:
    try:
        local = Path(location).expanduser()
        return local if local.is_absolute() or local.exists() else vllm_facts.hub_folder(location)
    except (OSError, RuntimeError) as error:
        raise NotCacheable(f"cannot find the adapter at {location!r}: {error}") from error
