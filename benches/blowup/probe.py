"""Runs inside vLLM, and logs where each request's KV came from.

The OpenAI API gives only the sum of HBM hits and loads. This changes no scheduling decision.
"""

import json
import os
from pathlib import Path
from typing import Any

FILE_VARIABLE = "KVCACHE_BENCH_PROBE"


def scheduler(**arguments: Any) -> Any:
    """For `--scheduler-cls`: the scheduler that vLLM would have chosen, with logging added."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    runs_ahead = arguments["vllm_config"].scheduler_config.async_scheduling
    built = (AsyncScheduler if runs_ahead else Scheduler)(**arguments)
    tiers = _observe_tiers(built.connector)
    log = Path(os.environ[FILE_VARIABLE]).open("a", buffering=1)  # noqa: SIM115
    update = built.update_from_output

    def update_and_log(*step: Any) -> Any:
        by_client = update(*step)
        for output in (output for outputs in by_client.values() for output in outputs.outputs):
            if (prefill := getattr(output, "prefill_stats", None)) is None:
                continue
            loaded = tiers.pop(output.request_id, {})
            if sum(loaded.values()) != prefill.num_external_cached_tokens:
                loaded = {"external_unspecified": prefill.num_external_cached_tokens}
            tokens = {
                "computed": prefill.num_computed_tokens,
                "hbm": prefill.num_local_cached_tokens,
                "loaded": loaded,
            }
            log.write(json.dumps([output.request_id, tokens]) + "\n")
        return by_client

    built.update_from_output = update_and_log
    return built


def _observe_tiers(connector: Any) -> dict[str, dict[str, int]]:
    tiers: dict[str, dict[str, int]] = {}
    if (split := getattr(connector, "get_external_cache_hit_sources", None)) is None:
        return tiers

    def split_and_note(request: Any, tokens: int) -> Any:
        sources = split(request, tokens)
        tiers[request.request_id] = {source.value: count for source, count in sources.items()}
        return sources

    connector.get_external_cache_hit_sources = split_and_note
    return tiers
