"""What a connector costs when no prompt repeats, so that every store is wasted."""

import random
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from benches.common import stats
from benches.common.arms import Arm, random_prompt
from benches.common.errors import BenchError
from benches.common.report import Figure
from benches.common.sampling import Sample, Samples, alternate, wait_for_quiet
from harness.daemon import Daemon
from harness.engine import Completion

# LMCache and Mooncake run only on request, since each further arm puts more time between the two
# samples that are compared.
ARMS = ("kvcache", "none")
# Many short rounds are better than a few long ones: a stall of the host spoils one round, which the
# median ignores. These rounds have 500 prompts, enough for the 99th percentile of the time to first
# token.
SAMPLES = 167

_PROMPTS = 3
# This is just over a whole number of blocks in every system, so nearly all computed KV is stored.
_PROMPT_TOKENS = 257
# Decoding goes on while the prompts are stored, which keeps the copies in the timed region.
_OUTPUT_TOKENS = 4
_TTFTS = [f"ttft_ms_{index}" for index in range(_PROMPTS)]


def run(arms: Mapping[str, Arm], rounds: int) -> Samples:
    processes = [process for arm in arms.values() for process in arm.processes]
    with ThreadPoolExecutor(_PROMPTS) as clients:

        def measure(name: str, index: int) -> Sample:
            rng = random.Random(f"throughput {index}")
            prompts = [random_prompt(rng, _PROMPT_TOKENS) for _ in range(_PROMPTS)]
            arm = arms[name]
            wait_for_quiet(processes)
            stored = _stored_bytes(arm)
            # This request wakes the engine. It is too short to fill a block, so it stores nothing.
            arm.engine.complete(random_prompt(rng, 8), 1)
            seconds, completions = _serve(name, arm, clients, prompts)
            sample = {"tokens_per_s": _PROMPTS * (_PROMPT_TOKENS + _OUTPUT_TOKENS) / seconds}
            sample |= {name: c.ttft * 1e3 for name, c in zip(_TTFTS, completions, strict=True)}
            if stored is not None:
                sample["stored_bytes"] = (_stored_bytes(arm) or 0) - stored
                if not sample["stored_bytes"]:
                    raise BenchError(f"{name} stored nothing, so the sample shows no cost")
            return sample

        return alternate("throughput", list(arms), rounds, measure)


def figures(samples: Samples) -> Iterator[Figure]:
    rates = {name: arm["tokens_per_s"] for name, arm in samples.items()}
    for name, rate in rates.items():
        yield Figure(f"{name}: prompt and output", stats.median(rate), "tokens/s")
    for name, rate in rates.items():
        if name != "none" and "none" in rates:
            ratio = stats.paired_ratio(rate, rates["none"])
            yield Figure(f"{name} / none", ratio, "x", at_least=0.98 if name == "kvcache" else None)
            if _TTFTS[0] in samples[name]:
                yield _slowest_first_tokens(name, samples)


def _slowest_first_tokens(name: str, samples: Samples) -> Figure:
    own, plain = (
        list(zip(*(samples[arm][ttft] for ttft in _TTFTS), strict=True)) for arm in (name, "none")
    )
    ratio = stats.ratio_of_percentiles(own, plain, 99)
    target = 1.05 if name == "kvcache" else None
    return Figure(f"{name} / none: p99 first token", ratio, "x", at_most=target)


def _serve(
    name: str, arm: Arm, clients: ThreadPoolExecutor, prompts: list[list[int]]
) -> tuple[float, list[Completion]]:
    """Seconds to complete all of `prompts`, sent at once, and their completions."""

    def complete(prompt: list[int]) -> Completion:
        return arm.engine.complete(prompt, _OUTPUT_TOKENS, ignore_eos=True)

    start = time.perf_counter()
    completions = list(clients.map(complete, prompts))
    seconds = time.perf_counter() - start
    if any(c.cached_tokens or len(c.token_ids) != _OUTPUT_TOKENS for c in completions):
        raise BenchError(f"{name}: a fresh prompt hit a cache or was cut short")
    return seconds, completions


def _stored_bytes(arm: Arm) -> int | None:
    server = arm.backend.server
    return int(server.status()["stored_bytes"]) if isinstance(server, Daemon) else None
