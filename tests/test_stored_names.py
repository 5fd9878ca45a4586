"""The namespace digests and block keys under which users' blocks lie on disks and in stores.

The values are those that the connector of the release in scripts/install-release.sh gives.
A change to any of them turns all that users have stored into misses.
"""

import json

import numpy as np
import pytest
import vllm
from safetensors.numpy import save_file

from harness.daemon import Daemon
from tests.simulated_caches import FULL, STATE, WINDOW
from tests.simulation import BLOCK
from tests.support import eventually

pytestmark = pytest.mark.skipif(
    not vllm.__version__.startswith("0.32."), reason="each vLLM release has digests of its own"
)

# For each KV cache group: the namespace's digest, and the key of the prompt's first block.
FULL_ATTENTION = [
    (
        "dacc18d1a25cd064735c7f8bafcddeeb88e38c7b1e6624940fa36e3bb0a9649c",
        "cd14e45808717337128f3397cba1aa1e39e5e3daaf93e693cad32147a29b7e19",
    ),
]
HYBRID = [
    (
        "06711459baa557649bded7fb2d6851669af44995ee9cb92835b2c3dd70c0d9a7",
        "40f4cd289d6ed2f1de9a75b23dbd5f0638bcb5eb5fcc09b82a9f06b988d26778",
    ),
    (
        "fa23bc016b507c2fbab2ef690a2efe393fd6ceb8d9d452b3daaeb74f3fffe6ee",
        "dce86109398ff9bc96cb9e42e08289da614310941e0d09b351ac122576d0361c",
    ),
    (
        "50c0beb05a35d45162f6923249b3c8201b4b0e6f356be33dd7111d9eacc2cd9e",
        "084240c08a2fe9c2e9909cd9e1bf7fb19caf347532c0b34838c2e3b9c6b32ef9",
    ),
]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "torch_dtype": "float32",
}


@pytest.fixture(scope="module")
def fixed_model(tmp_path_factory):
    """The weights are the same bytes everywhere, which seeded random numbers need not be."""
    folder = tmp_path_factory.mktemp("fixed-model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file({"weight": np.arange(4, dtype="<f4")}, folder / "model.safetensors")
    return folder


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize(
    ("caches", "expected"),
    [([FULL], FULL_ATTENTION), ([FULL, WINDOW, STATE], HYBRID)],
    ids=["full attention", "hybrid"],
)
def test_digests_and_keys_are_those_of_the_release(
    simulate, fixed_model, socket, valkey, tmp_path, monkeypatch, caches, expected
):
    def without_defaults(config):
        """The defaults that transformers adds to a model's config change with its version."""
        config.model_config.hf_config.to_dict = lambda: {**CONFIG, "_name_or_path": str(tmp_path)}

    monkeypatch.setattr(vllm, "__version__", "0.32.0")
    with Daemon(socket, "32MiB", tmp_path / "log", args=["--remote", valkey.url]) as daemon:
        engine = simulate(model=fixed_model, caches=caches, adjust=without_defaults).attached()
        prompt = list(range(1, BLOCK + 2))
        assert [engine.serve(prompt), engine.serve(prompt)] == [0, BLOCK]
        eventually(lambda: daemon.status()["tiers"]["remote"]["queued_blocks"] == 0)
        digests = {model["namespace"] for model in daemon.status()["models"]}
    assert digests == {digest for digest, _ in expected}
    stored = set(valkey.call("KEYS", "*").split())
    assert stored == {f"kvcache/v1/{digest}/{key}" for digest, key in expected}
