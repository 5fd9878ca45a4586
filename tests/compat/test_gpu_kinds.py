"""The kinds of cache that only a GPU can run, on an official vLLM that is told it has an H100.

It needs a process of its own, since vLLM picks its platform once.
"""

import ctypes
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from harness.daemon import Daemon, connector_config
from harness.process import installed_program
from kvcache_connector.vllm.dry_run import no_gpu
from tests.compat import idle_gpu
from tests.compat.gpu_models import KINDS
from tests.support import idle_status, mapped_pool

BLOCKS = 4


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """vLLM's registry of models, imported on a host with GPUs."""
    folder = tmp_path_factory.mktemp("driver")
    os.environ.update(idle_gpu.build(folder))
    for name in idle_gpu.LIBRARIES:
        ctypes.CDLL(folder / name)
    no_gpu.hide_gpus()
    from vllm.model_executor.models import registry

    # vLLM would start a new Python to look at each model's class.
    with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        yield registry.ModelRegistry


@pytest.fixture(scope="module")
def daemon():
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(Path(folder) / "socket", "128MiB", Path(folder) / "log") as running,
    ):
        yield running


@pytest.fixture(scope="module", params=KINDS)
def started(request, registry, daemon, tmp_path_factory):
    import vllm

    from kvcache_connector.vllm.dry_run import flags
    from tests.compat.checked_engine import CheckedEngine

    kind = KINDS[request.param]
    if kind.architecture not in registry.get_supported_archs():
        pytest.skip(f"this vLLM lacks {kind.architecture}")
    transfer = connector_config(daemon.socket, lookup_timeout_ms=5000)
    arguments = [
        str(kind.write(tmp_path_factory.mktemp("model"))),
        *("--load-format=dummy", "--skip-tokenizer-init", "--max-model-len=4096"),
        *("--max-num-seqs=4", "--max-num-batched-tokens=700"),
        f"--num-gpu-blocks-override={kind.pages}",
        f"--kv-transfer-config={json.dumps(transfer)}",
        *kind.flags,
    ]
    if request.param == "kimi_k3" and vllm.__version_tuple__ < (0, 32):
        # These releases lose a state that lies inside a prompt's last chunk.
        arguments.append("--max-num-batched-tokens=512")
    engine = CheckedEngine(flags.make_config(arguments))
    assert kind.managers <= {base.__name__ for own in engine.managers for base in type(own).mro()}
    yield engine
    engine.close()


@pytest.fixture
def engine(started, daemon):
    started.lost_key = None
    empty(started, daemon)
    return started


def empty(engine, daemon):
    engine.forget()
    idle_status(daemon)
    command = [installed_program("kvcache"), "clear", "--all", "--socket", daemon.socket]
    subprocess.run(command, check=True, capture_output=True)


def prompt_for(engine, seed=0):
    return random.Random(seed).choices(range(3, 1000), k=BLOCKS * engine.unit + 7)


def reload(engine, prompt):
    engine.forget()
    return engine.serve(prompt, max_tokens=3)


def test_a_reload_equals_a_hit_in_vllms_own_cache(engine):
    prompt = prompt_for(engine)
    assert engine.serve(prompt) == (0, set())
    own = engine.serve(prompt, max_tokens=3)
    assert own.skipped_tokens >= (BLOCKS - 1) * engine.unit - engine.replay_tokens > 0
    assert not own.wrong_layers
    assert not engine.loaded_keys
    # Unless its hashes cover the tokens that a draft layer sees, vLLM gives up a hit's last block.
    config = engine.vllm_config
    drops_block = config.speculative_config and not hasattr(config, "num_hash_lookahead_tokens")
    given_up = engine.unit if drops_block else 0
    assert reload(engine, prompt) == (own.skipped_tokens + given_up, set())
    assert engine.loaded_keys


def test_a_later_turn_loads_the_blocks_of_generated_tokens(engine):
    prompt = prompt_for(engine)[: BLOCKS * engine.unit - 5]
    assert engine.serve(prompt, max_tokens=20) == (0, set())
    turn = engine.tokens + prompt[:30]
    reply = reload(engine, turn)
    assert not reply.wrong_layers
    assert reply.skipped_tokens == BLOCKS * engine.unit - engine.replay_tokens


@pytest.mark.parametrize("past_boundary", [-1, 0, 1, 2, 3])
def test_a_prompt_that_diverges_near_the_end_of_a_hit_reads_only_its_own_bytes(
    engine, past_boundary
):
    prompt, shared = prompt_for(engine), BLOCKS * engine.unit + past_boundary
    engine.serve(prompt)
    reply = reload(engine, prompt[:shared] + prompt_for(engine, seed=1)[:20])
    assert not reply.wrong_layers
    assert reply.skipped_tokens <= shared
    if past_boundary == 3:
        assert reply.skipped_tokens == BLOCKS * engine.unit - engine.replay_tokens


def test_corrupted_pages_are_noticed_by_every_layer_that_a_hit_restores(engine, daemon):
    prompt = prompt_for(engine)
    engine.serve(prompt)
    idle_status(daemon)
    with mapped_pool(daemon) as pool:
        torch.frombuffer(pool, dtype=torch.uint8).bitwise_not_()
    kept = {layer.name for layer in engine.workers[0].layers if layer.is_kept}
    assert reload(engine, prompt).wrong_layers == kept


def test_losing_any_one_needed_block_shortens_the_hit(engine, daemon):
    prompt = prompt_for(engine)
    engine.serve(prompt)
    whole = reload(engine, prompt)
    needed = engine.loaded_keys
    assert len(needed) >= BLOCKS
    for engine.lost_key in needed:
        empty(engine, daemon)
        engine.serve(prompt)
        reply = reload(engine, prompt)
        assert not reply.wrong_layers
        assert reply.skipped_tokens < whole.skipped_tokens
