"""Taking turns between arms, so that a drifting host treats them all alike."""

import time
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from benches.common.errors import BenchError
from harness.process import Process

Sample = dict[str, float]
"""What one arm measured in one round, by name."""
Samples = dict[str, dict[str, list[float]]]
"""Values by arm and name, one for each round. Values at the same position are compared."""

WARM_UP_ROUNDS = 3

_QUIET_WINDOW_S = 0.2
_QUIET_CORES = 0.25
_QUIET_TIMEOUT_S = 60


def alternate(
    title: str, arms: Sequence[str], rounds: int, measure: Callable[[str, int], Sample]
) -> Samples:
    """Call `measure(arm, round)` for every arm in each round, starting one arm later each time."""
    samples: Samples = {arm: {} for arm in arms}
    for index in tqdm(range(WARM_UP_ROUNDS + rounds), desc=title, unit="round"):
        for arm in rotated(arms, index):
            sample = measure(arm, index)
            if index >= WARM_UP_ROUNDS:
                for name, value in sample.items():
                    samples[arm].setdefault(name, []).append(value)
    return samples


def wait_for_quiet(processes: Sequence[Process]) -> None:
    """Return once `processes` are idle.

    A vLLM worker spins on its message queue for a second after its last step, which would take
    a core from whichever arm came next.
    """
    deadline = time.monotonic() + _QUIET_TIMEOUT_S
    used = sum(process.cpu_seconds() for process in processes)
    while time.monotonic() < deadline:
        time.sleep(_QUIET_WINDOW_S)
        before, used = used, sum(process.cpu_seconds() for process in processes)
        if used - before < _QUIET_CORES * _QUIET_WINDOW_S:
            return
    raise BenchError(f"the arms still use the CPU after {_QUIET_TIMEOUT_S} s without a request")


def rotated(arms: Sequence[str], index: int) -> Iterator[str]:
    return (arms[(index + offset) % len(arms)] for offset in range(len(arms)))
