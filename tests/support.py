import itertools
import random
import time

from benches.daemon import mapped_pool
from benches.process import frozen
from benches.small_models import VOCABULARY

__all__ = ["eventually", "fresh_prompt", "frozen", "mapped_pool"]

_seeds = itertools.count()


def fresh_prompt(tokens):
    """Seeded, and unlike any earlier one."""
    return random.Random(next(_seeds)).choices(range(1, VOCABULARY), k=tokens)


def eventually(condition, timeout=15):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
