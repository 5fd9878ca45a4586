"""Injects faults into an overloaded vLLM and its daemon, and checks each reply."""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benches.common import report
from benches.common.errors import BenchError
from benches.soak import leaks, references
from benches.soak.deployment import BLOCK, BLOCK_BYTES, Deployment
from benches.soak.faults import Fault, Faults
from benches.soak.references import Case, ask
from benches.soak.traffic import Traffic
from harness.daemon import mapped_pool
from harness.engine import Completion, EngineError
from harness.process import ProcessError

_RESUME_S = 45
# These are fractions of the run. In the remainder the daemon is never restarted, so that a leak in
# it would show.
_WARM_UP, _WITH_RESTARTS = 0.1, 0.6


def main() -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benches.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="(default: %(default)s)")
    parser.add_argument("--clients", type=int, default=16, help="at once (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf") or options.clients < 1:
        parser.error("--minutes and --clients must be positive")
    folder = Path(tempfile.mkdtemp(prefix="kvcache-soak-"))
    _say(f"starting two engines; the logs, kept if the run fails, are in {folder}")
    try:
        with Deployment(folder) as deployment:
            _soak(deployment, options.minutes * 60, options.clients, random.Random(options.seed))
    except (BenchError, EngineError, ProcessError) as error:
        return f"soak: FAILED: {error}"
    except KeyboardInterrupt:
        return "soak: interrupted"
    shutil.rmtree(folder)
    print("soak: passed")
    return None


def _soak(deployment: Deployment, seconds: float, clients: int, rng: random.Random) -> None:
    deployment.survivor.wait_until_serving()
    _say("computing the references, with no daemon")
    cases = references.compute(deployment.survivor, rng)
    leaks.warm_up(deployment.survivor)
    deployment.victim.wait_until_serving()
    deployment.start_daemon()
    traffic = Traffic(deployment, cases, clients, rng)
    faults = Faults(deployment, traffic, rng, seconds)
    with traffic.running():
        traffic.watch(seconds * _WARM_UP)
    before = leaks.idle_resources(deployment, engines=2)

    with traffic.running():
        injected = _inject(deployment, traffic, faults.all, seconds * _WITH_RESTARTS)
        rest = seconds * (1 - _WARM_UP - _WITH_RESTARTS)
        injected += _inject(deployment, traffic, faults.without_restarts, rest, at_least_once=False)
    deployment.victim.kill()
    after = leaks.idle_resources(deployment, engines=1)

    totals = {**traffic.counts, **injected, "tokens reloaded": int(deployment.reloaded_tokens())}
    totals["preemptions"] = int(deployment.survivor.metric("vllm:num_preemptions"))
    totals["blocks evicted by the last daemon"] = deployment.daemon.status()["evicted_blocks"]
    rows = [(name.replace("_", " "), f"{count:,}") for name, count in totals.items()]
    rows.append(("slowest request", f"{traffic.slowest_s:.1f} s"))
    rows += [(name, f"{before[name]} -> {after[name]}") for name in before]
    print(report.columns(rows))
    leaks.compare(before, after)
    expected = [*totals, *(fault.__name__ for fault in faults.all), "replies checked on the victim"]
    if missing := [name for name in expected if not totals.get(name)]:
        raise BenchError(f"the run proves too little, since it had no {', '.join(missing)}")
    _check_that_corruption_shows(deployment, cases[0])


def _inject(
    deployment: Deployment,
    traffic: Traffic,
    faults: Sequence[Fault],
    seconds: float,
    at_least_once: bool = True,
) -> Counter[str]:
    """Injects `faults` in turn. After each one, the surviving engine must reload again."""
    injected: Counter[str] = Counter()
    end = time.monotonic() + seconds
    for turn, fault in enumerate(itertools.cycle(faults)):
        if time.monotonic() > end and (turn >= len(faults) or not at_least_once):
            break
        deployment.route_to_victim()
        if fault():
            injected[fault.__name__] += 1
            _wait_for_reloads(deployment, traffic, fault.__name__.replace("_", " "))
    return injected


def _wait_for_reloads(deployment: Deployment, traffic: Traffic, fault: str) -> None:
    reloaded, start = deployment.reloaded_tokens(), time.monotonic()
    while deployment.reloaded_tokens() < reloaded + 32 * BLOCK:
        if time.monotonic() - start > _RESUME_S:
            raise BenchError(f"hits had not resumed {_RESUME_S} s after: {fault}")
        traffic.watch(1)
    _say(f"{fault}: hits resumed; {traffic.counts.total():,} requests so far")


def _check_that_corruption_shows(deployment: Deployment, case: Case) -> None:
    """Corrupts a page, since a check of replies that accepts wrong KV would prove nothing."""
    engine = deployment.survivor

    def reload() -> Completion | None:
        engine.reset_prefix_cache()
        reply = ask(engine, case.prompt)
        return reply if reply.cached_tokens == (len(case.prompt) - 1) // BLOCK * BLOCK else None

    deployment.daemon.stop()
    deployment.start_daemon()
    engine.wait_until(reload, "a reload")
    with mapped_pool(deployment.daemon) as pool:
        pool[:BLOCK_BYTES] = pool[BLOCK_BYTES : 2 * BLOCK_BYTES]
    if (reply := reload()) is None or case.agrees_with(reply):
        raise BenchError("a corrupted page went unnoticed")


def _say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
