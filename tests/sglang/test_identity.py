"""What goes into a key, and what is served uncached."""

import os
import shutil
import time
from unittest import mock

import pytest
import torch
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache import memory_pool
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from harness import small_models
from tests.conftest import SHAPE
from tests.support import fresh_prompt, idle_status

LENGTH, HIT = 129, 128
BY_FILES = {"weights_id": None}


@pytest.fixture
def just_started(monkeypatch):
    """Returns a function that makes this process count as one that has just started."""

    def restart():
        time.sleep(0.02)  # A file's times are a few milliseconds coarse.
        now = time.time_ns()
        monkeypatch.setattr("kvcache_connector.sglang.engine.started_ns", lambda: now)

    return restart


def use_weights(engine, name):
    for rank in engine.ranks:
        rank.weights = name


def test_weights_are_known_by_their_content(daemon, simulate, tmp_path, just_started):
    folder, prompt = small_models.write(tmp_path / "model", SHAPE), fresh_prompt(LENGTH)
    copy = shutil.copytree(folder, tmp_path / "copy")
    just_started()
    assert simulate(model=folder, linker=BY_FILES).serve(prompt) == 0
    assert simulate(model=copy, linker=BY_FILES).serve(prompt) == HIT
    small_models.write(folder, SHAPE, seed=1)
    just_started()
    assert simulate(model=folder, linker=BY_FILES).serve(prompt) == 0


def test_weights_that_changed_during_the_start_are_refused(
    daemon, simulate, tmp_path, just_started, warnings
):
    just_started()
    time.sleep(0.02)
    engine = simulate(model=small_models.write(tmp_path / "model", SHAPE), linker=BY_FILES)
    prompt = fresh_prompt(LENGTH)
    assert [engine.serve(prompt), engine.reload(prompt)] == [0, 0]
    assert "have changed since SGLang started; set weights_id" in warnings[0]


@pytest.mark.parametrize(
    ("other", "hit"),
    [
        ({"flags": {"kv_cache_dtype": "fp8_e5m2"}}, 0),
        ({"flags": {"attention_backend": "triton"}}, 0),
        ({"flags": {"quantization": "fp8"}}, 0),
        ({"flags": {"json_model_override_args": '{"rope_theta": 1}'}}, 0),
        ({"linker": {"weights_id": "other"}}, 0),
        ({"kind": "heads before tokens"}, 0),
        ({"ranks": 2}, 0),
        ({"flags": {"port": 1, "max_total_tokens": 99, "random_seed": 7, "dp_size": 2}}, HIT),
    ],
    ids=str,
)
def test_engines_share_only_if_their_bytes_agree(daemon, simulate, other, hit):
    prompt = fresh_prompt(LENGTH)
    simulate().serve(prompt)
    engine = simulate(**other)
    assert [engine.serve(prompt), engine.reload(prompt)] == [hit, HIT]


@pytest.mark.parametrize(("variable", "hit"), [("SGLANG_USE_AITER", 0), ("SGLANG_LOG_MS", HIT)])
def test_sglangs_variables_count_unless_they_are_harmless(daemon, simulate, variable, hit):
    prompt = fresh_prompt(LENGTH)
    simulate().serve(prompt)
    with mock.patch.dict(os.environ, {variable: "0"}):
        assert simulate().serve(prompt) == hit


def test_salts_and_extra_keys_keep_prompts_apart(daemon, simulate):
    engine, prompt = simulate(), fresh_prompt(LENGTH)
    requests = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    requests.append({"cache_salt": "a", "extra_key": "a"})
    assert [engine.reload(prompt, **fields) for fields in requests] == [0] * 5
    assert [engine.reload(prompt, **fields) for fields in requests] == [HIT] * 5


def test_every_bit_of_a_media_token_counts(daemon, simulate):
    engine, text = simulate(), fresh_prompt(LENGTH)
    first, second = (text[:70] + [digest] * 8 + text[78:] for digest in (1 << 61, 3 << 60))
    assert [engine.reload(prompt) for prompt in (first, second, first, second)] == [0, 64, HIT, HIT]


def test_media_that_clients_may_name_is_not_shared_with_other_engines(daemon, simulate):
    flags, prompt = {"trust_mm_content_hashes": True}, fresh_prompt(LENGTH)
    engine, salt = simulate(flags=flags), {"cache_salt": "sglang-mm-v1:digest"}
    assert [engine.serve(prompt, **salt), engine.reload(prompt, **salt)] == [0, HIT]
    assert engine.serve(prompt) == 0
    other = simulate(flags=flags)
    assert [other.serve(prompt, **salt), other.serve(prompt)] == [0, HIT]
    # SGLang sets no salt if the tokens themselves tell the media apart.
    prompt[70:78] = [1 << 61] * 8
    with mock.patch("sglang.srt.managers.req.media_kv_namespace_identities", return_value=None):
        assert [own.reload(prompt) for own in (engine, engine, other)] == [64, HIT, 64]


def rope(library, kind, limit):
    """A real RoPE module whose model was first trained on `limit` tokens."""
    scaling = {"rope_type": kind, "factor": 2.0}
    if kind == "longrope":
        scaling |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        scaling |= {"original_max_position_embeddings": limit}
    longest = 2 * limit if kind == "longrope" else limit
    if library == "sglang":
        module = get_rope(8, 8, longest, 10000, rope_scaling=scaling)
        key = torch.ones(2, 8)
        forward = getattr(module, "forward_native", module.forward)
        return module, lambda positions: forward(positions, key, key)[1][0]
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "max_position_embeddings": longest}
    config = LlamaConfig(**sizes, rope_parameters={**scaling, "rope_theta": 1e4})
    module = LlamaRotaryEmbedding(config)
    return module, lambda positions: module(torch.ones(1), positions[None])[0][0, 0]


@pytest.mark.parametrize(
    ("library", "kind", "limit", "hit"),
    [
        *(("sglang", "longrope", 2048, 0), ("sglang", "longrope", 4096, HIT)),
        *(("transformers", "longrope", 2048, 0), ("transformers", "longrope", 4096, HIT)),
        *(("transformers", "dynamic", 2048, 0), ("transformers", "dynamic", 4096, HIT)),
        ("sglang", "dynamic", 2048, HIT),
    ],
)
def test_a_rope_is_cached_only_if_later_tokens_cannot_change_it(
    daemon, simulate, warnings, library, kind, limit, hit
):
    simulate()  # SGLang makes a RoPE only once its settings have been published.
    module, first_rotation = rope(library, kind, limit)
    short, long = (first_rotation(torch.tensor([100, last])) for last in (101, 4095))
    assert torch.equal(short, long) == bool(hit)
    engine, prompt = simulate(layers=[module]), fresh_prompt(LENGTH)
    assert [engine.serve(prompt), engine.reload(prompt)] == [0, hit]
    assert ["set --context-length 2048" in text for text in warnings] == [True] * (not hit)


@pytest.mark.parametrize(
    "update",
    [
        *("UpdateWeightFromDiskReqInput", "UpdateWeightsFromTensorReqInput"),
        *("UpdateWeightsFromDistributedReqInput", "UpdateWeightsFromIPCReqInput"),
        *("BeginWeightUpdateReqInput", "EndWeightUpdateReqInput", "PluginWeightUpdateReqInput"),
        *("CheckWeightsReqInput", "ReleaseMemoryOccupationReqInput"),
    ],
)
def test_each_way_to_change_the_weights_starts_new_keys(daemon, simulate, update):
    flags, prompt = {"enable_memory_saver": True}, fresh_prompt(LENGTH)
    engines = [simulate(ranks=2, flags=flags) for _ in range(2)]
    assert [engine.serve(prompt) for engine in engines] == [0, HIT]
    for weights, engine in enumerate([*engines, engines[0]]):
        engine.send(update, action="reset_tensors", tags=None)
        use_weights(engine, weights)
        assert [engine.reload(prompt), engine.reload(prompt)] == [0, HIT]


def test_reading_the_weights_keeps_the_keys(daemon, simulate):
    engine, prompt = simulate(), fresh_prompt(LENGTH)
    engine.serve(prompt)
    engine.send("GetWeightsByNameReqInput")
    engine.send("CheckWeightsReqInput", action="checksum")
    engine.send("ReleaseMemoryOccupationReqInput", tags=["kv_cache"])
    assert engine.reload(prompt) == HIT


def test_nothing_is_stored_on_top_of_old_weights_until_a_flush(daemon, simulate, warnings):
    engine, prompt = simulate(), fresh_prompt(2 * HIT + 1)
    engine.serve(prompt[:LENGTH])
    stored = idle_status(daemon)["stored_bytes"]
    engine.send("UpdateWeightsFromTensorReqInput")
    assert engine.serve(prompt) == HIT
    assert idle_status(daemon)["stored_bytes"] == stored
    assert "awaits a flush" in warnings[0]
    use_weights(engine, "new")
    assert [engine.reload(prompt), engine.reload(prompt)] == [0, 2 * HIT]


def test_a_load_that_spans_an_update_does_not_reach_the_new_keys(daemon, simulate):
    engine, prompt = simulate(), fresh_prompt(2 * HIT + 1)
    engine.serve(prompt[:LENGTH])
    engine.flush()
    request = engine.add(prompt)
    engine.ranks[0].chunked_req = object()  # Beside a running request, the load goes on.
    engine.send("UpdateWeightsFromTensorReqInput")
    assert engine.run(request) == HIT
    use_weights(engine, "new")
    assert engine.reload(prompt) == 0


def test_an_update_while_the_linker_is_detached_is_not_missed(daemon, simulate):
    engine, prompt = simulate(), fresh_prompt(LENGTH)
    engine.serve(prompt)
    (rank,) = engine.ranks

    def attach_again():
        assert engine.attach(True) == [(True, "External linker attached.")]

    engine.attach(False)
    attach_again()
    assert engine.reload(prompt) == HIT
    engine.attach(False)
    engine.send("UpdateWeightsFromTensorReqInput")
    rank.weights = "new"
    attach_again()
    assert [engine.reload(prompt), engine.reload(prompt)] == [0, HIT]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"flags": {"speculative_algorithm": "EAGLE"}}, "the KV of a draft model (EAGLE)"),
        ({"flags": {"dllm_algorithm": "LowConfidence"}}, "diffusion"),
        ({"flags": {"elastic_ep_backend": "mooncake"}}, "elastic"),
        ({"flags": {"load_format": "remote"}, "linker": BY_FILES}, "set weights_id"),
        ({"pool_class": type("NewPool", (memory_pool.MHATokenToKVPool,), {})}, "in a NewPool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_keyed_is_served_uncached(daemon, simulate, warnings, options, reason):
    engine, prompt = simulate(ranks=2, **options), fresh_prompt(LENGTH)
    assert [engine.serve(prompt), engine.serve(prompt), engine.reload(prompt)] == [0, HIT, 0]
    assert len(warnings) == 2
    assert all("CACHING IS OFF" in text and reason in text for text in warnings)
    assert idle_status(daemon)["stored_bytes"] == 0


def test_another_release_of_sglang_is_served_uncached(daemon, simulate, warnings, monkeypatch):
    monkeypatch.setattr("sglang.version.__version__", "1.1.0")
    engine, prompt = simulate(), fresh_prompt(LENGTH)
    assert [engine.serve(prompt), engine.reload(prompt)] == [0, 0]
    assert "supports SGLang 1.0, not 1.1.0" in warnings[0]


def test_a_misspelt_setting_stops_the_engine(simulate):
    with pytest.raises(ValueError, match=r"linker_extra_config .* did you mean 'weights_id'"):
        simulate(linker={"weight_id": "a"})
