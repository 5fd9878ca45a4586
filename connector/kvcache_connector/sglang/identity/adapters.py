"""Identifies LoRA adapters by content.

SGLang ends a request's `extra_key` with its adapter's id. That id is random, or is made from the
adapter's name and path, so keys have the digest of the adapter's files in its place.
"""

from collections.abc import Callable
from typing import Any

from kvcache_connector.client.digests import digest
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.fingerprint import Checkpoint
from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.sglang import engine
from kvcache_connector.sglang.identity import facts, weights

_ID_CHARACTERS = 32


class Adapters:
    """Make it while the scheduler starts. Its wrappers stay, even while no linker is attached."""

    def __init__(self, scheduler: Any) -> None:
        self._digests: dict[str, bytes] = {}
        self._refusals: dict[str, str] = {}
        """Why an id's requests are not cached. That lasts, since SGLang may keep their KV."""
        wrappers = MethodWrappers()
        wrappers.around(scheduler, "_prefetch_kvcache", self._note_request)
        if (manager := getattr(scheduler.tp_worker.model_runner, "lora_manager", None)) is None:
            return
        for adapter in manager.lora_refs.values():
            self._identify(adapter, weights.unchanged_files)
        wrappers.around(manager, "load_lora_weights", self._load)
        wrappers.around(manager, "load_lora_weights_from_tensors", self._load_tensors)

    def split(self, extra_key: str) -> tuple[str, bytes | None]:
        """The caller's own part of that key, and the adapter's digest. Raises NotCacheable."""
        suffix = extra_key[-_ID_CHARACTERS:]
        if suffix in self._refusals:
            raise NotCacheable(self._refusals[suffix])
        if suffix in self._digests:
            return extra_key[:-_ID_CHARACTERS], self._digests[suffix]
        return extra_key, None

    def _note_request(
        self, queue: Callable[..., Any], request: Any, *args: Any, **more: Any
    ) -> Any:
        # SGLang's own cache cannot tell an adapter's id from an extra_key that imitates it.
        suffix = (request.extra_key or "")[-_ID_CHARACTERS:]
        if (request.lora_id or None) != (suffix if suffix in self._digests else None):
            self._refusals.setdefault(suffix, "its extra_key does not tell which adapter it uses")
        return queue(request, *args, **more)

    def _load(self, load: Callable[[Any], None], adapter: Any) -> None:
        try:
            before = weights.files_at(adapter.lora_path)
        except NotCacheable:
            before = None  # SGLang has yet to download them.
        load(adapter)

        def files_read(location: str) -> Checkpoint:
            if (after := weights.files_at(location)) != (before or after):
                raise NotCacheable("its files changed while SGLang read them")
            return after

        self._identify(adapter, files_read)

    def _load_tensors(
        self, load: Callable[..., None], adapter: Any, *args: Any, **more: Any
    ) -> None:
        self._refuse(adapter, "it was loaded from tensors")
        load(adapter, *args, **more)

    def _identify(self, adapter: Any, find: Callable[[str], Checkpoint]) -> None:
        try:
            files = find(adapter.lora_path).digest(engine.memo_folder())
            own = digest([files.hex(), facts.of_lora()])
            if self._digests.setdefault(adapter.lora_id, own) != own:
                raise NotCacheable("it was replaced in a running engine")
        except NotCacheable as error:
            self._refuse(adapter, str(error))

    def _refuse(self, adapter: Any, reason: str) -> None:
        self._refusals[adapter.lora_id] = f"the adapter {adapter.lora_name!r} is unknown: {reason}"
