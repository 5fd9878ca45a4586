"""Asks the workers what they hold, and works out the engine's parts from their answers."""

from typing import Any, NamedTuple, TypeVar

from vllm.config import VllmConfig

from kvcache_connector.client import host
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.namespaces import build_parts, first_ranks
from kvcache_connector.client.parts import Part
from kvcache_connector.vllm.compat import cache_kinds
from kvcache_connector.vllm.identity import facts, namespace, summary
from kvcache_connector.vllm.messages import Refusal
from kvcache_connector.vllm.settings import Settings
from kvcache_connector.vllm.worker import rpc

_Answer = TypeVar("_Answer")


class EngineParts(NamedTuple):
    parts: list[Part]
    own_host: int | None
    """The host on which the scheduler runs. None if that has no rank."""
    summary: dict[str, str]
    """What went into the namespaces, by name."""
    gpu: str | None = None
    """The name of the first rank's GPU."""

    @property
    def spans_hosts(self) -> bool:
        return any(part.host != self.own_host for part in self.parts)


def find_parts(config: VllmConfig, settings: Settings, core: Any) -> EngineParts:
    """`core` is vLLM's `EngineCore`. Raises NotCacheable."""
    ask = core.model_executor.collective_rpc
    ranks = sorted(_unless_refused(ask(rpc.describe)), key=lambda info: info.rank)
    kinds = cache_kinds.of_groups(config, core.scheduler.kv_cache_manager)
    hosts = first_ranks(ranks)
    own_host = hosts.get(host.identify(settings.socket))
    if list(hosts.values()) == [own_host]:
        identity = namespace.of_this_host(config, settings.weights_id)
        weights, engine = identity["weights"], identity["engine"]
    else:
        answers = ask(rpc.identify_host, args=(list(hosts.values()),))
        identity = {"hosts": sorted(filter(None, _unless_refused(answers)))}
        each = [own.weights for own in identity["hosts"]]
        weights = each[0] if each.count(each[0]) == len(each) else each
        engine = facts.of_engine(config)
    parts = build_parts(str(config.model_config.served_model_name), kinds, ranks, identity)
    named = summary.of_engine(config, weights, engine, ranks, parts)
    found = EngineParts(parts, own_host, named, ranks[0].facts["gpu"])
    if found.spans_hosts:
        elsewhere = [part for part in parts if part.host != own_host]
        ask(rpc.prepare_lookups, args=(elsewhere, found.summary))
    return found


def _unless_refused(answers: list[_Answer | Refusal]) -> list[_Answer]:
    accepted = []
    for answer in answers:
        if isinstance(answer, Refusal):
            raise NotCacheable(*answer)
        accepted.append(answer)
    return accepted
