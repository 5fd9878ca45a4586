"""vLLM's real engine core, with its KV planning and its scheduler, over workers that are dry."""

import copy
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.serial_utils import run_method

from kvcache_connector.vllm.dry_run import flags, ranks
from kvcache_connector.vllm.dry_run.worker import DryWorker

# The scheduler makes an object for each page, and a dry worker reports room for billions.
_MOST_PAGES = 1024


class DryExecutor(Executor):  # type: ignore[misc]
    """Has every rank's worker in this process."""

    worker_class = DryWorker

    def _init_executor(self) -> None:
        config, self.workers = self.vllm_config, []
        ranks.join(config)
        size = config.parallel_config.world_size
        for rank in range(size):
            # As in vLLM, only the worker of an engine with one rank shares the core's config.
            own = config if size == 1 else copy.deepcopy(config)
            ranks.play(own, rank)
            with set_current_vllm_config(own):
                self.workers.append(self.worker_class(own, rank))

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        answers = []
        for worker in self.workers:
            ranks.play(worker.vllm_config, worker.rank)
            with set_current_vllm_config(worker.vllm_config):
                answers.append(run_method(worker, method, args, kwargs or {}))
        return answers

    def get_kv_connector_handshake_metadata(self) -> list[Any]:
        """Without a handshake, the connector never calls the daemon."""
        return []

    def check_health(self) -> None:
        """There is no other process that could have died."""


class DryEngine(EngineCore):  # type: ignore[misc]
    def __init__(self, config: VllmConfig, executor: type[DryExecutor] = DryExecutor) -> None:
        super().__init__(config, executor, False)

    def _initialize_kv_caches(self, config: VllmConfig) -> Any:
        """After the planning, this drops what the scheduler would start but no verdict needs."""
        kv_cache = super()._initialize_kv_caches(config)
        kv_cache.num_blocks = min(kv_cache.num_blocks, _MOST_PAGES)
        config.kv_transfer_config = flags.own_transfer_config(config)  # Others may open ports.
        config.kv_events_config = config.ec_transfer_config = None
        config.model_config.skip_tokenizer_init = True
        if (media := config.model_config.multimodal_config) is not None:
            media.language_model_only, media.enable_mm_embeds = True, False
        return kv_cache
