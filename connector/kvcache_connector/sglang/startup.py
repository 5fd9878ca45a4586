"""Has the ranks describe what they hold, works out the engine's parts, and joins the daemon."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from sglang.srt import runtime_context as context

from kvcache_connector import _native
from kvcache_connector.client import host
from kvcache_connector.client.digests import digest, summarize
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.log import logger
from kvcache_connector.client.namespaces import RankInfo, build_parts, first_ranks
from kvcache_connector.client.parts import Part, RankGroup
from kvcache_connector.client.settings import FIRST_ATTACH_TIMEOUT_S, Settings
from kvcache_connector.client.transfers import TransferQueue
from kvcache_connector.sglang import pools
from kvcache_connector.sglang.copies import Copies
from kvcache_connector.sglang.engine import Engine, Ranks, check_features, engine_name
from kvcache_connector.sglang.identity import facts, rope, weights
from kvcache_connector.sglang.identity.adapters import Adapters
from kvcache_connector.sglang.identity.keys import KeyFactory
from kvcache_connector.sglang.identity.updates import WeightUpdates
from kvcache_connector.sglang.prompts import Prompts
from kvcache_connector.sglang.rank import Rank

_Value = TypeVar("_Value")
_SECRET_BYTES = 32
_QUICK_PAGE_TOKENS = 16


class EngineParts(NamedTuple):
    parts: list[Part]
    """Those of this rank's host."""
    groups: list[pools.Group]
    """This rank's group of each part."""
    summary: dict[str, str]
    """What went into the namespaces, by name. Only a host's first rank has it."""
    secret: bytes


def start(params: Any, settings: Settings, forward_stream: Any) -> tuple[Rank, dict[str, object]]:
    """Also returns the pools that are cached, by name. Raises NotCacheable."""
    ranks = Ranks(params)
    engine = on_all_ranks(ranks, Engine.find)
    adapters, updates = on_all_ranks(ranks, lambda: _watchers(engine))
    parts, groups, summary, secret = find_parts(engine, params, ranks, settings)

    def connect() -> tuple[Copies, Prompts | None]:
        name = f"{engine_name()} rank {ranks.own}"
        queue = TransferQueue.for_rank(settings, name, groups[0].layout, ranks.own)
        # Otherwise the first copies may come before the connection. A lookup logs a missing daemon.
        with contextlib.suppress(_native.DaemonError):
            queue.wait_for_daemon(FIRST_ATTACH_TIMEOUT_S)
        queue.begin_serving()  # SGLang has captured its graphs.
        copies = Copies(queue, parts, groups, ranks.own, forward_stream)
        if ranks.own != parts[0].host:
            return copies, None
        client = parts[0].new_client(settings.socket, engine_name(), groups[0].pages - 1, summary)
        return copies, Prompts(client, parts, settings.lookup_timeout_ms)

    copies, prompts = on_all_ranks(ranks, connect)
    keys = KeyFactory([part.namespace for part in parts], adapters, updates, secret)
    rank = on_all_ranks(ranks, lambda: Rank(engine, keys, copies, prompts))
    if ranks.own == 0:
        _announce(parts, settings)
    return rank, {group.name: group for group in groups}


def _watchers(engine: Engine) -> tuple[Adapters, WeightUpdates]:
    """They are kept on the scheduler, since SGLang can detach a linker and attach a new one."""
    scheduler = engine.scheduler
    if not hasattr(scheduler, "kvcache_watchers"):
        if hasattr(scheduler, "_request_dispatcher"):
            raise NotCacheable("the weights may have changed before the linker was attached")
        scheduler.kvcache_watchers = Adapters(scheduler), WeightUpdates(engine)
    watchers: tuple[Adapters, WeightUpdates] = scheduler.kvcache_watchers
    return watchers


def _announce(parts: list[Part], settings: Settings) -> None:
    kinds, page = ", ".join(str(part.kind) for part in parts), parts[0].kind.block_tokens
    logger.info("kvcache: caching %s, in blocks of %d tokens; %s", kinds, page, settings)
    if page < _QUICK_PAGE_TOKENS:
        logger.warning("kvcache: such small blocks are slow to copy; set --page-size 64 if you can")


def on_all_ranks(ranks: Ranks, step: Callable[[], _Value]) -> _Value:
    """Raises NotCacheable on every rank if any rank's step fails, since they must act alike."""
    refusal = None
    try:
        value = step()
    except NotCacheable as error:
        refusal = str(error), error.remedy
    except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
        refusal = f"kvcache cannot work with this engine's internals: {error!r}", None
    if first := next(filter(None, ranks.gather(refusal)), None):
        raise NotCacheable(*first)
    return value


def find_parts(engine: Engine, params: Any, ranks: Ranks, settings: Settings) -> EngineParts:
    """Raises NotCacheable."""
    on_all_ranks(ranks, lambda: check_features(params))
    on_all_ranks(ranks, lambda: rope.check(engine.scheduler))
    groups = on_all_ranks(ranks, lambda: pools.groups_of(params, engine.cache))
    held = [RankGroup(own.layout.page_bytes, own.is_replicated and ranks.own > 0) for own in groups]
    layouts, socket = {"layouts": [own.facts for own in groups]}, host.identify(settings.socket)
    infos = ranks.gather(RankInfo(held, layouts, groups[0].layout.numa_node, socket, ranks.own))
    own_host = first_ranks(infos)[socket]

    def identify_host() -> dict[str, Any]:
        if ranks.own != own_host:
            return {}
        model = engine.scheduler.model_config
        return {"weights": weights.identify(model, settings.weights_id), **facts.of_engine(model)}

    own = on_all_ranks(ranks, identify_host)
    answers = ranks.gather((own and digest(own).hex(), os.urandom(_SECRET_BYTES)))
    identity = {"engine": "sglang", "hosts": [hashed for hashed, _ in answers if hashed]}
    kinds = [group.kind for group in groups]
    name = str(context.get_serving().served_model_name)
    everywhere = on_all_ranks(ranks, lambda: build_parts(name, kinds, infos, identity))
    parts = [part for part in everywhere if part.host == own_host]
    shape = {
        "tensor_parallel_size": len(infos),
        "block_size": params.page_size,
        "gpu": groups[0].layout.gpu_name,
        "page_layout": [(info.facts, info.groups) for info in infos],
    }
    summary = summarize([*shape.items(), *facts.for_summary(own)])
    return EngineParts(parts, [groups[part.groups[0]] for part in parts], summary, answers[0][1])
