"""The time that reloading a 4k-token prompt adds to a hit in vLLM's own cache."""

import random
from collections.abc import Iterator, Mapping

from tqdm import tqdm

from benches.common import stats
from benches.common.arms import Arm
from benches.common.errors import BenchError
from benches.common.report import Figure
from benches.common.sampling import Sample, Samples, alternate, wait_for_quiet
from benches.serving.contiguous_copy import ContiguousCopy
from harness import small_models
from harness.daemon import Daemon
from harness.engine import Completion, Engine

ARMS = ("kvcache", "lmcache", "mooncake", "none")
SAMPLES = 40
LIGHT_SHAPE = small_models.Shape(layers=30, heads=3, context=8192, hidden=192)
"""It has SmolLM2's KV, and a much shorter forward pass, whose noise hides less of a reload."""

# The prompt is a whole number of blocks in every system, plus the last token, which vLLM always
# computes.
_CACHED_TOKENS = 4096
_PROMPT = random.Random(0).choices(range(1, small_models.VOCABULARY), k=_CACHED_TOKENS + 1)
_STORE_ATTEMPTS = 5

_LOCAL = "local_cache_hit"
_EXTERNAL = "external_kv_transfer"


def run(arms: Mapping[str, Arm], rounds: int) -> Samples:
    processes = [process for arm in arms.values() for process in arm.processes]
    for name, arm in tqdm(arms.items(), desc="reload: computing the prompt", unit="arm"):
        _prime(name, arm)

    daemon = arms["kvcache"].backend.server if "kvcache" in arms else None
    copy = ContiguousCopy(daemon, _prompt_bytes(daemon)) if isinstance(daemon, Daemon) else None

    def measure(name: str, index: int) -> Sample:
        wait_for_quiet(processes)
        # The copy comes while every engine is idle, so that it has all the cores.
        copied = {"copy_ms": copy.seconds() * 1e3} if copy and name == "kvcache" else {}
        return copied | _measure(name, arms[name], reload_first=index // len(arms) % 2 == 0)

    return alternate("reload", list(arms), rounds, measure)


def figures(samples: Samples) -> Iterator[Figure]:
    added = {}
    for name, arm in samples.items():
        yield Figure(f"{name}: engine-cache hit", stats.median(arm["hit_ms"]), "ms")
        if "reload_ms" in arm:
            added[name] = [r - h for r, h in zip(arm["reload_ms"], arm["hit_ms"], strict=True)]
            yield Figure(f"{name}: reload", stats.median(arm["reload_ms"]), "ms")
            yield Figure(f"{name}: added by a reload", stats.median(added[name]), "ms")
    if copies := samples.get("kvcache", {}).get("copy_ms"):
        yield Figure("one contiguous copy", stats.median(copies), "ms")
        beyond = stats.paired_difference(added["kvcache"], copies)
        yield Figure("added time, kvcache - one copy", beyond, "ms", at_most=5)
    if {"kvcache", "lmcache"} <= added.keys():
        ratio = stats.ratio_of_medians(added["kvcache"], added["lmcache"])
        yield Figure("added time, kvcache / lmcache", ratio, "x", at_most=0.15)
    if {"kvcache", "mooncake"} <= added.keys():
        gap = stats.paired_difference(added["kvcache"], added["mooncake"])
        yield Figure("added time, kvcache - mooncake", gap, "ms", at_most=5)


def _prompt_bytes(daemon: Daemon) -> int:
    (model,) = daemon.status()["models"]
    return int(model["bytes_per_token"]) * _CACHED_TOKENS


def _prime(name: str, arm: Arm) -> None:
    """Compute the prompt, and repeat until the connector's asynchronous store has all of it."""
    arm.engine.complete(_PROMPT, 1)
    if arm.backend.connector is None:
        return
    for _ in range(_STORE_ATTEMPTS):
        wait_for_quiet(arm.processes)
        arm.engine.reset_prefix_cache()
        if arm.engine.complete(_PROMPT, 1).cached_tokens == _CACHED_TOKENS:
            return
    raise BenchError(f"{name} never reloaded the whole prompt; see {arm.engine.log}")


def _measure(name: str, arm: Arm, reload_first: bool) -> Sample:
    engine = arm.engine
    engine.complete(_PROMPT, 1)  # Wakes the engine, so that neither timed request pays for that.
    if arm.backend.connector is None:
        # This arm's hit is the baseline. A connector that slowed vLLM's own hits would otherwise
        # seem to add less to a reload.
        return {"hit_ms": _hit(name, engine, _LOCAL).ttft * 1e3}
    order = (_EXTERNAL, _LOCAL) if reload_first else (_LOCAL, _EXTERNAL)
    results = {source: _hit(name, engine, source) for source in order}
    if results[_EXTERNAL].token_ids != results[_LOCAL].token_ids:
        raise BenchError(f"{name}: the reload and the engine-cache hit gave different tokens")
    return {"hit_ms": results[_LOCAL].ttft * 1e3, "reload_ms": results[_EXTERNAL].ttft * 1e3}


def _hit(name: str, engine: Engine, source: str) -> Completion:
    """Send the prompt, and check that all of it came from `source`."""
    if source == _EXTERNAL:
        engine.reset_prefix_cache()
    before = engine.metric("vllm:prompt_tokens_by_source", source=source)
    completion = engine.complete(_PROMPT, 1)
    supplied = engine.metric("vllm:prompt_tokens_by_source", source=source) - before
    if not supplied == completion.cached_tokens == _CACHED_TOKENS:
        raise BenchError(
            f"{name}: expected {_CACHED_TOKENS} tokens from {source}, got {supplied:.0f} "
            f"of {completion.cached_tokens} cached; see {engine.log}"
        )
    return completion
