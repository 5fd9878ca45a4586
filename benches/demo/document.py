"""A long document with one fact to find, in SmolLM2's chat format."""

import random

_CARGOES = ("timber", "salt", "wool", "barley", "slate", "copper", "rope", "tea", "glass", "coal")
_SHIPS = ("Heron", "Marigold", "Petrel", "Juniper", "Kestrel", "Aurora", "Thistle", "Otter")
_WEATHER = ("fog", "rain", "a calm", "a west wind", "sleet", "sunshine")
_FACT = "The name of the harbour master's cat is Biscuit."
QUESTION = "What is the name of the harbour master's cat?"


def prompt(days: int, seed: int) -> str:
    """Prompts of different seeds part in their first line, so they share no block."""
    rng = random.Random(seed)
    entries = [
        f"Day {day}: the {rng.choice(_SHIPS)} came in through {rng.choice(_WEATHER)} "
        f"with {rng.randrange(10, 100)} tons of {rng.choice(_CARGOES)}."
        for day in range(1, days + 1)
    ]
    entries.insert(days * 9 // 10, _FACT)
    log = "\n".join(entries)
    return (
        f"<|im_start|>user\nVolume {seed} of the harbour log.\n{log}\n\n{QUESTION}<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
