"""The identity of weights in a bucket, from given listings. tests/models has the real stores."""

import threading
import time
from types import SimpleNamespace

import pytest

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.vllm.identity import listings, weights
from kvcache_connector.vllm.identity.listings import Entry

WEIGHTS = Entry("store/models/llama/model.safetensors", 100, "first", visible_by_s=0)
CODE = Entry("store/models/llama/modeling.py", 10, "first", visible_by_s=0)


@pytest.fixture
def listed(monkeypatch):
    entries = [WEIGHTS, CODE]
    monkeypatch.setattr(listings, "_list_s3", lambda *_: list(entries))
    return entries


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the config of an engine that starts now."""

    def config(host="host", url="s3://models/llama", load_format="runai_streamer", **extra):
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / host))
        pulled = tmp_path / host / "model_streamer" / "llama"
        pulled.mkdir(parents=True, exist_ok=True)
        (pulled / "modeling.py").write_text("first")
        return SimpleNamespace(
            instance_id=str(time.time_ns() - 1),
            model_config=SimpleNamespace(model=str(pulled), model_weights=url),
            load_config=SimpleNamespace(load_format=load_format, model_loader_extra_config=extra),
            speculative_config=None,
        )

    return config


def identify(config):
    return weights.identify(config, None)


def test_the_host_the_order_and_other_objects_do_not_matter(listed, start):
    first = identify(start())
    listed[:] = [Entry("store/models/llama/README.md", 1, "new", time.time()), CODE, WEIGHTS]
    assert identify(start("other")) == first


def test_each_change_of_an_object_gives_a_new_identity(listed, start):
    variants = [
        [WEIGHTS, CODE],
        [WEIGHTS],
        [WEIGHTS, CODE._replace(version="second")],
        [WEIGHTS._replace(version="second"), CODE],
        [WEIGHTS._replace(size=101), CODE],
        [WEIGHTS._replace(location="store/others/llama/model.safetensors"), CODE],
    ]
    identities = set()
    for listed[:] in variants:
        identities.update(identify(start()))
    assert len(identities) == len(variants)


@pytest.mark.parametrize("name", ["modeling.py", "hf_quant_config.json"])
def test_a_copy_that_the_bucket_no_longer_has_counts(listed, start, tmp_path, name):
    config = start()
    first = identify(config)
    (tmp_path / "host/model_streamer/llama" / name).write_text("older")
    assert identify(config) != first


@pytest.mark.parametrize("changed", [0, 1], ids=["weights", "code"])
@pytest.mark.parametrize("after_s", [5, -5], ids=["after the start", "within the clocks' error"])
def test_an_object_that_may_be_newer_than_the_engine_is_refused(listed, start, changed, after_s):
    listed[changed] = listed[changed]._replace(visible_by_s=time.time() + after_s)
    with pytest.raises(NotCacheable, match=r"may have changed since vLLM started.*set weights_id"):
        identify(start())


def test_a_new_upload_is_accepted_only_if_it_was_seen_before_the_start(listed, start, monkeypatch):
    listed[0] = WEIGHTS._replace(visible_by_s=time.time() + 3600)
    first = start()
    for _ in range(2):
        with pytest.raises(NotCacheable, match="so new"):
            identify(first)

    later_ns = time.time_ns() + 60 * 10**9
    monkeypatch.setattr(weights, "engine_started_ns", lambda _: later_ns)
    assert identify(start())
    listed[0] = listed[0]._replace(version="second")
    monkeypatch.setattr(weights, "engine_started_ns", lambda _: int(first.instance_id))
    with pytest.raises(NotCacheable, match="so new"):
        identify(start())


def test_a_folder_without_weights_is_refused(listed, start):
    listed.remove(WEIGHTS)
    with pytest.raises(NotCacheable, match="no weight files"):
        identify(start())


def test_a_failed_listing_is_refused_without_its_token_and_the_check_does_not_list(
    start, monkeypatch
):
    def fail(*_):
        raise RuntimeError("denied: /llama?sig=secret")

    monkeypatch.setattr(listings, "_list_s3", fail)
    weights.check_can_identify(start(), None)
    with pytest.raises(NotCacheable, match=r"cannot list .*: denied: /llama; set weights_id"):
        identify(start())


def test_a_silent_store_does_not_hold_up_the_start(start, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(listings, "_list_s3", lambda *_: over.wait(30))
    monkeypatch.setattr(listings, "_TIMEOUT_S", 0.05)
    with pytest.raises(NotCacheable, match="no answer"):
        identify(start())
    over.set()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"load_format": "modelexpress"}, "loader modelexpress"),
        ({"load_format": "auto"}, "not streamed"),
        ({"url": "/weights"}, "not streamed"),
        ({"load_format": "runai_streamer_sharded", "pattern": "{rank}-{part}.st"}, "shards"),
        ({"load_format": "sharded_state", "pattern": "{rank}/{part}.safetensors"}, "shards"),
    ],
)
def test_weights_that_the_listing_would_not_cover_are_refused(start, options, reason):
    with pytest.raises(NotCacheable, match=reason):
        weights.check_can_identify(start(**options), None)


def test_a_config_from_outside_the_bucket_is_refused(start, tmp_path):
    config = start()
    config.model_config.model = str(tmp_path)
    with pytest.raises(NotCacheable, match="not streamed"):
        weights.check_can_identify(config, None)
