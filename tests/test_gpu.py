"""The connector with its KV on a fake GPU, under vLLM's real AsyncScheduler."""

import functools
import os
import re
import time
import urllib.request
from unittest import mock

import pytest
import torch
import vllm
from packaging.version import Version
from prometheus_client.parser import text_string_to_metric_families
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from harness.daemon import Daemon
from kvcache_connector import KVCacheConnector, _native
from kvcache_connector.client.jobs import Load, Namespace, Store
from kvcache_connector.client.transfers import Outcome, Route, TransferQueue
from tests.fake_gpu import CHUNK_BYTES, FakeGpu, GpuSimulation
from tests.simulated_caches import FULL, WINDOW
from tests.simulation import BLOCK, PAGE_BYTES, make_config, refused_on_oldest
from tests.support import eventually, fresh_prompt


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    return FakeGpu(tmp_path_factory.mktemp("fake-gpu"))


@pytest.fixture
def gpu(runtime, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: runtime.stream)
    monkeypatch.setenv("KVCACHE_GPU_DRIVER", str(runtime.library))
    yield runtime
    for file in [*runtime.folder.glob("fail-*"), *runtime.folder.glob("corrupt-*")]:
        file.unlink()
    runtime.drain()


@pytest.fixture
def simulate_on_gpu(simulate, gpu):
    return functools.partial(simulate, kind=GpuSimulation, gpu=gpu, run_ahead=True)


def scraped(daemon, name):
    url = re.search(r"http://\S+", daemon.log_text())[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {s.labels["tier"]: s.value for f in families for s in f.samples if s.name == name}


@pytest.mark.parametrize("pages_outermost", [False, True])
def test_reloads_come_from_dram_and_then_from_hbm(
    simulate_on_gpu, socket, tmp_path, warnings, pages_outermost
):
    flags = ["--hbm=2MiB", "--http=127.0.0.1:0"]
    with Daemon(socket, "32MiB", tmp_path / "log", args=flags) as daemon:
        engine = simulate_on_gpu(ranks=2, pages_outermost=pages_outermost).attached()
        prompt = fresh_prompt(12 * BLOCK + 5)
        assert [engine.serve(prompt, 3) for _ in range(3)] == [0, 12 * BLOCK, 12 * BLOCK]
        eventually(lambda: daemon.status()["leases"] == 0)
        loaded = {name: tier["loaded_bytes"] for name, tier in daemon.status()["tiers"].items()}
        assert loaded == {"dram": 24 * PAGE_BYTES, "hbm": 24 * PAGE_BYTES}
        assert scraped(daemon, "kvcache_tier_loaded_bytes_total") == loaded
        assert warnings == []


def test_what_was_stored_through_preemption_reloads_whole(daemon, simulate_on_gpu):
    engine = simulate_on_gpu(pages=12).attached()
    prompts = [fresh_prompt(3 * BLOCK - 2) for _ in range(3)]
    requests = [engine.add(prompt, BLOCK + 8) for prompt in prompts]
    engine.drain()
    assert any(request.num_preemptions for request in requests)
    for request in requests:
        assert engine.serve(list(request.all_token_ids)) == 4 * BLOCK


def open_queue(daemon, tensor, page_bytes, gpu_copies="auto"):
    """Returns a queue for the tensor's rows, the routes of its jobs, and their first parent."""
    layout = _native.Layout([tensor], tensor.shape[0])
    queue = TransferQueue(daemon.socket, "test", layout, gpu_copies=gpu_copies)
    queue.prepare_gpu(1.0)
    namespace = Namespace(os.urandom(32), "test", 1, (page_bytes,))
    return queue, {0: Route(namespace.to_native(), 0, [layout])}, namespace.digest


def test_a_load_waits_for_the_pages_last_user(daemon, gpu):
    kv, keys = torch.full((1, 64), 7), os.urandom(32)
    copies, routes, root = open_queue(daemon, gpu.adopt(kv), kv.nbytes)
    copies.submit([Store(0, root, keys, [0])], routes)
    assert [outcome.blocks for outcome in copies.take_outcomes(10)] == [1]
    gpu.pause(0.2)
    gpu.queue_write(kv[0], torch.zeros_like(kv))
    copies.submit([Load("request", keys, [0])], routes)
    assert [outcome.blocks for outcome in copies.take_outcomes(10)] == [1]
    gpu.drain()
    assert kv.unique().tolist() == [7]


def test_loads_that_may_overtake_wait_only_for_what_was_queued_before_the_first(daemon, gpu):
    kv, keys = torch.full((1, 64), 7), os.urandom(32)
    copies, routes, root = open_queue(daemon, gpu.adopt(kv), kv.nbytes)
    load = Load("request", keys, [0])
    copies.let_loads_overtake()
    for job, waits in ((Store(0, root, keys, [0]), True), (load, True), (load, False)):
        with gpu.stalled():
            copies.submit([job], routes)
            early = copies.take_outcomes(0.2 if waits else 10)
        assert early == ([] if waits else [Outcome(job, 1)])
        assert early or copies.take_outcomes(10) == [Outcome(job, 1)]


@pytest.mark.parametrize("aligned_chunks", [False, True])
@pytest.mark.parametrize("method", ["plain", "dma", "kernel"])
def test_pages_that_lie_across_vmm_chunks_come_back_whole(daemon, gpu, method, aligned_chunks):
    kv = torch.randint(2**62, (9, 3 * CHUNK_BYTES // 64 + 5))
    expected, pages, keys = kv.clone(), list(range(9)), os.urandom(32 * 9)
    copies, routes, root = open_queue(daemon, gpu.adopt(kv, aligned_chunks), kv[0].nbytes, method)
    for job in (Store(0, root, keys, pages), *[Load("request", keys, pages)] * 2):
        copies.submit([job], routes)
        assert [outcome.blocks for outcome in copies.take_outcomes(10)] == [9]
        assert torch.equal(kv, expected)
        kv.zero_()
        eventually(lambda: copies.pin_cost().host_bytes > 0)  # So the loads are not staged.


@refused_on_oldest
@pytest.mark.parametrize("cache", [FULL, WINDOW], ids=["full", "window"])
def test_a_load_overtakes_a_queued_step_only_if_that_cannot_touch_its_pages(
    daemon, simulate_on_gpu, gpu, cache
):
    # Before 0.34, vLLM can free a page early if a MultiConnector's own role says that none loads.
    waits = cache is WINDOW or Version(vllm.__version__) < Version("0.34")
    engine, prompt = simulate_on_gpu(caches=[cache]).attached(), fresh_prompt(4 * BLOCK + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 4 * BLOCK]
    engine.forget()
    request = engine.announce(prompt)
    (worker,) = engine.workers
    with gpu.stalled():
        worker.bind_connector_metadata(engine.scheduler.schedule().kv_connector_metadata)
        ended, deadline = set(), time.monotonic() + (0.3 if waits else 15)
        while not ended and time.monotonic() < deadline:
            ended = worker.get_transfer_results(set()).finished_recving
    assert ended == (set() if waits else {request.request_id})


@refused_on_oldest
def test_polls_between_steps_never_wait(daemon, simulate_on_gpu, gpu):
    engine, prompt = simulate_on_gpu(caches=[WINDOW]).attached(), fresh_prompt(4 * BLOCK + 1)
    engine.serve(prompt)
    engine.forget()
    engine.announce(prompt)
    (worker,) = engine.workers
    assert worker.supports_transfer_polling
    native = worker._worker._transfers._worker = mock.Mock(wraps=worker._worker._transfers._worker)
    with gpu.stalled():
        worker.bind_connector_metadata(engine.scheduler.schedule().kv_connector_metadata)
        worker.get_transfer_results(set())
        assert native.take_outcomes.call_args_list[0].args[0] > 0
        native.reset_mock()
        worker.get_transfer_results(set())
    native.take_outcomes.assert_called_once_with(0)


@pytest.mark.parametrize("fault", ["fail-event_record", "fail-stream_wait"])
def test_a_load_that_the_driver_fails_is_recomputed(daemon, simulate_on_gpu, gpu, warnings, fault):
    engine, prompt = simulate_on_gpu().attached(), fresh_prompt(4 * BLOCK + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 4 * BLOCK]
    engine.workers[0]._worker._transfers.let_loads_overtake()  # So the next load records an event.
    (gpu.folder / fault).touch()
    assert engine.serve(prompt) == 0
    assert any("a load failed: hip" in warning for warning in warnings)


def test_a_path_that_lies_is_switched_off_loudly(daemon, simulate_on_gpu, gpu, warnings):
    for path in ("launch", "batch"):
        (gpu.folder / f"corrupt-{path}").touch()
    engine, prompt = simulate_on_gpu().attached(), fresh_prompt(4 * BLOCK + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 4 * BLOCK]
    assert sum("failed, and is off" in warning for warning in warnings) == 2


def test_with_no_working_path_the_engine_serves_uncached(daemon, simulate_on_gpu, gpu, warnings):
    (gpu.folder / "corrupt-copy_out").touch()
    engine, prompt = simulate_on_gpu(), fresh_prompt(4 * BLOCK + 1)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 0]
    assert any("CACHING IS OFF" in text and "plainest" in text for text in warnings)


def layout_asked_for(model, socket, device="cuda", **changes):
    """`changes` are by section and field, such as `cache__block_size`."""
    config = make_config(model, socket)
    config.device_config.device_type = device
    for name, value in changes.items():
        section, field = name.split("__")
        setattr(getattr(config, f"{section}_config"), field, value)
    return KVCacheConnector.get_required_kvcache_layout(config)


@refused_on_oldest
def test_a_gpu_is_asked_to_keep_a_pages_layers_together_if_its_backend_can(
    model, socket, monkeypatch
):
    layout = functools.partial(layout_asked_for, model, socket)
    assert [layout(), layout(device="cpu"), layout(cache__block_size=128)] == ["BLNHC", None, None]
    assert layout(attention__backend=AttentionBackendEnum.FLEX_ATTENTION) is None
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: True)
    assert [layout(), layout(attention__backend=AttentionBackendEnum.TRITON_ATTN)] == [
        None,
        "BLNHC",
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"parallel__prefill_context_parallel_size": 2},
        {"load__load_format": "tensorizer"},
        {"model__runner_type": "pooling"},
        {"model__attention_chunk_size": 8192},
    ],
    ids=str,
)
def test_an_engine_that_will_not_be_cached_keeps_its_own_layout(model, socket, change):
    assert layout_asked_for(model, socket, **change) is None
