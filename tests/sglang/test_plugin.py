"""An engine whose settings SGLang resolves to ones that allow no linker still starts."""

import json

import pytest
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.ernie55 import ERNIE5_5_MOE_ARCH
from sglang.srt.plugins import GENERAL_PLUGINS_GROUP, load_plugins_by_group
from sglang.srt.server_args import prepare_server_args

from harness.sglang.engine import linker_flags


def load_plugin():
    """Finds the plugin as SGLang does, by the installed package's entry point."""
    register, _ = load_plugins_by_group(GENERAL_PLUGINS_GROUP)["kvcache"]
    register()


@pytest.fixture
def has_linker(model, socket, monkeypatch):
    """Runs SGLang's own resolution of its flags. The plugin is not yet registered."""
    monkeypatch.setattr(resolution_hooks, "_HOOKS", {})
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def resolve(*flags, model=model):
        cpu = ["--device=cpu", "--attention-backend=torch_native", "--mem-fraction-static=0.5"]
        args = prepare_server_args([f"--model-path={model}", *cpu, *linker_flags(socket), *flags])
        args.resolve_once()
        return resolving_view(args).enable_unified_cache_external_linker

    return resolve


def test_an_ordinary_engine_keeps_its_linker(has_linker, warnings):
    load_plugin()
    assert has_linker()
    assert warnings == []


@pytest.mark.parametrize("flag", ["--disaggregation-mode=decode", "--disable-radix"])
def test_an_engine_without_a_radix_cache_is_served_uncached(has_linker, warnings, flag):
    with pytest.raises(ValueError, match="radix caching enabled"):
        has_linker(flag)
    load_plugin()
    assert not has_linker(flag)
    assert "CACHING IS OFF for this model: SGLang has turned its own radix" in warnings[0]


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--pp-size=2", "pipeline parallelism"),
        ("--speculative-algorithm=eagle", "draft model"),
        ("--enable-dsa-fp4-indexer", "--enable-dsa-fp4-indexer"),
        ("--enable-kv-cache-sharding", "--enable-kv-cache-sharding"),
        ("--enable-prefill-weight-versions", "--enable-prefill-weight-versions"),
        ("--enable-unified-memory", "--enable-unified-memory"),
    ],
)
def test_a_flag_that_allows_no_linker_takes_it_out(has_linker, warnings, flag, reason):
    load_plugin()
    # Several of these flags need a GPU or another model, but none may fail over the linker.
    try:
        outcome = has_linker(flag)
    except (ValueError, AssertionError) as error:
        outcome = "linker" in str(error)
    assert outcome is False
    assert reason in warnings[0]


def test_a_model_that_refuses_linkers_is_served_uncached(has_linker, warnings, model, tmp_path):
    config = json.loads((model / "config.json").read_text())
    config |= {"architectures": [ERNIE5_5_MOE_ARCH], "mla_layer_ids": [], "sliding_window": 128}
    config |= {"qk_rope_head_dim": 16, "index_head_dim": 16, "head_dim": 64}
    config["compress_ratios"] = [0] * config["num_hidden_layers"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="does not support --enable-unified-cache-external-linker"):
        has_linker(model=tmp_path)
    load_plugin()
    assert not has_linker(model=tmp_path)
    assert "SGLang allows no linker for Ernie5_5" in warnings[0]
