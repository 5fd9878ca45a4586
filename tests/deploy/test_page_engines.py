"""The live page beside engines that load from every tier."""

import pytest
import torch

from harness.daemon import connector_config
from harness.engine import Engine
from tests.conftest import SHAPE
from tests.deploy.observed import Site
from tests.fake_gpu import FakeGpu, GpuSimulation
from tests.simulation import BLOCK, PAGE_BYTES
from tests.support import eventually, fresh_prompt

REAL_BLOCK = 128


@pytest.fixture
def site(socket, tmp_path):
    with Site(socket, tmp_path, dram="64MiB") as site:
        yield site


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    gpu = FakeGpu(tmp_path)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: gpu.stream)
    monkeypatch.setenv("KVCACHE_GPU_DRIVER", str(gpu.library))
    return gpu


def percent(part, whole):
    return f"{part / whole:.1%}"


def shares(*tokens):
    return [percent(part, sum(tokens)) for part in tokens]


def test_an_engine_on_a_gpu_shows_in_all_four_tiers(site, tab, gpu, simulate):
    hit, length = 12 * BLOCK, 12 * BLOCK + 5
    prompts = [fresh_prompt(length) for _ in range(3)]
    for prompt, disk in zip(prompts, ["another-disk", "disk", "disk"], strict=True):
        site.serve(*site.lower_tiers(disk), "--hbm=2MiB")
        engine = simulate(kind=GpuSimulation, gpu=gpu, run_ahead=True).attached()
        assert engine.serve(prompt) == 0
        site.wait_for_writes(12 * PAGE_BYTES)
        if prompt is not prompts[-1]:
            engine.close()
    tab.visit(site.url())
    assert [engine.serve(prompt) for prompt in [*prompts, prompts[-1]]] == [hit] * 4
    tab.wait_for("#requests", "The last 5 requests")

    assert tab.column("tiers", 1)[:2] == ["HBM", "DRAM"]
    assert site.daemon.status()["tiers"]["hbm"]["loaded_bytes"] == 12 * PAGE_BYTES
    assert tab.column("tiers", 3)[0].endswith("KiB of 2 MiB")
    supplied = [percent(loads * hit, 5 * length) for loads in [2, 1, 1]]
    assert tab.column("tiers", 4) == ["\N{EN DASH}", *supplied]
    assert tab.texts("#shares strong") == shares(4 * hit, 0, 5 * length - 4 * hit)

    site.take_over()
    tab.wait_for("#requests", "No engine has reported a request lately.")
    assert tab.texts("#shares strong") == ["unknown"] * 3
    assert tab.texts("#shares .loaded p") == [f"{percent(4 * hit, 5 * length)} since the start"]


def real_engine(site, model, name):
    pool = 24 * REAL_BLOCK * SHAPE.kv_bytes_per_token
    args = ["--dtype=float32", "--max-model-len=2048", f"--kv-cache-memory-bytes={pool}"]
    args.append(f"--served-model-name={name}")
    config = connector_config(site.socket, lookup_timeout_ms=1500)
    return Engine(str(model), site.folder / f"{name}.log", args=args, connector=config)


def test_a_real_engines_own_hits_do_not_count_for_kvcache(site, tab, model):
    hit, length = 8 * REAL_BLOCK, 8 * REAL_BLOCK + 5
    prompts = [fresh_prompt(length) for _ in range(3)]
    with real_engine(site, model, "before") as engine:
        engine.complete([1], 1)  # The scheduler only starts to attach at its first request.
        for prompt, disk in zip(prompts, ["another-disk", "disk", "disk"], strict=True):
            site.serve(*site.lower_tiers(disk))
            site.daemon.wait_until(lambda: len(site.daemon.status()["clients"]) == 2, "the engine")
            assert engine.complete(prompt, 1).cached_tokens == 0
            site.wait_for_writes(hit * SHAPE.kv_bytes_per_token)
            # Reports go out in batches, so a late one would be counted by the next daemon.
            eventually(lambda: site.daemon.status()["total"]["prompt_tokens"] >= length)
            # Otherwise the engine would write its own copy back to the next daemon's DRAM.
            engine.reset_prefix_cache()
        tab.visit(site.url())
        tab.wait_for("#requests", "The last 1 request,")
        assert tab.texts("#shares strong") == ["0.0%", "0.0%", "100.0%"]

        assert [engine.complete(prompt, 1).cached_tokens for prompt in prompts] == [hit] * 3
        tab.wait_for("#requests", "The last 4 requests")
        assert tab.texts("#shares strong") == shares(3 * hit, 0, length + 3 * 5)
        assert tab.column("tiers", 4) == [percent(hit, 4 * length)] * 3
        assert tab.texts("#saved")[0].endswith("s")

        assert [engine.complete(prompts[-1], 1).cached_tokens for _ in range(10)] == [hit] * 10
        for _ in range(2):
            assert engine.complete(fresh_prompt(7) + prompts[-1], 1).cached_tokens == 0
        tab.wait_for("#requests", "The last 16 requests")
        computed = length + 13 * 5 + 2 * (7 + length)
        assert tab.texts("#shares strong") == shares(3 * hit, 10 * hit, computed)
        causes = site.daemon.status()["causes"]
        assert tab.column("causes", 1)[:2] == ["changed_prefix", "new"]
        assert tab.column("causes", 3) == [f"{cause['tokens']:,}" for cause in causes]
        assert tab.column("causes", 5) == [cause["advice"] for cause in causes]
        assert tab.column("models", 1) == ["before"]
        for width in [340, 720, 970, 1280]:
            tab.resize(width)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width

    with real_engine(site, model, "after") as engine:
        assert engine.complete(prompts[0], 1).cached_tokens == hit
        tab.wait_for("#requests", "The last 17 requests")
        assert tab.column("models", 1) == ["after"]
    tab.wait_until(lambda: tab.column("models", 3) == ["0"], "the engine to leave")
    assert tab.column("models", 1) == ["after"]
