"""A request's salt, adapter or media keeps its blocks apart from others', and it still hits."""

import numpy as np
import pytest
from PIL import Image

from tests.conftest import SHAPE
from tests.models import zoo
from tests.models.engine import with_torch
from tests.models.rig import attached, running_daemon
from tests.support import fresh_prompt, same

_ARGS = {"enable_lora": True, "lora_dtype": "auto", "enable_prompt_embeds": True}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [str(zoo.write_adapter(folder / str(seed), SHAPE, seed)) for seed in (1, 2)]


@pytest.fixture(scope="module")
def rig(model, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    with (
        running_daemon(folder) as daemon,
        attached(model, daemon, folder / "vllm.log", **_ARGS) as started,
    ):
        yield started


def assert_kept_apart(rig, prompt, variants):
    """Each variant misses though the earlier ones are stored, and then hits its own blocks."""
    local = [rig.warm(prompt, **fields) for fields in variants]
    for fields, expected in zip(variants, local, strict=True):
        assert expected.cached_tokens == 8 * rig.block
        rig.assert_reloads(prompt, expected, **fields)
    return local


def test_each_adapter_has_its_own_blocks(rig, adapters):
    variants = [{}, {"lora": ("x", 1, adapters[0])}, {"lora": ("y", 2, adapters[1])}]
    base, first, second = assert_kept_apart(rig, rig.prompt(), variants)
    assert not any([same(base, first), same(base, second), same(first, second)])


def test_engines_know_an_adapter_by_content_and_not_by_name(rig, model, adapters, tmp_path):
    prompt = rig.prompt()
    local = rig.warm(prompt, lora=("x", 1, adapters[0]))
    with attached(model, rig.daemon, tmp_path / "vllm.log", **_ARGS) as other:
        other.compute(prompt, lora=("x", 1, adapters[1]))
        other.assert_reloads(prompt, local, lora=("renamed", 7, adapters[0]))


def test_salts_are_apart_from_each_other_and_from_an_adapters_name(rig, adapters):
    variants = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"lora": ("a", 3, adapters[0])}]
    assert_kept_apart(rig, rig.prompt(), variants)


def test_an_empty_salt_is_no_salt(rig):
    prompt = rig.prompt()
    rig.assert_reloads(prompt, rig.warm(prompt), cache_salt="")


def embeddings(rig, seed):
    rows = np.random.default_rng(seed).normal(0, 0.1, (8 * rig.block + 5, SHAPE.hidden))
    return rows.astype(np.float32)


def test_prompt_embeddings_are_keyed_by_content(rig):
    variants = [{"prompt_embeds": embeddings(rig, seed)} for seed in (1, 2)]
    assert not same(*assert_kept_apart(rig, None, variants))


def test_one_changed_embedding_ends_the_hit_before_its_block(rig):
    rig.compute(None, prompt_embeds=embeddings(rig, 3))
    changed = embeddings(rig, 3)
    changed[3 * rig.block + 1, 0] += 1
    expected = rig.compute(None, prompt_embeds=changed, cache_salt="reference")
    reply = rig.reload(None, prompt_embeds=changed)
    assert reply.cached_tokens == 3 * rig.block
    assert same(reply, expected)


def test_swapped_documents_hit_only_their_common_prefix(rig):
    system, first, second, question = *(rig.prompt(2, 0) for _ in range(3)), fresh_prompt(5)
    rig.compute(system + first + second + question)
    assert rig.reload(system + second + first + question).cached_tokens == len(system)


def picture(seed):
    shape = (zoo.IMAGE_PIXELS, zoo.IMAGE_PIXELS, 3)
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))


@pytest.fixture(scope="module")
def llava(model, tmp_path_factory):
    return with_torch(zoo.write_llava, tmp_path_factory.mktemp("llava"), model)


@pytest.fixture(scope="module")
def seeing(rig, llava, tmp_path_factory):
    log = tmp_path_factory.mktemp("images") / "vllm.log"
    with attached(llava, rig.daemon, log, skip_tokenizer_init=False) as started:
        yield started


def prompt_with_image(rig):
    return [*rig.prompt(2), zoo.IMAGE_TOKEN, *rig.prompt(3)]


@pytest.mark.parametrize("names", [None, ("0000beef", "1111beef")], ids=["hashed", "named"])
def test_another_image_hits_only_the_text_before_it(seeing, names):
    prompt = prompt_with_image(seeing)
    first, second = ({"multi_modal_data": {"image": picture(seed)}} for seed in (1, 2))
    if names:
        first["multi_modal_uuids"], second["multi_modal_uuids"] = ({"image": [n]} for n in names)
    local = seeing.warm(prompt, **first)
    assert local.cached_tokens == 6 * seeing.block
    expected = seeing.compute(prompt, cache_salt="reference", **second)
    reply = seeing.reload(prompt, **second)
    assert reply.cached_tokens == 2 * seeing.block
    assert same(reply, expected)
    assert not same(reply, local)
    seeing.assert_reloads(prompt, local, **first)


def test_another_engine_hits_the_same_image(seeing, llava, tmp_path):
    prompt, image = prompt_with_image(seeing), {"multi_modal_data": {"image": picture(3)}}
    local = seeing.warm(prompt, **image)
    with attached(llava, seeing.daemon, tmp_path / "vllm.log", skip_tokenizer_init=False) as other:
        other.assert_reloads(prompt, local, **image)


@pytest.mark.parametrize("uuid", ["photo", "f" * 64], ids=["hashed by vLLM", "like a hash"])
def test_a_uuid_that_names_another_picture_after_a_restart_misses(seeing, llava, tmp_path, uuid):
    prompt, named = prompt_with_image(seeing), {"multi_modal_uuids": {"image": [uuid]}}
    if uuid == "photo":
        named["mm_processor_kwargs"] = {"do_normalize": True}
    old, new = ({"multi_modal_data": {"image": picture(seed)}} | named for seed in (4, 5))
    local = seeing.warm(prompt, **old)
    with attached(llava, seeing.daemon, tmp_path / "vllm.log", skip_tokenizer_init=False) as other:
        reply = other.reload(prompt, **new)
        assert reply.cached_tokens == 2 * seeing.block
        assert same(reply, other.compute(prompt, cache_salt="reference", **new))
        assert not same(reply, local)
