"""A vLLM that the connector has never seen: what is admitted, and what keeps that safe."""

import abc
import ast
import dataclasses
import os
import re
from pathlib import Path
from unittest import mock

import pydantic
import pytest
import vllm
from vllm import envs
from vllm.config import ModelConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

import kvcache_connector
from kvcache_connector.vllm import entry
from kvcache_connector.vllm.compat import requirements
from kvcache_connector.vllm.identity import block_hashes, unknown_settings
from kvcache_connector.vllm.identity.contents import Contents
from tests import simulation
from tests.simulated_caches import FULL, HAS_MANAGERS, MLA, STATE, WINDOW
from tests.simulation import BLOCK, OLDEST, make_config, make_request
from tests.support import fresh_prompt

HIT = 4 * BLOCK
PROMPT = fresh_prompt(HIT + 5)
RELEASE = re.sub(r"^(\d+\.\d+).*", r"\1", vllm.__version__)
KNOWN_RELEASES = ["0.19", *(f"0.{minor}" for minor in range(30, 37))]

# As the first connector for each release made them. Users have blocks stored under such keys.
STORED_KEYS = {
    "0.19": "2269bd4b690b36bf 8de0cba50b22ae99",
    "0.32": "a9c0a780d8e834c2 5a491c8ed8e7bb50 bee7b8b949c9cc37 34e4c02be41e3914 2a09a9fe556c915b",
    "0.35": "b7e16f4b2981dcfd d34156ad820f2939 c57791dc3e386057 5443845be118b92d 1486b642e6b7aab9",
}


@pytest.mark.skipif(RELEASE not in ("0.19", "0.32", "0.35"), reason="no connector cached it then")
@pytest.mark.usefixtures("plain_cpu")
def test_keys_are_those_that_users_have_stored(daemon, simulate, monkeypatch):
    def without_transformers_version(config):
        config.model_config.hf_config.to_dict = lambda: {"model_type": "llama"}

    def last_keys(**options):
        transfer = {"kv_connector_extra_config": {"socket": daemon.socket, "weights_id": "w"}}
        engine = simulate(transfer=transfer, adjust=without_transformers_version, **options)
        request = make_request(list(range(HIT)), cache_salt="salt")
        chains = engine.scheduler.connector._scheduler._keys.for_request(request, Contents()).chains
        return [chain.keys(3, 4).hex()[:16] for chain in chains]

    monkeypatch.setattr(vllm, "__version__", f"{RELEASE}.0")
    found = last_keys() + last_keys(caches=[MLA], ranks=2)
    found += [] if OLDEST else last_keys(caches=[FULL, WINDOW, STATE], ranks=2, stages=2)
    assert found == STORED_KEYS[RELEASE].split()


@pytest.mark.skipif(RELEASE not in KNOWN_RELEASES, reason="it may have anything")
def test_a_known_release_has_no_unknown_setting_or_hashed_input(model, socket):
    drafting = {"method": "ngram", "num_speculative_tokens": 2}
    config = make_config(model, socket, enable_lora=True, speculative_config=drafting)
    with mock.patch.dict(os.environ, dict.fromkeys(envs.environment_variables, "")):
        assert unknown_settings.find(config) == {}
    assert block_hashes.unknown_names(make_request(PROMPT)) == set()


@pytest.mark.parametrize("version", ["0.99.0", "1.0.0rc1.dev7+g0123abc", "dev"])
def test_any_number_is_cached_and_shares_nothing_with_another(
    daemon, simulate, monkeypatch, version
):
    simulate().attached().serve(PROMPT)
    monkeypatch.setattr(vllm, "__version__", version)
    assert [simulate().attached().serve(PROMPT) for _ in range(2)] == [0, HIT]


def with_field(value, name, default, given):
    """Turns a dataclass's instance into one of a later release, which has one more field."""
    kind = type(value)
    field = (name, object, dataclasses.field(default=default, kw_only=True))
    frozen = kind.__dataclass_params__.frozen
    later = dataclasses.make_dataclass(kind.__name__, [field], bases=(kind,), frozen=frozen)
    later = object.__new__(later)
    known = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    for key, item in (known | getattr(value, "__dict__", {}) | {name: given}).items():
        object.__setattr__(later, key, item)
    return later


@pytest.mark.parametrize("section", ["cache_config", "attention_config", "model_config"])
def test_engines_share_only_if_an_unknown_setting_agrees(daemon, simulate, section):
    def hit(value):
        def adjust(config):
            setattr(config, section, with_field(getattr(config, section), "scaling", None, value))

        return simulate(adjust=adjust).attached().serve(PROMPT, variant=str(value))

    assert [hit(1), hit(2), hit(1), hit({"b", "a"})] == [0, 0, HIT, 0]


def test_what_vllm_measures_or_draws_at_each_start_is_not_a_setting():
    @pydantic.dataclasses.dataclass
    class Later:
        scaling: int = 1
        layers: list[int] = pydantic.Field(default_factory=list)
        buffer_name: str = pydantic.Field(default_factory=lambda: os.urandom(8).hex())
        seconds: float = dataclasses.field(default=0, init=False)
        pages: int = pydantic.Field(default=0, init=False)

    assert unknown_settings.find(Later()) == {"scaling": 1, "layers": []}


def test_engines_share_only_if_an_unknown_variable_agrees(daemon, simulate, monkeypatch):
    monkeypatch.setitem(envs.environment_variables, "VLLM_PACK_KEYS", lambda: None)

    def hit(value):
        monkeypatch.setenv("VLLM_PACK_KEYS", value)
        monkeypatch.setenv("VLLM_SERVICE_PORT", os.urandom(4).hex())  # vLLM does not read it.
        return simulate().attached().serve(PROMPT, variant=value)

    assert [hit("0"), hit("1"), hit("0")] == [0, 0, HIT]


def steer_by_extra_keys(monkeypatch):
    known = kv_cache_utils.generate_block_hash_extra_keys

    def extra_keys(request, start, stop, media):
        keys, media = known(request, start, stop, media)
        steering = (request.sampling_params.extra_args or {}).get("steering")
        return (keys, steering if start >= 2 * BLOCK else None), media

    monkeypatch.setattr(kv_cache_utils, "generate_block_hash_extra_keys", extra_keys)


def steer_by_the_request(monkeypatch):
    known = Request.update_block_hashes

    def update(request):
        done = len(request.block_hashes)
        known(request)
        if done <= 2 < len(request.block_hashes):
            steering = request.sampling_params.extra_args["steering"].encode()
            request.block_hashes[2:] = [own + steering for own in request.block_hashes[2:]]

    monkeypatch.setattr(Request, "update_block_hashes", update)


@pytest.mark.parametrize("steer", [steer_by_extra_keys, steer_by_the_request])
def test_keys_part_where_vllms_hashes_part_on_an_unknown_input(
    daemon, simulate, monkeypatch, steer
):
    def hit(steering):
        sampling = {"extra_args": {"steering": steering}}
        return simulate().attached().serve(PROMPT, sampling=sampling)

    steer(monkeypatch)
    assert [hit("left"), hit("right"), hit("left"), hit("right")] == [0, 2 * BLOCK, HIT, HIT]


def test_an_unknown_input_is_covered_in_generated_blocks_too(daemon, simulate, monkeypatch):
    steer_by_extra_keys(monkeypatch)
    left, right = ({"sampling": {"extra_args": {"steering": way}}} for way in ("left", "right"))
    engine = simulate().attached()
    answered = list(engine.complete(PROMPT[: 2 * BLOCK + 5], 2 * BLOCK, **left).all_token_ids)
    assert [engine.serve(answered, **left), engine.serve(answered, **right)] == [HIT, 2 * BLOCK]


def hits_with_changed_group(simulate, monkeypatch, change):
    def describe(caches, pages, config, stage=None, known=simulation.describe):
        kv_cache = known(caches, pages, config, stage)
        if stage is not None:
            kv_cache.kv_cache_groups[0] = change(kv_cache.kv_cache_groups[0])
        return kv_cache

    with monkeypatch.context() as patch:
        patch.setattr(simulation, "describe", describe)
        engine, prompt = simulate().attached(), fresh_prompt(HIT + 5)
    return [engine.serve(prompt), engine.serve(prompt)]


def in_group(group, given):
    return with_field(group, "ring_tokens", 0, given)


def in_manager(group, given):
    policy = group.manager_config
    params = with_field(policy.params, "ring_tokens", 0, given)
    return dataclasses.replace(group, manager_config=dataclasses.replace(policy, params=params))


@pytest.mark.parametrize("place", [in_group, in_manager][: 1 + HAS_MANAGERS])
def test_a_group_that_uses_an_unknown_field_is_refused(
    daemon, simulate, monkeypatch, warnings, place
):
    assert hits_with_changed_group(simulate, monkeypatch, lambda group: place(group, 0)) == [0, HIT]
    assert hits_with_changed_group(simulate, monkeypatch, lambda group: place(group, 64)) == [0, 0]
    (warning,) = warnings
    assert "CACHING IS OFF" in warning
    assert "ring_tokens=64" in warning


def test_a_setting_that_is_read_at_start_and_is_gone_turns_caching_off(
    daemon, simulate, monkeypatch, warnings
):
    engine = simulate(adjust=lambda _: monkeypatch.delattr(ModelConfig, "architecture"))
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, 0]
    assert "architecture" in warnings[0]


def without_a_hook(patch):
    patch.delattr(KVConnectorBase_V1, "get_block_ids_with_load_errors")
    return "lacks KVConnectorBase_V1.get_block_ids_with_load_errors"


def without_its_caller(patch):
    calls = requirements._connector_calls() - {"build_connector_worker_meta"}
    patch.setattr(requirements, "_connector_calls", lambda: calls)
    return "never calls the connector's build_connector_worker_meta"


def without_a_method(patch):
    patch.delattr(BlockPool, "touch")
    return "lacks BlockPool.touch"


def with_another_argument(patch):
    def hook(self, request, blocks, num_external_tokens, first_token=0): ...

    patch.setattr(KVConnectorBase_V1, "update_state_after_alloc", abc.abstractmethod(hook))
    return "calls update_state_after_alloc with (self, request, blocks, num_external_tokens, first"


def with_a_new_duty(patch):
    from kvcache_connector.vllm.connector import KVCacheConnector

    duties = KVConnectorBase_V1.__abstractmethods__ | {"lend"}
    patch.setattr(KVConnectorBase_V1, "__abstractmethods__", duties)
    patch.setattr(KVCacheConnector, "__abstractmethods__", {"lend"})
    return "requires the hook lend"


CHANGES = [without_a_hook, without_its_caller, without_a_method]


@pytest.mark.parametrize("change", [*CHANGES, with_another_argument, with_a_new_duty])
def test_a_changed_interface_serves_uncached_and_is_named(
    daemon, simulate, monkeypatch, warnings, change
):
    with monkeypatch.context() as patch:
        named = change(patch)
        patch.setattr(entry, "refusal", entry.refusal.__wrapped__)
        monkeypatch.setattr(simulation, "KVCacheConnector", kvcache_connector.KVCacheConnector)
        engine = simulate()
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, 0]
    (warning,) = warnings
    assert "CACHING IS OFF" in warning
    assert named in warning


def test_a_field_counts_only_if_the_class_or_its_instances_have_it():
    owner = "vllm.v1.request:Request"
    names = ["num_tokens", "cache_salt", "salt", "max"]
    assert [requirements.has(owner, name) for name in names] == [True, True, False, False]
    assert not requirements.has("vllm.v1.nowhere:Request", "cache_salt")


def test_a_call_to_another_kind_of_connector_does_not_count():
    source = "self.connector.a(); self.ec_connector.b(); budget.c(); get_kv_transfer_group().d()"
    assert requirements.hooks_called_in(source) == ["a", "d"]


def test_every_field_that_the_connector_reads_of_a_request_is_required():
    def is_request(node):
        return getattr(node, "id", getattr(node, "attr", None)) == "request"

    sources = Path(entry.__file__).parent.rglob("*.py")
    nodes = (node for source in sources for node in ast.walk(ast.parse(source.read_text())))
    read = {node.attr for node in nodes if type(node) is ast.Attribute and is_request(node.value)}
    listed = re.findall(r"\w+", Path(requirements.__file__).read_text())
    assert "cache_salt" in read
    assert read <= set(listed)
