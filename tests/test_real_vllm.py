"""Real vLLM engines and a real daemon. The tests share three engines, since each start is slow."""

import contextlib
import http.client
import json
import random
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import zmq

from harness import mock_hub
from harness.daemon import Daemon, connector_config
from harness.engine import Engine
from harness.process import installed_program
from harness.small_models import word
from harness.stores import Valkey
from tests.conftest import SHAPE
from tests.router import Router
from tests.support import eventually, fresh_prompt, frozen, idle_status, mapped_pool, same

BLOCK = 128
BLOCK_BYTES = BLOCK * SHAPE.kv_bytes_per_token
LENGTH = 8 * BLOCK + 5
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def pool_args(pages, ranks=1):
    size = pages * BLOCK_BYTES // ranks
    return ["--dtype=float32", "--max-model-len=2048", f"--kv-cache-memory-bytes={size}"]


@pytest.fixture(scope="module")
def served(model):
    """An engine that started and served before there was a daemon."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        socket = folder / "kvcache.sock"
        config = connector_config(socket)
        args = [*pool_args(24), f"--chat-template={CHAT_TEMPLATE}"]
        with Engine(str(model), folder / "vllm.log", args=args, connector=config) as vllm:
            prompt = fresh_prompt(LENGTH)
            without_daemon = [ask_afresh(vllm, prompt) for _ in range(3)]
            log_without_daemon = vllm.log_text()
            with (
                Valkey(folder) as valkey,
                Daemon(socket, "128MiB", folder / "log", args=["--remote", valkey.url]) as daemon,
                contextlib.ExitStack() as stack,
            ):
                eventually(lambda: len(daemon.status()["clients"]) == 2)
                eventually(lambda: ask_afresh(vllm, prompt).cached_tokens > 0)
                yield SimpleNamespace(
                    engine=vllm,
                    daemon=daemon,
                    valkey=valkey,
                    stack=stack,
                    without_daemon=without_daemon,
                    log_without_daemon=log_without_daemon,
                )


def ask(engine, prompt, max_tokens=8):
    return engine.complete(prompt, max_tokens, logprobs=0, ignore_eos=True)


def ask_afresh(engine, prompt):
    engine.reset_prefix_cache()
    return ask(engine, prompt)


def compute_and_hit_locally(engine, daemon, prompt):
    assert ask_afresh(engine, prompt).cached_tokens == 0
    loaded = idle_status(daemon)["loaded_bytes"]
    local = ask(engine, prompt)
    assert idle_status(daemon)["loaded_bytes"] == loaded
    return local


def assert_reloads(engine, daemon, prompt, local):
    blocks = (len(prompt) - 1) // BLOCK
    loaded = idle_status(daemon)["loaded_bytes"]
    reloaded = ask_afresh(engine, prompt)
    assert reloaded.cached_tokens == local.cached_tokens == blocks * BLOCK
    assert idle_status(daemon)["loaded_bytes"] - loaded == blocks * BLOCK_BYTES
    assert same(reloaded, local)


def test_without_a_daemon_it_warned_once_and_served_uncached(served):
    assert [reply.cached_tokens for reply in served.without_daemon] == [0, 0, 0]
    lines = served.log_without_daemon.splitlines()
    (warning,) = [line for line in lines if "WARNING" in line and "kvcache:" in line]
    assert "no daemon is listening" in warning


def test_vllms_metrics_and_log_line_count_a_miss_a_half_hit_and_a_full_hit(served):
    engine, prompt = served.engine, fresh_prompt(LENGTH)

    def counts():
        names = ("loads", "loaded_tokens", "stored_tokens")
        return [engine.metric(f"vllm:kvcache_{name}") for name in names]

    engine.reset_prefix_cache()
    ask(engine, [1])  # Its reply follows the counts of all earlier steps.
    before = counts()
    for tokens in (prompt[: 4 * BLOCK + 1], prompt, prompt):
        ask_afresh(engine, tokens)
    expected = [2, 12 * BLOCK, 8 * BLOCK]
    eventually(lambda: [now - then for now, then in zip(counts(), before, strict=True)] == expected)
    assert engine.metric("vllm:kvcache_saved_seconds") > 0
    eventually(lambda: "kvcache_loaded_tokens=" in engine.log_text(), 30)


def test_the_daemon_logs_the_engines_capacity(served):
    log = served.daemon.log_text()
    assert f"{SHAPE.kv_bytes_per_token} bytes per token" in log
    assert f"holds {(128 << 20) // SHAPE.kv_bytes_per_token} tokens" in log


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK, LENGTH])
def test_a_reload_is_the_same_as_a_local_hit(served, length):
    prompt = fresh_prompt(length)
    local = compute_and_hit_locally(served.engine, served.daemon, prompt)
    assert_reloads(served.engine, served.daemon, prompt, local)


def test_a_prompt_that_others_pushed_out_of_vllm_is_reloaded(served):
    engine, daemon, prompt = served.engine, served.daemon, fresh_prompt(LENGTH)
    local = compute_and_hit_locally(engine, daemon, prompt)
    for _ in range(3):  # Each takes 9 of vLLM's 24 pages.
        ask(engine, fresh_prompt(LENGTH))
    loaded = idle_status(daemon)["loaded_bytes"]
    reloaded = ask(engine, prompt)
    assert reloaded.cached_tokens == 8 * BLOCK
    assert idle_status(daemon)["loaded_bytes"] - loaded == 8 * BLOCK_BYTES
    assert same(reloaded, local)


def test_the_comparison_fails_when_one_page_is_corrupted(served):
    engine, daemon, prompt = served.engine, served.daemon, fresh_prompt(LENGTH)
    with mapped_pool(daemon) as pool:
        before = pool[:]
        local = compute_and_hit_locally(engine, daemon, prompt)
        slots = [slice(at, at + BLOCK_BYTES) for at in range(0, len(pool), BLOCK_BYTES)]
        written = [slot for slot in slots if pool[slot] != before[slot]]
        assert len(written) == 8
        pool[written[3]] = pool[written[4]]
    reloaded = ask_afresh(engine, prompt)
    assert reloaded.cached_tokens == 8 * BLOCK
    assert not same(reloaded, local)


def test_concurrent_requests_load_their_shared_prefix_once(served):
    engine, daemon, prompt = served.engine, served.daemon, fresh_prompt(LENGTH)
    local = compute_and_hit_locally(engine, daemon, prompt)
    engine.reset_prefix_cache()
    loaded = idle_status(daemon)["loaded_bytes"]
    with ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(lambda _: ask(engine, prompt), range(8)))
    assert all(reply.cached_tokens == 8 * BLOCK and same(reply, local) for reply in replies)
    assert idle_status(daemon)["loaded_bytes"] - loaded == 8 * BLOCK_BYTES


def chat(engine, messages, **fields):
    body = {"messages": messages, "temperature": 0, "ignore_eos": True, "logprobs": True, **fields}
    request = urllib.request.Request(
        f"{engine.url}/v1/chat/completions",
        json.dumps({**body, "max_tokens": 2 * BLOCK + 8, "return_token_ids": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        reply = json.load(response)
    (choice,) = reply["choices"]
    return SimpleNamespace(
        message={"role": "assistant", "content": choice["message"]["content"]},
        token_ids=choice["token_ids"],
        logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
        cached_tokens=(reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens") or 0,
    )


def test_a_chats_next_turn_hits_the_blocks_of_the_answer(served):
    first, second = (
        {"role": "user", "content": " ".join(map(word, fresh_prompt(20)))} for _ in range(2)
    )
    engine = served.engine
    answer = chat(engine, [first], cache_salt="chat").message
    local = chat(engine, [first, answer, second], cache_salt="chat")
    assert chat(engine, [first]).message == answer
    engine.reset_prefix_cache()
    reloaded = chat(engine, [first, answer, second])
    assert reloaded.cached_tokens == local.cached_tokens == 2 * BLOCK
    assert same(reloaded, local)


def hang_up(engine, prompt, after):
    connection = http.client.HTTPConnection(engine.url.removeprefix("http://"))
    body = {"prompt": prompt, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    time.sleep(after)
    connection.close()


def test_preemption_and_aborts_in_a_small_pool_leave_nothing_held(served):
    engine, daemon, rng = served.engine, served.daemon, random.Random(0)
    prompts = [fresh_prompt(3 * BLOCK + 100) for _ in range(12)]
    expected = {}
    with ThreadPoolExecutor(24) as clients:
        replies = [clients.submit(ask, engine, prompt, 300) for prompt in prompts]
        aborts = [
            clients.submit(hang_up, engine, rng.choice(prompts), rng.random() * 0.5)
            for _ in range(60)
        ]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.result().token_ids) == 300
        longer = prompt + reply.result().token_ids[:200]
        # Another salt gives the answer that owes nothing to the daemon.
        for _ in ("computed", "local hit"):
            expected[tuple(longer)] = engine.complete(
                longer, 8, logprobs=0, ignore_eos=True, cache_salt="reference"
            )
    assert all(abort.result() is None for abort in aborts)
    assert engine.metric("vllm:num_preemptions") > 0
    engine.reset_prefix_cache()  # Fails while any page is held.
    for longer, local in expected.items():
        assert_reloads(engine, daemon, list(longer), local)


def test_a_second_engine_on_a_second_daemon_decodes_what_the_first_prefilled(
    served, model, socket, stack, tmp_path
):
    """The second engine names its model as the hub does, and the first by a local path."""
    hub = stack.enter_context(mock_hub.serving(model, tmp_path / "downloads"))
    stream, router = f"ipc://{socket}.events", Router()
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": stream}
    run = [str(installed_program("kvcache")), "run", "--socket", str(socket), "--dram=64MiB"]
    options = {
        "args": [*pool_args(40), "--kv-events-config", json.dumps(events)],
        "prefix": [*run, "--remote", served.valkey.url, "--"],
        "env": {"PYTHONHASHSEED": "1", **hub},
    }
    with (
        Engine(mock_hub.MODEL, tmp_path / "vllm.log", **options) as second,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
    ):
        subscriber.subscribe(b"")
        subscriber.connect(stream)
        for _ in range(5):
            prompt = fresh_prompt(LENGTH)
            served.engine.complete(prompt, 1, kv_transfer_params={"kvcache_phase": "prefill"})
            phase = {"kv_transfer_params": {"kvcache_phase": "decode"}}
            decoded = second.complete(prompt, 8, logprobs=0, ignore_eos=True, **phase)
            assert decoded.cached_tokens == 8 * BLOCK
            assert same(decoded, ask(served.engine, prompt))
        while router.tokens(prompt, "CPU") < 8 * BLOCK:
            assert subscriber.poll(15_000), "the events have ended"
            router.apply(subscriber.recv_multipart()[2])


def test_an_engine_keeps_hitting_through_a_takeover(served, tmp_path):
    engine, prompt = served.engine, fresh_prompt(LENGTH)
    local = compute_and_hit_locally(engine, served.daemon, prompt)
    old, log = served.daemon, tmp_path / "new.log"
    served.daemon = served.stack.enter_context(
        Daemon(old.socket, "128MiB", log, args=["--takeover"], wait=False)
    )
    while old.returncode is None:
        assert same(ask_afresh(engine, prompt), local)
    assert (old.returncode, served.daemon.status()["pid"]) == (0, served.daemon.pid)
    assert_reloads(engine, served.daemon, prompt, local)


def test_two_ranks_reload_their_own_shards(served, model, tmp_path):
    prompt = fresh_prompt(LENGTH)
    compute_and_hit_locally(served.engine, served.daemon, prompt)
    options = {
        "args": [*pool_args(24, ranks=2), "--tensor-parallel-size=2"],
        "connector": connector_config(served.daemon.socket),
        "env": {"OMP_NUM_THREADS": "1"},
    }
    with Engine(str(model), tmp_path / "vllm.log", **options) as engine:
        local = compute_and_hit_locally(engine, served.daemon, prompt)
        assert_reloads(engine, served.daemon, prompt, local)


def test_a_load_from_a_daemon_that_dies_is_recomputed_and_hits_then_resume(served):
    """This test runs last, since it replaces the shared daemon."""
    engine, old, prompt = served.engine, served.daemon, fresh_prompt(LENGTH)
    cold = ask_afresh(engine, prompt)
    engine.reset_prefix_cache()
    with ThreadPoolExecutor(1) as client:
        # A frozen worker keeps the load from starting after the scheduler has promised it.
        workers = [entry["pid"] for entry in old.status()["clients"] if "rank" in entry["name"]]
        lookups = old.status()["lookups"]
        with frozen(SimpleNamespace(pid=workers[0])):
            reply = client.submit(ask, engine, prompt)
            eventually(lambda: old.status()["lookups"] > lookups)
            old.stop()
        assert same(reply.result(), cold)
    assert "Recovered from KV load failure" in engine.log_text()
    with Daemon(old.socket, "128MiB", old.log) as daemon:
        eventually(lambda: ask_afresh(engine, prompt).cached_tokens == 8 * BLOCK)
        assert_reloads(engine, daemon, prompt, ask(engine, prompt))
