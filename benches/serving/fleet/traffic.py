"""Seeded conversations, whose turns come in a random order and go to random engines."""

import random
import statistics
from dataclasses import dataclass

from harness.small_models import VOCABULARY

ENGINES = 4
_OPENING_TOKENS = (256, 768)
_TURN_TOKENS = (64, 192)
_TURNS = (4, 10)
PROMPT_TOKENS_MAX = _OPENING_TOKENS[1] + (_TURNS[1] - 1) * _TURN_TOKENS[1]
_WARM_UP_SHARE = 0.25


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    engine: int
    repeated_tokens: int
    """How much of the prompt the conversation's last turn had."""


@dataclass(frozen=True)
class Traffic:
    turns: list[Turn]
    warm_up: int
    """How many leading turns fill the caches, and are not counted."""
    working_set_tokens: float
    """The context of all open conversations together, on average over the counted turns."""


def conversations(count: int, requests: int, seed: int) -> Traffic:
    """`count` conversations are open at any time. When one ends, a new one takes its place."""
    rng = random.Random(seed)
    contexts: list[list[int]] = [[] for _ in range(count)]
    turns_left = [0] * count
    turns, open_tokens = [], []
    for _ in range(requests):
        own = rng.randrange(count)
        context = contexts[own]
        if not context:
            turns_left[own] = rng.randint(*_TURNS)
        added = rng.randint(*_TURN_TOKENS if context else _OPENING_TOKENS)
        prompt = context + rng.choices(range(VOCABULARY), k=added)
        turns.append(Turn(prompt, rng.randrange(ENGINES), len(context)))
        turns_left[own] -= 1
        contexts[own] = prompt if turns_left[own] else []
        open_tokens.append(sum(map(len, contexts)))
    warm_up = int(requests * _WARM_UP_SHARE)
    return Traffic(turns, warm_up, statistics.fmean(open_tokens[warm_up:]))
