"""Whether vLLM's own cache and a pool of the same size add up, on a real engine.

Prompts come in a cycle that fits in neither cache alone, each as soon as the last is answered.
"""

import argparse
import math
import random
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from benches.common import host, report, stats
from benches.common.errors import BenchError
from harness import small_models
from harness.daemon import Daemon, connector_config
from harness.engine import Completion, Engine, EngineError
from harness.process import ProcessError

_BLOCK_TOKENS = 128
_PROMPT_TOKENS = 16 * _BLOCK_TOKENS
_SHAPE = small_models.Shape(layers=2, heads=2, context=2 * _PROMPT_TOKENS, hidden=128)
_CYCLE_IN_CACHES = 1.6
_SOURCES = {"vLLM's own cache": "local_cache_hit", "kvcache": "external_kv_transfer"}


def run(folder: Path, prompts: int, passes: int) -> list[report.Figure]:
    """The first pass fills the caches, and is not counted."""
    pages = round(prompts * _PROMPT_TOKENS / _CYCLE_IN_CACHES / _BLOCK_TOKENS)
    size = pages * _BLOCK_TOKENS * _SHAPE.kv_bytes_per_token
    model, socket = small_models.write(folder / "model", _SHAPE), folder / "s"
    rng, vocabulary = random.Random(0), range(1, small_models.VOCABULARY)
    cycle = [rng.choices(vocabulary, k=_PROMPT_TOKENS + 1) for _ in range(prompts)]
    args = ["--dtype=float32", f"--kv-cache-memory-bytes={size}", f"--block-size={_BLOCK_TOKENS}"]
    connector, env = connector_config(socket), {"OMP_NUM_THREADS": "1"}
    with (
        Daemon(socket, f"{size}B", folder / "daemon.log"),
        Engine(str(model), folder / "vllm.log", args=args, connector=connector, env=env) as engine,
    ):

        def send_all() -> list[Completion]:
            return [engine.complete(prompt, 2, logprobs=0, ignore_eos=True) for prompt in cycle]

        def supplied() -> list[float]:
            name = "vllm:prompt_tokens_by_source"
            return [engine.metric(name, source=source) for source in _SOURCES.values()]

        computed, tokens, shares = send_all(), sum(map(len, cycle)), []
        for _ in tqdm(range(passes), desc="capacity", unit="pass"):
            before = supplied()
            if not all(map(_is_same, send_all(), computed)):
                raise BenchError("a cached prompt got another reply than when it was computed")
            shares.append([100 * (b - a) / tokens for a, b in zip(before, supplied(), strict=True)])
    figures = [
        report.Figure(f"tokens from {name}", stats.median(own), "%")
        for name, own in zip(_SOURCES, zip(*shares, strict=True), strict=True)
    ]
    hits = [sum(own) for own in shares]
    worst = report.Figure("tokens hit in the worst pass", stats.median([min(hits)]), "%")
    return [*figures, worst, report.Figure("tokens hit", stats.median(hits), "%", at_least=90)]


def _is_same(first: Completion, second: Completion) -> bool:
    pairs = zip(first.logprobs, second.logprobs, strict=True)
    is_close = all(math.isclose(a, b, abs_tol=1e-4) for a, b in pairs)
    return is_close and first.token_ids == second.token_ids


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.serving.capacity", description=__doc__)
    parser.add_argument("--prompts", type=int, default=16, help="in the cycle (default: 16)")
    parser.add_argument("--passes", type=int, default=10, help="that are counted (default: 10)")
    options = parser.parse_args()
    if options.prompts < 4 or options.passes < 1:
        parser.error("give at least 4 prompts and 1 pass")
    try:
        with tempfile.TemporaryDirectory(prefix="kvcache-bench-") as folder:
            figures = run(Path(folder), options.prompts, options.passes)
    except (BenchError, EngineError, ProcessError) as error:
        sys.exit(f"capacity: {error}")
    hardware = host.hardware()
    print(f"Measured on {hardware['cores']} cores of {hardware['cpu']}\n")
    print(report.table({"capacity": figures}))


if __name__ == "__main__":
    main()
