"""The published key vectors, against docs/protocol.md written out again with hashlib alone."""

import hashlib
import json
import struct
from pathlib import Path

import numpy
import pytest

from kvcache_connector import _native

VECTORS = json.loads((Path(__file__).parent.parent / "proto/key-vectors.json").read_text())
TAGS = {"salt": 1, "lora": 2, "media": 3, "prompt_embeds": 4, "scope": 5}

each_vector = pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])


def extras_of(vector):
    return [(e["block"], e["tag"], bytes.fromhex(e["value"])) for e in vector["extras"]]


@each_vector
def test_an_independent_implementation_agrees(vector):
    key, size, keys = bytes.fromhex(vector["namespace"]), vector["block_tokens"], []
    for block in range(len(vector["tokens"]) // size):
        message = key + struct.pack(f"<{size}I", *vector["tokens"][block * size :][:size])
        for owner, tag, value in extras_of(vector):
            if owner == block:
                message += struct.pack("<BQ", TAGS[tag], len(value)) + value
        key = hashlib.sha256(message).digest()
        keys.append(key.hex())
    assert keys == vector["keys"]


@each_vector
def test_the_native_module_agrees(vector):
    namespace = bytes.fromhex(vector["namespace"])
    chain = _native.KeyChain(namespace, vector["block_tokens"], extras_of(vector))
    chain.extend(vector["tokens"])
    assert chain.keys(0, len(chain)).hex() == "".join(vector["keys"])


def test_a_long_list_gives_the_keys_of_its_parts():
    tokens = list(range(10_000))
    whole, parts = _native.KeyChain(bytes(32), 48), _native.KeyChain(bytes(32), 48)
    whole.extend(tokens)
    for token in tokens:
        parts.extend([token])
    assert whole.keys(0, 208) == parts.keys(0, 208)


def test_any_kind_of_integer_is_a_token_and_nothing_else_is():
    def key(token):
        chain = _native.KeyChain(bytes(32), 2)
        chain.extend([1, token])
        return chain.keys(0, 1)

    assert key(numpy.int64(7)) == key(7) != key(2**32 - 1)
    for bad, error in ((-1, OverflowError), (2**32, OverflowError), (1.0, TypeError)):
        with pytest.raises(error):
            key(bad)
