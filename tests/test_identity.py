"""Whatever changes KV keeps entries apart, and nothing else does."""

import shutil

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1 import kv_cache_interface

from harness import small_models
from kvcache_connector.client.fingerprint import Checkpoint
from kvcache_connector.client.jobs import Namespace
from kvcache_connector.vllm.identity.contents import Contents
from kvcache_connector.vllm.identity.keys import KeyFactory
from tests.conftest import SHAPE
from tests.simulated_caches import FULL, STATE, WINDOW, Cache
from tests.simulation import BLOCK, OLDEST, Simulation, make_config, make_request
from tests.support import fresh_prompt, write_adapter

ROPE = {"rope_type": "default", "rope_theta": 5e5}
HIT = 4 * BLOCK
PROMPT = fresh_prompt(HIT + 5)


def kv_dtype(name):
    return lambda config: setattr(config.cache_config, "cache_dtype", name)


def test_settings_that_change_kv_do_not_share(daemon, simulate):
    variants = [
        {},
        {"engine_args": {"dtype": "bfloat16"}},
        {"engine_args": {"dtype": "float16"}},
        {"engine_args": {"hf_overrides": {"rope_parameters": ROPE}}},
        {"engine_args": {"dtype": "bfloat16"}, "adjust": kv_dtype("fp8_e4m3")},
        {"engine_args": {"dtype": "bfloat16"}, "adjust": kv_dtype("fp8_e5m2")},
        {"engine_args": {"load_format": "dummy"}},
        {"transfer": {"kv_connector_extra_config": {"socket": daemon.socket, "weights_id": "a"}}},
        {"ranks": 2},
        {"pages_outermost": True},
        {"engine_args": {"weight_transfer_config": {"backend": "nccl"}}},
    ]
    for variant in variants:
        engine = simulate(**variant).attached()
        assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT], variant


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8])
def test_fp8_pages_come_back_byte_for_byte(daemon, simulate, dtype):
    """The model's hashes make every bit pattern, NaNs among them."""

    class InFp8(Simulation):
        def _registered(self, tensor):
            return tensor.view(dtype)

    options = {"engine_args": {"dtype": "bfloat16"}, "adjust": kv_dtype("fp8")}
    engine = simulate(kind=InFp8, caches=[Cache(dtype=dtype)], ranks=2, **options).attached()
    prompt = fresh_prompt(20 * BLOCK + 5)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 20 * BLOCK]


def test_pool_size_context_limit_and_path_do_not_matter(daemon, simulate, model, tmp_path):
    simulate().attached().serve(PROMPT)
    copy = shutil.copytree(model, tmp_path / "copy")
    engine = simulate(model=copy, pages=17, engine_args={"max_model_len": 512, "seed": 7})
    assert engine.attached().serve(PROMPT) == HIT


def test_new_weights_at_the_same_path_miss(daemon, simulate, tmp_path):
    for seed, hit in ((1, 0), (2, 0), (1, HIT)):
        engine = simulate(model=small_models.write(tmp_path / "model", SHAPE, seed)).attached()
        engine.weights = seed
        assert engine.serve(PROMPT) == hit


def test_weights_replaced_during_start_up_turn_caching_off(daemon, tmp_path, warnings):
    config = make_config(small_models.write(tmp_path / "model", SHAPE), daemon.socket)
    small_models.write(tmp_path / "model", SHAPE, seed=1)
    engine = Simulation(config)
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, 0]
    assert "have changed since vLLM started; set weights_id" in warnings[0]
    engine.close()


def test_a_reset_ends_hits_on_all_that_came_before(daemon, simulate):
    engine = simulate().attached()
    engine.serve(PROMPT)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.weights += 1
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    assert simulate().attached().serve(PROMPT) == HIT


def test_a_request_that_is_kept_through_a_reset_stores_nothing_more(daemon, simulate):
    engine = simulate().attached()
    request = engine.add(PROMPT, max_tokens=2 * BLOCK)
    engine.step_until(lambda: request.num_output_tokens > 5 and daemon.status()["stored_bytes"])
    engine.step_until(lambda: not engine.scheduler.connector.has_pending_push_work())
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.drain()
    assert engine.serve(list(request.all_token_ids)) == 0
    assert simulate().attached().serve(list(request.all_token_ids)) == HIT


def assert_uncached(engine, warnings, reason):
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, 0]
    assert "CACHING IS OFF" in warnings[0]
    assert reason in warnings[0]


def test_an_unknown_kind_of_cache_is_served_uncached(daemon, simulate, warnings):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    name = "ChunkedLocalAttentionSpec" if OLDEST else "HiddenStateCacheSpec"
    spec = getattr(kv_cache_interface, name)(
        **shape, **{"attention_chunk_size": 512} if OLDEST else {}
    )
    assert_uncached(simulate(spec=spec), warnings, "a sliding window" if OLDEST else name)


def test_a_tensor_in_no_group_is_served_uncached(daemon, simulate, warnings):
    assert_uncached(simulate(extra_tensors={"index": torch.zeros(64, 4)}), warnings, "of index")


def set_field(section, name, value):
    return {"adjust": lambda config: setattr(getattr(config, section), name, value)}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"caches": [FULL, WINDOW]}, "cannot recover from a failed load"),
        ({"caches": [WINDOW]}, "cannot recover from a failed load"),
        ({"caches": [STATE]}, "cannot recover from a failed load"),
        ({"ranks": 2, "stages": 2}, "each pipeline stage"),
        (set_field("model_config", "enable_sleep_mode", True), "in sleep"),
        (set_field("scheduler_config", "policy", "priority"), "higher priority"),
    ],
)
def test_what_only_the_oldest_release_cannot_cache(daemon, simulate, warnings, options, reason):
    engine = simulate(**options).attached()
    if OLDEST:
        assert_uncached(engine, warnings, reason)
    else:
        assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]


def test_salts_and_adapters_have_entries_of_their_own(daemon, simulate, tmp_path):
    x, y = write_adapter(tmp_path / "x", b"x"), write_adapter(tmp_path / "y", b"y")
    engine = simulate().attached()
    variants = {
        "": {},
        "salt a": {"cache_salt": "a"},
        "salt b": {"cache_salt": "b"},
        "x": {"lora_request": LoRARequest("a", 1, str(x))},
        "y": {"lora_request": LoRARequest("a", 2, str(y))},
    }
    for hit in (0, HIT):
        for name, fields in variants.items():
            assert engine.serve(PROMPT, variant=name, **fields) == hit
    assert engine.serve(PROMPT, cache_salt="") == HIT
    renamed = LoRARequest("other", 9, str(shutil.copytree(x, tmp_path / "z")))
    assert simulate().attached().serve(PROMPT, variant="x", lora_request=renamed) == HIT


def test_an_adapter_replaced_in_a_running_engine_is_not_cached(
    daemon, simulate, tmp_path, warnings
):
    lora = LoRARequest("a", 1, str(write_adapter(tmp_path / "x", b"old")))
    engine = simulate().attached()
    engine.serve(PROMPT, lora_request=lora)
    write_adapter(tmp_path / "x", b"new")
    assert [engine.serve(PROMPT, lora_request=lora) for _ in range(2)] == [0, 0]
    assert "'a' was replaced" in warnings[0]


def test_an_adapter_newer_than_the_engine_stays_with_that_engine(daemon, simulate, tmp_path):
    engine = simulate().attached()
    lora = LoRARequest("a", 1, str(write_adapter(tmp_path / "x", b"late")))
    assert [engine.serve(PROMPT, lora_request=lora) for _ in range(2)] == [0, HIT]
    assert simulate().attached().serve(PROMPT, lora_request=lora) == 0


def test_adapters_that_can_be_swapped_stay_with_their_engine(
    daemon, simulate, tmp_path, monkeypatch
):
    lora = LoRARequest("a", 1, str(write_adapter(tmp_path / "x", b"x")))
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    for engine in (simulate().attached(), simulate().attached()):
        assert [engine.serve(PROMPT, lora_request=lora) for _ in range(2)] == [0, HIT]


def test_a_link_or_folder_moved_into_place_counts_as_a_change(tmp_path):
    old, new = write_adapter(tmp_path / "old", b"1"), write_adapter(tmp_path / "new", b"2")
    (old / "notes.txt").touch()
    moment = (old / "notes.txt").stat().st_ctime_ns + 1
    while (tmp_path / "clock").touch() or (tmp_path / "clock").stat().st_ctime_ns < moment:
        pass
    (old / "later.log").touch()
    assert not Checkpoint.scan(old).changed_since(moment)
    (tmp_path / "link").symlink_to(old)
    assert Checkpoint.scan(tmp_path / "link").changed_since(moment)
    assert Checkpoint.scan(new.rename(tmp_path / "moved")).changed_since(moment)


def picture(name, shade, values=BLOCK):
    """The fields of a request whose third block has this picture."""
    data = MultiModalKwargsItem.dummy(values)
    data["dummy"].data.fill_(shade)
    image = MultiModalFeatureSpec(data, "image", name, PlaceholderRange(2 * BLOCK + 3, BLOCK))
    return {"mm_features": [image]}


@pytest.fixture
def seeing(daemon, simulate):
    def start():
        engine = simulate().attached()
        add = engine.scheduler.add_request

        def add_without_an_encoder(request):
            # The simulated model has no encoder, and the scheduler would wait for encoder budget.
            request.__class__ = type("Request", (type(request),), {"has_encoder_inputs": False})
            add(request)

        engine.scheduler.add_request = add_without_an_encoder
        return engine

    return start


@pytest.mark.parametrize("name", ["photo-1", "a" * 64], ids=["a uuid", "like a hash"])
def test_a_picture_is_known_by_its_content_whatever_it_is_called(seeing, name):
    hits = [seeing().serve(PROMPT, **picture(name, shade)) for shade in (1, 2, 1)]
    assert hits == [0, 2 * BLOCK, HIT]


def test_a_name_that_one_engine_has_had_for_two_pictures_is_not_cached(seeing, warnings):
    engine = seeing()
    assert [engine.serve(PROMPT, **picture("a", shade)) for shade in (1, 2, 1)] == [0, 0, 0]
    assert "two different items" in warnings[0]
    assert seeing().serve(PROMPT, **picture("a", 2)) == 2 * BLOCK


def test_a_picture_that_is_only_described_is_not_cached(seeing, warnings):
    assert [seeing().serve(PROMPT, **picture("a", 1, values=3)) for _ in range(2)] == [0, 0]
    assert "did not reach the scheduler" in warnings[0]


class TestMediaAndEmbeddings:
    @pytest.fixture
    def keys(self, model, socket):
        return KeyFactory(make_config(model, socket), Namespace(bytes(32), "m", BLOCK, (1,)))

    @staticmethod
    def shared_blocks(first, second):
        return sum(first.keys(i, i + 1) == second.keys(i, i + 1) for i in range(len(first)))

    def test_images_part_at_their_first_block_if_their_place_or_identifier_differs(self, keys):
        def chain(identifier, offset=2 * BLOCK):
            place = PlaceholderRange(offset, BLOCK)
            image = MultiModalFeatureSpec(None, "image", identifier, place, mm_hash="a" * 64)
            return keys.for_request(
                make_request(PROMPT, mm_features=[image]), Contents(media=[b"x"])
            ).chains[0]

        assert self.shared_blocks(chain("cropped"), chain("cropped")) == 4
        assert self.shared_blocks(chain("cropped"), chain("padded")) == 2
        assert self.shared_blocks(chain("cropped"), chain("cropped", 2 * BLOCK + 1)) == 2

    def test_images_with_different_names_have_different_keys(self, keys):
        def chain(name):
            place = PlaceholderRange(2 * BLOCK, BLOCK)
            image = MultiModalFeatureSpec(None, "image", "one identifier", place, mm_hash=name)
            request = make_request(PROMPT, mm_features=[image])
            return keys.for_request(request, Contents(media=[b"x"])).chains[0]

        assert self.shared_blocks(chain("a" * 64), chain("a" * 64)) == 4
        assert self.shared_blocks(chain("a" * 64), chain("b" * 64)) == 2

    def test_embeddings_part_at_the_first_block_that_differs(self, keys):
        original = torch.ones(HIT, 8, dtype=torch.bfloat16)
        changed = original.clone()
        changed[3 * BLOCK + 1, 5] = 2
        first, same, different = (
            keys.for_request(make_request(None, prompt_embeds=embeddings), Contents()).chains[0]
            for embeddings in (original, original.clone(), changed)
        )
        assert (self.shared_blocks(first, same), self.shared_blocks(first, different)) == (4, 3)
