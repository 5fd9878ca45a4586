"""Speculative decoding: drafts are never stored, and a draft model's KV is."""

import pytest
import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from harness import small_models
from kvcache_connector.client.jobs import Namespace
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.identity.contents import Contents
from kvcache_connector.vllm.identity.keys import KeyFactory
from tests.conftest import SHAPE
from tests.simulated_caches import DRAFT, FULL, STATE, WINDOW, Cache
from tests.simulation import (
    BLOCK,
    PAGE_BYTES,
    both_schedulers,
    make_config,
    make_request,
    refused_on_oldest,
)
from tests.support import fresh_prompt

NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}


def drafting_by(method, draft_config, modules=1):
    """Sets the method of speculation without vLLM's checks, which would load the draft's code."""

    def adjust(config):
        speculation = config.speculative_config
        speculation.method, speculation.draft_model_config = method, draft_config.model_config
        if modules > 1:
            draft = draft_config.model_config.hf_config
            draft.num_nextn_predict_layers = draft.n_predict = modules
        if hasattr(config, "_resolve_num_hash_lookahead_tokens"):
            config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()

    return adjust


@pytest.fixture
def speculate(simulate, model, socket):
    def start(method="eagle", draft=model, modules=1, **options):
        adjust = drafting_by(method, make_config(draft, socket), modules)
        engine = simulate(engine_args=NGRAM, adjust=adjust, **options)
        engine.speculates = True
        return engine

    return start


def test_rejected_drafts_are_never_stored(daemon, simulate):
    engine = simulate(engine_args=NGRAM).attached()
    request = engine.add(fresh_prompt(5), max_tokens=4 * BLOCK)
    engine.step_until(lambda: request.num_output_tokens > 0)
    while not request.is_finished():
        engine.draft(request, good=1, bad=3)
        engine.step()
    engine.drain()
    assert engine.computed[request.request_id] > 2 * request.num_tokens
    assert simulate().attached().serve(list(request.all_token_ids)) == 4 * BLOCK


@both_schedulers
@pytest.mark.parametrize(
    ("method", "caches"),
    [
        ("eagle", [DRAFT]),
        ("draft_model", [FULL]),
        pytest.param("mtp", [FULL, WINDOW, DRAFT], marks=refused_on_oldest),
    ],
)
def test_a_reply_with_drafts_serves_the_next_turn(daemon, speculate, method, caches, run_ahead):
    engine = speculate(method, caches=caches, run_ahead=run_ahead).attached()
    for prompt_tokens in (BLOCK - 1, BLOCK, BLOCK + 1, 9 * BLOCK):
        first = engine.add(fresh_prompt(prompt_tokens), max_tokens=2 * BLOCK + 1)
        engine.drain()
        assert engine.computed[first.request_id] > first.num_tokens
        turn = engine.complete([*first.all_token_ids, 1, 2])
        assert engine.skipped(turn) == (first.num_tokens - 1) // BLOCK * BLOCK


@refused_on_oldest
@both_schedulers
@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_with_drafts_only_the_prompts_states_are_stored(daemon, speculate, method, run_ahead):
    caches = [STATE, DRAFT if method == "mtp" else FULL]
    engine = speculate(method, caches=caches, run_ahead=run_ahead).attached()
    for length in (4 * BLOCK - 1, 4 * BLOCK, 4 * BLOCK + 1):
        first = engine.add(fresh_prompt(length), max_tokens=3 * BLOCK)
        engine.drain()
        turn = engine.complete(list(first.all_token_ids), 2 * BLOCK)
        assert length - 2 * BLOCK < engine.cached_tokens(turn) <= length


def test_a_draft_layers_block_is_a_hit_only_before_the_same_token(daemon, speculate):
    engine, prompt = speculate(caches=[DRAFT]).attached(), fresh_prompt(4 * BLOCK)
    requests = [engine.complete([*prompt, token]) for token in (1, 1, 2, 2, 1)]
    assert [engine.cached_tokens(request) / BLOCK for request in requests] == [0, 4, 3, 4, 4]
    assert engine.serve([prompt[0] + 1, *prompt[1:], 1]) == 0


@pytest.fixture
def with_four_modules(speculate):
    def start(*other_caches, **options):
        caches = [Cache(lookahead=4), *other_caches]
        return speculate("mtp", modules=4, caches=caches, **options).attached()

    return start


@refused_on_oldest
def test_a_block_of_several_modules_is_a_hit_only_before_the_same_tokens(daemon, with_four_modules):
    engine, prompt = with_four_modules(), fresh_prompt(4 * BLOCK)
    tails = [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1, 2], [1, 1, 1, 2], [2, 1, 1, 1], [1, 1, 1]]
    requests = [engine.complete(prompt + tail) for tail in tails]
    assert [engine.cached_tokens(request) / BLOCK for request in requests] == [0, 4, 4, 3, 3, 3]
    assert [engine.cached_tokens(engine.complete([1, 2], 2 * BLOCK)) for _ in range(2)] == [0, 0]
    engine.weights += 1
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.serve(prompt)


@refused_on_oldest
@both_schedulers
def test_several_modules_store_no_kv_that_a_later_step_corrects(
    daemon, with_four_modules, run_ahead
):
    engine = with_four_modules(WINDOW, run_ahead=run_ahead)
    for prompt_tokens in range(2 * BLOCK - 2, 2 * BLOCK + 6):
        first = engine.add(fresh_prompt(prompt_tokens), max_tokens=BLOCK)
        engine.drain()
        turn = engine.complete([*first.all_token_ids, 1, 2, 3, 4, 5])
        assert engine.cached_tokens(turn) == (first.num_tokens - 4) // BLOCK * BLOCK


@refused_on_oldest
@pytest.mark.parametrize("lost", range(3))
def test_a_missing_block_of_several_modules_shortens_the_hit(daemon, with_four_modules, lost):
    engine, prompt = with_four_modules(delays=[0]), fresh_prompt(3 * BLOCK + 5)
    engine.lose_store(lost)
    assert [engine.cached_tokens(engine.complete(prompt)) / BLOCK for _ in range(3)] == [0, lost, 3]


def test_followers_do_not_queue_for_the_block_that_vllm_drops(daemon, speculate):
    engine, prompt = speculate(caches=[DRAFT], delays=[5]).attached(), fresh_prompt(4 * BLOCK + 5)
    engine.serve(prompt)
    engine.forget()
    requests = [engine.add(prompt) for _ in range(12)]
    for _ in range(40):
        engine.step()
    assert all(request.is_finished() for request in requests)
    assert min(engine.skipped(request) for request in requests) >= 3 * BLOCK
    assert daemon.status()["loaded_bytes"] == 4 * PAGE_BYTES


def test_the_draft_models_weights_keep_entries_apart(daemon, speculate, simulate, model, tmp_path):
    other, prompt = small_models.write(tmp_path / "draft", SHAPE, seed=1), fresh_prompt(BLOCK + 2)
    simulate().attached().serve(prompt)
    drafts = [("eagle", model), ("eagle", other), ("draft_model", other), ("eagle", other)]
    assert [speculate(*draft).attached().serve(prompt) for draft in drafts] == [0, 0, 0, BLOCK]


def test_media_and_embeddings_reach_back_into_the_block_before(model, socket):
    config = make_config(model, socket, **NGRAM)
    drafting_by("eagle", config)(config)
    keys, prompt = (
        KeyFactory(config, Namespace(bytes(32), "m", BLOCK, (1,))),
        fresh_prompt(3 * BLOCK),
    )

    def with_image(name):
        image = MultiModalFeatureSpec(None, "image", name * 64, PlaceholderRange(2 * BLOCK, 4))
        return keys.for_request(
            make_request(prompt, mm_features=[image]), Contents(media=[b"x"])
        ).chains[0]

    def with_embedding(value):
        embeddings = torch.ones(3 * BLOCK, 8)
        embeddings[2 * BLOCK] = value
        return keys.for_request(make_request(None, prompt_embeds=embeddings), Contents()).chains[0]

    for one, other in (map(with_image, "ab"), map(with_embedding, (1, 2))):
        assert one.keys(0, 1) == other.keys(0, 1)
        assert one.keys(1, 2) != other.keys(1, 2)


def test_other_methods_are_served_uncached(daemon, simulate, warnings, monkeypatch):
    monkeypatch.setattr(engine_config, "_SPECULATION_WITHOUT_KV", ())
    engine, prompt = simulate(engine_args=NGRAM), fresh_prompt(2 * BLOCK)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 0]
    assert "speculative decoding with ngram is not supported" in warnings[0]
