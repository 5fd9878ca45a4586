"""Each cause of a miss, scripted on one `vllm serve`, as its users and its operator see it."""

import json
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest

from harness.daemon import Daemon, connector_config
from harness.engine import Engine
from harness.process import installed_program
from tests.conftest import SHAPE
from tests.models.kinds import ON_OLDEST_VLLM
from tests.slow_link import far_away
from tests.support import eventually, fresh_prompt, frozen

BLOCK = 32
BLOCK_BYTES = BLOCK * SHAPE.kv_bytes_per_token
HIT = 20 * BLOCK


def prompt():
    return fresh_prompt(HIT + 5)


class Server:
    def __init__(self, engine, socket):
        self.engine, self.socket = engine, socket

    def report(self, tokens, params=None, **body):
        self.engine.reset_prefix_cache()
        params = {"kvcache_report": True, **(params or {})}
        body |= {"prompt": tokens, "max_tokens": 1, "kv_transfer_params": params}
        request = urllib.request.Request(
            f"{self.engine.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)["kv_transfer_params"]["kvcache_report"]

    def miss(self, *arguments, **body):
        return self.report(*arguments, **body)["miss"]


@pytest.fixture(scope="module")
def server(model):
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "s")
        args = ["--dtype=float32", "--max-model-len=2048", f"--block-size={BLOCK}"]
        args.append(f"--kv-cache-memory-bytes={400 * BLOCK_BYTES}")
        config = connector_config(socket, lookup_timeout_ms=500)
        with Engine(str(model), Path(folder, "log"), args=args, connector=config) as engine:
            yield Server(engine, socket)


@pytest.fixture
def start(server, stack, tmp_path):
    """Starts a daemon in place of the test's last one, and waits for the engine to attach."""
    daemons = []

    def start(*flags, pool_bytes=400 * BLOCK_BYTES):
        for earlier in daemons:
            earlier.stop()
        daemon = Daemon(server.socket, f"{pool_bytes}B", tmp_path / "log", args=flags)
        daemons.append(stack.enter_context(daemon))
        eventually(lambda: len(daemon.status()["clients"]) == 2)
        eventually(lambda: server.miss(fresh_prompt(BLOCK + 1))["reason"] == "new")
        return daemon

    return start


def test_new(server, start):
    start()
    first = prompt()
    assert server.miss(first) == {"reason": "new", "at": 0}
    assert server.miss(first + prompt()) == {"reason": "new", "at": HIT}
    assert server.miss(first) is None
    assert server.miss(first, cache_salt="another") == {"reason": "new", "at": 0}


def test_changed_prefix(server, start):
    daemon, system, document = start(), fresh_prompt(2 * BLOCK), prompt()

    def stamped(length, before=(), **body):
        return server.miss([*before, *fresh_prompt(length), *document], **body)

    new = {"reason": "new", "at": 0}
    assert [stamped(8), stamped(16), stamped(8, cache_salt="a")] == [new] * 3
    changed = {"reason": "changed_prefix", "at": 0, "changed_tokens": 13}
    assert stamped(13, cache_salt="a") == changed
    assert stamped(8, cache_salt="b") == new
    eventually(lambda: "changed_prefix" in json.dumps(daemon.explain()["causes"]))
    stamped(8, system, cache_salt="c")
    assert stamped(13, system, cache_salt="c") == changed | {"at": 2 * BLOCK}


def test_evicted(server, start):
    def run(pool_bytes):
        start("--policy=lru", pool_bytes=pool_bytes)
        first = prompt()
        for tokens in (first, *(prompt() for _ in range(4))):
            server.report(tokens)
        return server.miss(first)

    evicted = run(90 * BLOCK_BYTES)
    assert evicted == {"reason": "evicted", "at": 10 * BLOCK, "pool_bytes": 100 * BLOCK_BYTES}
    assert run(evicted["pool_bytes"]) is None


def test_not_stored_cleared_and_uncacheable(server, start):
    daemon, first = start(), prompt()
    server.report(first[: 5 * BLOCK + 1])
    server.report(first, {"kvcache_store": False})
    assert server.miss(first) == {"reason": "not_stored", "at": 5 * BLOCK}
    assert server.miss(first, prompt_logprobs=0) == {"reason": "uncacheable", "at": 0}
    server.report(first, cache_salt="a")
    command = [installed_program("kvcache"), "clear", "--all", "--socket", daemon.socket]
    subprocess.run(command, check=True)
    assert server.miss(first, cache_salt="a") == {"reason": "cleared", "at": 0}


def test_unavailable(server, start):
    daemon, first = start(), prompt()
    server.report(first)
    with frozen(daemon):
        assert server.miss(first) == {"reason": "unavailable", "at": 0}
    eventually(lambda: server.miss(first) is None)
    daemon.stop()
    assert server.miss(first) == {"reason": "unavailable", "at": 0}


def test_slower_than_compute(server, start, valkey, stack):
    start("--remote", valkey.url)
    prompts = [prompt(), prompt()]
    for tokens in prompts:
        server.report(tokens)
    port = stack.enter_context(far_away(valkey.port, 0.05))
    start("--remote", f"valkey://127.0.0.1:{port}", "--remote-connections=1")
    assert server.report(prompts[0])["tiers"] == {"dram": 0, "disk": 0, "remote": HIT}
    assert server.miss(prompts[1]) == {"reason": "slower_than_compute", "at": 0}


@pytest.mark.skipif(ON_OLDEST_VLLM, reason="vLLM 0.19's metrics have no tiers")
def test_vllms_own_metric_has_the_true_tier(server, start, tmp_path):
    def by_tier():
        name = "vllm:prompt_tokens_cached_by_source"
        return [server.engine.metric(name, source=source) for source in ("host", "disk")]

    flags, first = [f"--disk={tmp_path}/disk", "--disk-size=64MiB"], prompt()
    start(*flags)
    server.report(first)
    start(*flags)
    host, disk = by_tier()
    assert server.report(first[: 5 * BLOCK + 1])["tiers"]["disk"] == 5 * BLOCK
    assert server.report(first)["tiers"] == {"dram": 5 * BLOCK, "disk": 15 * BLOCK, "remote": 0}
    eventually(lambda: by_tier() == [host + 5 * BLOCK, disk + HIT])


def test_the_operator_looks_a_streamed_request_up_by_its_id(server, start):
    daemon, document = start(), prompt()
    for name in ("first", "second"):
        server.engine.complete(fresh_prompt(8) + document, 1, request_id=name)
    eventually(lambda: "changed_prefix" in json.dumps(daemon.explain()["causes"]))
    (request,) = daemon.explain("--request=cmpl-second")["requests"]
    assert (request["misses"][0]["reason"], request["misses"][0]["at"]) == ("changed_prefix", 0)


def test_a_retained_context_outlasts_others(server, start):
    start("--policy=lru", pool_bytes=100 * BLOCK_BYTES)
    retained, plain = prompt(), prompt()
    server.report(retained, {"kvcache_retain": "10m"})
    for tokens in (plain, *(prompt() for _ in range(6))):
        server.report(tokens)
    assert [server.miss(retained), server.miss(plain)["reason"]] == [None, "evicted"]
