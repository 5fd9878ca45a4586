"""Prompts of an exact length, for any tokenizer."""

import hashlib

import numpy as np

from benches.blowup.server import Server
from benches.common.errors import BenchError

# These ids come after the special and single-byte tokens of most vocabularies, and exist even in
# the smallest one.
_CANDIDATES = range(300, 1000)
_WORDS = 128
_WORDS_MIN = 16

REUSED = "reused"
"""The prompt that one experiment leaves for the next, which saves each arm a cold prefill."""


class Prompts:
    """Random words that are one token each.

    Equal names give equal prompts, and a shorter one is a prefix of a longer one.
    """

    def __init__(self, words: dict[str, int], seed: str) -> None:
        self._words = np.array(list(words), dtype=object)
        self._ids = np.array(list(words.values()))
        self._seed = seed

    @classmethod
    def for_server(cls, server: Server, seed: str) -> "Prompts":
        words: dict[str, int] = {}
        for candidate in _CANDIDATES:
            word = server.detokenize([candidate]).strip()
            if word.isascii() and word.isalnum():
                tokens = server.tokenize(f"{word} {word} {word}")
                if len(tokens) == 3 and tokens[1] == tokens[2]:
                    words[word] = tokens[1]
            if len(words) == _WORDS:
                break
        if len(words) < _WORDS_MIN:
            raise BenchError(f"the tokenizer of {server.model} has too few one-token words")
        return cls(words, seed)

    def ids(self, name: str, tokens: int) -> list[int]:
        return list(self._ids[self._draw(name, tokens)].tolist())

    def text(self, name: str, tokens: int) -> str:
        return " ".join(self._words[self._draw(name, tokens)])

    def _draw(self, name: str, tokens: int) -> np.ndarray:
        stream = hashlib.shake_128(f"{self._seed} {name}".encode()).digest(tokens)
        return np.frombuffer(stream, np.uint8) % len(self._ids)
