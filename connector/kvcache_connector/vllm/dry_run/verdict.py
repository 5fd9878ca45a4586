"""Puts a dry engine through the connector's own checks, and says what came of it."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

from vllm.platforms import current_platform

from kvcache_connector.client import hub
from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.parts import hit_unit
from kvcache_connector.vllm import engine_config, entry
from kvcache_connector.vllm.compat import cache_kinds, engine_core, kv_groups
from kvcache_connector.vllm.dry_run import flags
from kvcache_connector.vllm.dry_run.engine import DryEngine
from kvcache_connector.vllm.identity import weights
from kvcache_connector.vllm.settings import Settings

_REASON_CHARACTERS = 600


class Verdict(NamedTuple):
    """The fields of a finding of `kvcache doctor`."""

    level: Literal["ok", "warning", "failure"]
    detail: str
    remedy: str | None = None


def of(arguments: Sequence[str]) -> Verdict:
    """`arguments` are those of `vllm serve`."""
    if not current_platform.device_type:
        detail = "was not checked: vLLM finds no device, and its choice of caches depends on that"
        return Verdict("warning", detail, "run this on a host with the GPU, which may be in use")
    # The engine will have downloaded a model from the hub by the time that the connector looks.
    try:
        with mock.patch.object(hub, "folder", return_value=Path()):
            return _check(arguments)
    except NotCacheable as reason:
        remedy = reason.remedy or "no flag is known to change that; vLLM serves it without kvcache"
        return Verdict("failure", f"would be served uncached: {reason}", remedy)


def _check(arguments: Sequence[str]) -> Verdict:
    if (refusal := entry.refusal()) is not None:
        raise NotCacheable(refusal)
    try:
        config = flags.make_config(arguments)
        settings = Settings.parse(flags.own_transfer_config(config).kv_connector_extra_config)
    except Exception as error:  # noqa: BLE001
        return _refused_by_vllm(error)
    with engine_core.refusing_changed_internals():
        engine_config.check_supported(config)
        weights.check_can_identify(config, settings.weights_id)
    try:
        engine = DryEngine(config)
    except (ValueError, NotImplementedError) as error:
        return _refused_by_vllm(error)
    except Exception as error:  # noqa: BLE001
        return Verdict(
            "warning",
            "has settings and weights that kvcache accepts, but its kinds of cache were not "
            f"checked, since it could not be built without a device: {_reason(error)}",
            "start vLLM, whose log says whether kvcache caches it",
        )
    with engine_core.refusing_changed_internals():
        for worker in engine.model_executor.workers:
            engine_config.check_supported(worker.vllm_config)  # It also looks at the layers.
            kv_groups.read(worker.kv_cache)
        return _cached(cache_kinds.of_groups(config, engine.scheduler.kv_cache_manager))


def _cached(kinds: Sequence[Any]) -> Verdict:
    stored = [kind for kind in kinds if kind is not None]
    names = ", ".join(dict.fromkeys(map(str, stored)))
    rebuilt = "; vLLM rebuilds its other caches after a hit" if None in kinds else ""
    unit = hit_unit(stored)
    detail = f"will be cached ({names}{rebuilt}), and hits are rounded down to {unit} tokens"
    return Verdict("ok", detail)


def _refused_by_vllm(error: Exception) -> Verdict:
    remedy = "correct the model's name or the flags after `--`, as for `vllm serve`"
    return Verdict("failure", f"would stop vLLM: {_reason(error)}", remedy)


def _reason(error: Exception) -> str:
    traceback.print_exception(error)
    # The text of pydantic's error is mostly a dump of the input.
    problems = error.errors() if hasattr(error, "errors") else []
    text = "; ".join(" ".join(map(str, (*found["loc"], found["msg"]))) for found in problems)
    return " ".join((text or str(error) or repr(error)).split())[:_REASON_CHARACTERS]
