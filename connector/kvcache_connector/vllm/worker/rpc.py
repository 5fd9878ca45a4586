"""What the scheduler's side asks of every worker between steps, through vLLM's `collective_rpc`.

Each function runs in a worker's process, after any step that is in flight.
"""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvcache_connector.client.affinity import on_all_process_cores
from kvcache_connector.client.digests import digest
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.namespaces import RankInfo
from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.compat.engine_core import refusing_changed_internals
from kvcache_connector.vllm.identity import namespace
from kvcache_connector.vllm.messages import HostIdentity, Refusal, StepJobs
from kvcache_connector.vllm.worker.live_weights import LiveWeights
from kvcache_connector.vllm.worker.worker import ConnectorWorker


def describe(worker: Any) -> RankInfo | Refusal:
    try:
        with refusing_changed_internals():
            return _own_side(worker).describe()
    except NotCacheable as reason:
        return Refusal(str(reason), reason.remedy)


def identify_host(worker: Any, ranks: Sequence[int]) -> HostIdentity | Refusal | None:
    """Each of `ranks` identifies its own host's weights and settings."""
    side = _own_side(worker)
    if side.rank not in ranks:
        return None
    try:
        with refusing_changed_internals(), on_all_process_cores():
            identity = namespace.of_this_host(side.config, side.settings.weights_id)
    except NotCacheable as reason:
        return Refusal(f"on the host of rank {side.rank}, {reason}", reason.remedy)
    return HostIdentity(side.rank, identity["weights"], digest(identity["engine"]).hex())


def prepare_lookups(worker: Any, parts: Sequence[Part], summary: dict[str, str]) -> None:
    with on_all_process_cores():
        _own_side(worker).relay.prepare(parts, summary)


def have_weights_changed(worker: Any) -> bool:
    return _own_side(worker).check_weights()


def finish_copies(worker: Any, jobs: StepJobs) -> bool:
    return _own_side(worker).finish_copies(jobs)


def forget_bad_pages(worker: Any) -> None:
    """A reset has undone the failed loads, and other requests may get their pages next."""
    _own_side(worker).take_bad_pages()


def _own_side(worker: Any) -> ConnectorWorker:
    connectors = [get_kv_transfer_group()]
    while not hasattr(connector := connectors.pop(), "worker_side"):
        connectors += getattr(connector, "_connectors", ())  # The children of a MultiConnector.
    side: ConnectorWorker = connector.worker_side()
    # An executor of one process passes a wrapper of the worker.
    side.weights = LiveWeights.of(getattr(worker, "worker", worker))
    return side
