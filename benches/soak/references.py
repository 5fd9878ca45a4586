"""The prompts, and the replies that they must get."""

import math
import random
from dataclasses import dataclass

from benches.common.errors import BenchError
from benches.soak.deployment import BLOCK, WORKING_SET_BLOCKS
from harness.engine import Completion, Engine
from harness.small_models import VOCABULARY

_TOLERANCE = 1e-4
_OUTPUT_TOKENS = 12


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    expected: Completion

    def agrees_with(self, reply: Completion) -> bool:
        """Compares up to the first tie between two tokens, after which the replies may differ."""
        expected = self.expected
        if not len(reply.logprobs) == len(reply.token_ids) == _OUTPUT_TOKENS:
            return False
        for at in range(_OUTPUT_TOKENS):
            if not math.isclose(reply.logprobs[at], expected.logprobs[at], abs_tol=_TOLERANCE):
                return False
            if reply.token_ids[at] != expected.token_ids[at]:
                break
        return True


def ask(engine: Engine, prompt: list[int]) -> Completion:
    return engine.complete(prompt, _OUTPUT_TOKENS, logprobs=0, ignore_eos=True)


def compute(engine: Engine, rng: random.Random) -> list[Case]:
    """Call before any daemon exists. Each reply is computed alone, from its first token."""

    def tokens(count: int) -> list[int]:
        return rng.choices(range(1, VOCABULARY), k=count)

    def case(prompt: list[int]) -> Case:
        engine.reset_prefix_cache()
        if (reply := ask(engine, prompt)).cached_tokens:
            raise BenchError("a reference came from a cache")
        return Case(prompt, reply)

    cases: list[Case] = []
    blocks = 0
    while blocks < WORKING_SET_BLOCKS:
        # The reply fills the prompt's last block, which the second turn then needs.
        length = rng.randint(4, 12)
        first = case(tokens(length * BLOCK - _OUTPUT_TOKENS // 2))
        second_turn = case(first.prompt + first.expected.token_ids + tokens(rng.randint(1, 40)))
        branch = case(first.prompt[: 2 * BLOCK + 7] + tokens(BLOCK - rng.randint(6, 8)))
        cases += [first, second_turn, branch]
        blocks += length + 1
    return cases
