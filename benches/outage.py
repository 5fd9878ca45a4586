"""What a dead or frozen daemon adds to a request, and how soon hits resume on its return."""

import argparse
import contextlib
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from socket import AF_UNIX
from socket import socket as Socket

from benches.common import host, report, stats
from benches.common.errors import BenchError
from benches.common.report import Figure
from benches.common.sampling import Sample, Samples, alternate, wait_for_quiet
from harness import small_models
from harness.daemon import Daemon, connector_config
from harness.engine import Engine, EngineError
from harness.process import ProcessError, frozen

SAMPLES = 10

# The target allows 5% plus a fixed time. This model is so small that the 5% is almost nothing, so
# the fixed allowance is what is tested.
_SHAPE = small_models.Shape(layers=2, heads=2, context=2048, hidden=128)
_PROMPT_TOKENS = 1029
_CACHED_TOKENS = 1024
_ENGINE_ARGS = ("--dtype=float32", f"--kv-cache-memory-bytes={32 << 20}")
_SLACK, _ALLOWANCE_MS, _RESUME_MS, _START_MS = 1.05, 100, 2000, 5000
_SMALL_POOL, _LARGE_POOL = "64MiB", "8GiB"
# This is longer than the 2 s after which a client gives up its session.
_LONG_FREEZE_S = 2.3
# This is ample time for the scheduler to receive a request, look it up and plan its first step.
_HOLD_S = 0.25

_SITUATIONS = {
    "dead": ("dead", "uncached"),
    "just_frozen": ("just frozen", "uncached"),
    "long_frozen": ("long frozen", "uncached"),
    "frozen_in_load": ("frozen between lookup and load", "uncached_held"),
}
"""For each sample: its title, and the sample of the engine with no connector to compare it to."""


def main() -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benches.outage", description=__doc__)
    parser.add_argument("--samples", type=int, default=SAMPLES, help="(default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write raw samples and figures")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error("--samples must be at least 1")
    folder = Path(tempfile.mkdtemp(prefix="kvcache-outage-"))
    print(f"Logs, kept if the run fails: {folder}", file=sys.stderr)
    try:
        samples = _run(folder, options.samples)
        found = list(figures(samples))
        hardware = host.hardware()
        print(f"\nMeasured on {hardware['cores']} cores of {hardware['cpu']}\n")
        print(report.table({"outage": found}))
        if options.json is not None:
            document: dict[str, object] = {"hardware": hardware, "versions": host.versions()}
            document["samples"] = samples
            document["figures"] = [figure.to_json() for figure in found]
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps(document, indent=2) + "\n")
    except (BenchError, EngineError, ProcessError, OSError) as error:
        return f"outage: {error}"
    shutil.rmtree(folder)
    return None


def figures(samples: Samples) -> Iterator[Figure]:
    plain, own = samples["none"], samples["kvcache"]
    yield Figure("no connector", stats.median(plain["uncached"]), "ms")
    for name, (title, baseline) in _SITUATIONS.items():
        excess = stats.paired_difference(own[name], [_SLACK * ms for ms in plain[baseline]])
        yield Figure(f"{title}, less {_SLACK} x no connector", excess, "ms", at_most=_ALLOWANCE_MS)
    for name in ("restart", "thaw"):
        yield Figure(f"first hit after a {name}", stats.median(own[name]), "ms", at_most=_RESUME_MS)
    title = f"start of a daemon with {_LARGE_POOL}"
    yield Figure(title, stats.median(own["large_start"]), "ms", at_most=_START_MS)


def _run(folder: Path, rounds: int) -> Samples:
    model, socket = str(small_models.write(folder / "model", _SHAPE)), folder / "kvcache.sock"
    with contextlib.ExitStack() as stack:

        def start(name: str, connector: dict[str, object] | None) -> Engine:
            log, env = folder / f"{name}.log", {"OMP_NUM_THREADS": "1"}
            engine = Engine(model, log, args=_ENGINE_ARGS, connector=connector, env=env, wait=False)
            return stack.enter_context(engine)

        plain, cached = start("none", None), start("kvcache", connector_config(socket))
        plain.wait_until_serving()
        cached.wait_until_serving()

        def measure(arm: str, index: int) -> Sample:
            prompt = random.Random(index).choices(range(small_models.VOCABULARY), k=_PROMPT_TOKENS)
            wait_for_quiet([plain, cached])
            if arm == "kvcache":
                return _through_outages(cached, socket, prompt)
            held = _held_request_ms(plain, prompt, meanwhile=lambda: None)
            return {"uncached": _request_ms(plain, prompt), "uncached_held": held}

        return alternate("outage", ["none", "kvcache"], rounds, measure)


def _through_outages(engine: Engine, socket: Path, prompt: list[int]) -> Sample:
    sample, returned = {}, time.perf_counter()
    with Daemon(socket, _SMALL_POOL, socket.with_name("daemon.log"), wait=False) as daemon:
        sample["restart"] = _first_hit_ms(engine, prompt, returned)
        with frozen(daemon):
            sample["just_frozen"] = _request_ms(engine, prompt)
        _first_hit_ms(engine, prompt, time.perf_counter())

        with contextlib.ExitStack() as freeze:
            hits = daemon.status()["hit_blocks"]

            def freeze_once_it_has_hit() -> None:
                daemon.wait_until(lambda: daemon.status()["hit_blocks"] > hits, "the lookup")
                freeze.enter_context(frozen(daemon))

            sample["frozen_in_load"] = _held_request_ms(engine, prompt, freeze_once_it_has_hit)
            # One more request makes the scheduler's connection time out as well.
            _request_ms(engine, prompt)
            time.sleep(_LONG_FREEZE_S)
            sample["long_frozen"] = _request_ms(engine, prompt)
        sample["thaw"] = _first_hit_ms(engine, prompt, time.perf_counter())
        daemon.kill()
        sample["dead"] = _request_ms(engine, prompt)
    return {**sample, "large_start": _start_ms(socket.with_name("large.sock"))}


def _request_ms(engine: Engine, prompt: list[int]) -> float:
    _wake(engine)
    start = time.perf_counter()
    _compute(engine, prompt)
    return _since_ms(start)


def _held_request_ms(engine: Engine, prompt: list[int], meanwhile: Callable[[], None]) -> float:
    """Freezes the worker until the request is scheduled, and times the request from then on."""
    _wake(engine)
    with ThreadPoolExecutor(1) as client:
        with frozen(engine.processes("Worker")[0]):
            reply = client.submit(_compute, engine, prompt)
            time.sleep(_HOLD_S)
            meanwhile()
            start = time.perf_counter()
        reply.result()
        return _since_ms(start)


def _wake(engine: Engine) -> None:
    """Uses a prompt too short for a lookup, since a lookup would reveal the outage too early."""
    engine.reset_prefix_cache()
    engine.complete([1, 2, 3], 1)


def _compute(engine: Engine, prompt: list[int]) -> None:
    if engine.complete(prompt, 1).cached_tokens:
        raise BenchError(f"a request hit a cache, so it shows no outage; see {engine.log}")


def _first_hit_ms(engine: Engine, prompt: list[int], returned: float) -> float:
    """The time since `returned`. After a restart it includes storing the prompt again."""

    def hits() -> bool:
        engine.reset_prefix_cache()
        return engine.complete(prompt, 1).cached_tokens == _CACHED_TOKENS

    engine.wait_until(hits, "hits to resume")
    return _since_ms(returned)


def _start_ms(socket: Path) -> float:
    def greets() -> bool:
        with Socket(AF_UNIX) as session:
            return session.connect_ex(f"{socket}.pool") == 0 and session.recv(4) == b"KVCP"

    start = time.perf_counter()
    with Daemon(socket, _LARGE_POOL, socket.with_suffix(".log"), wait=False) as daemon:
        daemon.wait_until(greets, "the daemon's greeting")
        return _since_ms(start)


def _since_ms(start: float) -> float:
    return (time.perf_counter() - start) * 1e3


if __name__ == "__main__":
    sys.exit(main())
