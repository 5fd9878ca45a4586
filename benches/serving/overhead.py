"""The CPU time that kvcache takes when no prompt repeats, as a share of the engine's.

Wall time is too noisy to show a cost this small. So this adds up the CPU time of the connector's
hooks, of its threads and of the daemon. The pool is full, so each block is also written back.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from benches.common import arms, host, report, stats
from benches.common.errors import BenchError
from harness.daemon import Daemon, connector_config
from harness.engine import Engine, EngineError
from harness.process import ProcessError

_CACHE_BYTES = 160 << 20
_PROMPTS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 3, 257, 4
# These rounds fill both caches.
_WARM_UP_ROUNDS = 10
_COPY_THREADS = ("kvcache-store", "kvcache-load", "kvcache-copy")
_HOOKS, _CLIENT, _DAEMON, _COPIES, _ENGINE = "hooks", "client threads", "daemon", "copies", "engine"


def _thread_times(pid: int) -> Counter[str]:
    """Nanoseconds of CPU time, by thread name. `schedstat` is far finer than `stat`."""
    times = Counter[str]()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        name = (thread / "comm").read_text().strip()
        times[name] += int((thread / "schedstat").read_text().split()[0])
    return times


def _cpu_times(engine_pids: list[int], daemon: Daemon, hook_times: Path) -> Counter[str]:
    """In nanoseconds."""
    files = hook_times.iterdir()
    hooks = sum(int.from_bytes(file.read_bytes()[:8], sys.byteorder) for file in files)
    times = Counter({_HOOKS: hooks, _ENGINE: -hooks, _DAEMON: _thread_times(daemon.pid).total()})
    for pid in engine_pids:
        for name, own in _thread_times(pid).items():
            is_ours = name.startswith("kvcache-")
            times[_COPIES if name in _COPY_THREADS else _CLIENT if is_ours else _ENGINE] += own
    return times


def run(folder: Path, rounds: int) -> list[report.Figure]:
    socket, hook_times = folder / "s", folder / "hooks"
    hook_times.mkdir()
    connector = connector_config(socket)
    connector["kv_connector"] = "TimedConnector"
    connector["kv_connector_module_path"] = "benches.serving.timed_connector"
    env = {"BENCH_HOOK_TIMES": str(hook_times), "PYTHONPATH": str(Path(__file__).parents[2])}
    args = [f"--kv-cache-memory-bytes={_CACHE_BYTES}", "--dtype=float32", "--max-model-len=512"]
    rng, shares = random.Random(0), []
    with (
        Daemon(socket, f"{_CACHE_BYTES}B", folder / "daemon.log") as daemon,
        Engine(arms.MODEL, folder / "vllm.log", args=args, connector=connector, env=env) as engine,
        ThreadPoolExecutor(_PROMPTS) as clients,
    ):
        # vLLM's scheduler spins while it waits, which would flatter the share. So only the worker
        # counts as the engine, while kvcache's time counts in both processes.
        scheduler, worker = (engine.processes(role)[0].pid for role in ("EngineCore", "Worker"))

        def measure() -> Counter[str]:
            times = _cpu_times([scheduler, worker], daemon, hook_times)
            times[_ENGINE] = _cpu_times([worker], daemon, hook_times)[_ENGINE]
            return times

        def send(prompt: list[int]) -> None:
            if engine.complete(prompt, _OUTPUT_TOKENS, ignore_eos=True).cached_tokens:
                raise BenchError("a new prompt hit a cache")

        for _ in tqdm(range(_WARM_UP_ROUNDS + rounds), desc="overhead", unit="round"):
            prompts = [arms.random_prompt(rng, _PROMPT_TOKENS) for _ in range(_PROMPTS)]
            before = measure()
            list(clients.map(send, prompts))
            time.sleep(0.02)  # The last copies belong to this round.
            used = measure()
            used.subtract(before)
            if min(used[_HOOKS], used[_COPIES]) <= 0:
                raise BenchError(f"the connector did no work; see {engine.log}")
            shares.append({name: 100 * own / used[_ENGINE] for name, own in used.items()})

    def figure(title: str, *names: str, at_most: float | None = None) -> report.Figure:
        sums = [sum(own[name] for name in names) for own in shares[_WARM_UP_ROUNDS:]]
        return report.Figure(title, stats.median(sums), "%", at_most=at_most)

    total = figure("all but the copies", _HOOKS, _CLIENT, _DAEMON, at_most=1)
    return [*(figure(name, name) for name in (_HOOKS, _CLIENT, _DAEMON, _COPIES)), total]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.serving.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="that are counted (default: 20)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        arms.download_model()
        with tempfile.TemporaryDirectory(prefix="kvcache-bench-") as folder:
            figures = run(Path(folder), options.rounds)
    except (BenchError, EngineError, ProcessError) as error:
        sys.exit(f"overhead: {error}")
    hardware = host.hardware()
    print(f"Measured on {hardware['cores']} cores of {hardware['cpu']}\n")
    print(report.table({"overhead": figures}))


if __name__ == "__main__":
    main()
