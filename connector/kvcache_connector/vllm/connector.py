"""The hooks that vLLM calls. Each passes the call on to the scheduler's or the worker's side.

vLLM makes one connector in its scheduler, and one in each worker. So at most one side is set, and
neither is while caching is off.
"""

import contextlib
import sys
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvcache_connector.client.affinity import on_all_process_cores
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.log import logger, warn_caching_is_off
from kvcache_connector.client.wrappers import MethodWrappers
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import engine_core, layouts, versions
from kvcache_connector.vllm.identity import weights
from kvcache_connector.vllm.messages import StepJobs, StepReport
from kvcache_connector.vllm.metrics import ConnectorStats, PromMetrics
from kvcache_connector.vllm.scheduler import startup
from kvcache_connector.vllm.scheduler.scheduler import ConnectorScheduler
from kvcache_connector.vllm.settings import Settings
from kvcache_connector.vllm.worker.worker import ConnectorWorker

# A MultiConnector looks up the class that reads a child's stats by the child's name alone.
with contextlib.suppress(ValueError):
    KVConnectorFactory.register_connector(
        "KVCacheConnector", "kvcache_connector", "KVCacheConnector"
    )


class KVCacheConnector(KVConnectorBase_V1, SupportsHMA):
    """Stores KV blocks in a kvcache daemon, and loads those that vLLM's own cache lacks."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._scheduler: ConnectorScheduler | None = None
        self._worker: ConnectorWorker | None = None
        self._refusal = NotCacheable("vLLM did not register its KV cache with the connector")
        self._wrappers = MethodWrappers()
        self._has_started = False
        self._exception_before_step: BaseException | None = None
        self._forward_has_ended = False

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """vLLM may then poll between steps, and so hear of a load one step sooner."""
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """Loads restore whole pages as vLLM wrote them, which some of its fast paths need."""
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Asks for the layout that copies fastest, unless the engine will serve uncached."""
        # vLLM stops if its connectors ask for different layouts, and this one can copy any.
        if engine_core.is_asked_by_multi_connector():
            return None
        given = vllm_config.kv_transfer_config.kv_connector_extra_config
        with contextlib.suppress(NotCacheable), engine_core.refusing_changed_internals():
            engine_config.check_supported(vllm_config)
            weights.check_can_identify(vllm_config, given.get("weights_id"))
            return layouts.preferred(vllm_config)
        return None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, vllm_config: VllmConfig, *labels: Any) -> PromMetrics:
        return PromMetrics(vllm_config, *labels)

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        if self._scheduler is not None:
            counts = self._scheduler.stats.take()
            return ConnectorStats(counts) if counts else None
        return ConnectorStats() if versions.NEEDS_WORKER_STATS else None

    def shutdown(self) -> None:
        # Copies in progress keep their tensors and their pool until they end.
        self._scheduler = self._worker = None
        self._wrappers.remove()

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        try:
            with engine_core.refusing_changed_internals(), on_all_process_cores():
                engine_config.check_supported(config)
                self._worker = ConnectorWorker(
                    config, self._settings, kv_caches, self._kv_cache_config
                )
        except NotCacheable as reason:
            # A new error, since the traceback of this one would keep the tensors alive.
            self._refusal = NotCacheable(str(reason), reason.remedy)

    def worker_side(self) -> ConnectorWorker:
        """Gives the scheduler's RPCs this worker. Raises NotCacheable if caching is off."""
        if self._worker is None:
            raise self._refusal
        return self._worker

    def bind_connector_metadata(self, connector_metadata: StepJobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._exception_before_step, self._forward_has_ended = sys.exc_info()[1], False
        if self._worker is not None:
            self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started already: vLLM may call this only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Whole pages are loaded before their request runs."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Whole pages are stored after the step."""

    def finish_forward(self) -> None:
        self._forward_has_ended = True

    def wait_for_save(self) -> None:
        # vLLM also calls this while a failed forward pass unwinds. The engine then dies, but its
        # half-written pages would live on in the daemon.
        if self._worker is None:
            return
        if sys.exc_info()[1] in (None, self._exception_before_step):
            self._worker.start_stores()
        else:
            self._worker.note_failed_forward()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        if self._worker is None:
            return None, None
        # With speculation, vLLM calls `wait_for_save` late, or on an early pipeline stage never.
        # So stores start here, unless a draft model has yet to write or the forward pass failed.
        may_be_unwritten = versions.POLLS_FOR_TRANSFERS and not self._forward_has_ended
        if not (self._worker.writes_drafts or may_be_unwritten):
            self.wait_for_save()
        return None, self._worker.take_loaded_requests()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loaded = self.get_finished(finished_req_ids)[1] or set()
        failed = self._worker.take_failed_requests(loaded) if self._worker else set()
        return versions.transfer_results(loaded, failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_pages() if self._worker else set()

    def build_connector_worker_meta(self) -> StepReport | None:
        return self._worker.take_report() if self._worker else None

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: Any) -> None:
        """vLLM calls this once the workers are ready. Any `metadata` is another connector's."""
        self._start_scheduler_side()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        self._start_scheduler_side()

    def on_new_request(self, request: Request) -> None:
        if self._scheduler is not None:
            self._scheduler.add_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._scheduler is None:
            return 0, False
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        if self._scheduler is not None:
            self._scheduler.pages_allocated(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[Any, int]:
        if self._scheduler is None:
            return {}
        return versions.hit_sources(self._scheduler.tiers_of_load(request, num_external_tokens))

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepJobs:
        if self._scheduler is None:
            return StepJobs()
        return self._scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta
        if self._scheduler is not None and report is not None:
            self._scheduler.workers_reported(report)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        outcome = self._scheduler.finish_request(request, block_ids) if self._scheduler else None
        params = request.kv_transfer_params
        if outcome is None or not (isinstance(params, dict) and params.get("kvcache_report")):
            return False, None
        if versions.OLD_INTERFACE and self._scheduler and self._scheduler.has_other_connectors:
            return False, None  # vLLM 0.19 stops if two connectors add to a reply.
        return False, {"kvcache_report": outcome.for_reply(is_salted=bool(request.cache_salt))}

    def take_events(self) -> list[Any]:
        events = self._scheduler and self._scheduler.events
        return events.take() if events else []

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_work()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.will_free_pages()

    def reset_cache(self) -> bool:
        if self._scheduler is not None:
            self._scheduler.reset()
        return True

    def _start_scheduler_side(self) -> None:
        if self._has_started:  # vLLM repeats the handshake when it restores a checkpoint.
            return
        config, settings, self._has_started = self._vllm_config, self._settings, True
        try:
            with engine_core.refusing_changed_internals(), on_all_process_cores():
                core = engine_core.find()
                engine = startup.find_parts(config, settings, core)
                has_others = core.scheduler.connector is not self
                side = ConnectorScheduler(config, settings, engine, core, has_others)
                side.attach(self._wrappers)
                self._scheduler = side
        except NotCacheable as reason:
            self._wrappers.remove()
            warn_caching_is_off(reason)
            return
        logger.info("kvcache: %s", settings)
        for kind, space, _, _, host in engine.parts:
            size = sum(space.shard_bytes)
            amount = f"{size // space.block_tokens} bytes per token"
            amount = f"{size} bytes each" if kind.is_recurrent else amount
            amount += f" on the host of rank {host}" if engine.spans_hosts else ""
            logger.info("kvcache: %s in namespace %s, %s", kind, space.digest.hex()[:12], amount)
