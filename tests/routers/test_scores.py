"""What each router makes of the events that vLLM's real scheduler and publisher send over ZMQ."""

import contextlib
import subprocess
from typing import NamedTuple

import pytest
from vllm.config import KVEventsConfig
from vllm.lora.request import LoRARequest

from harness.daemon import Daemon, connector_config
from harness.process import free_port, installed_program
from kvcache_connector.vllm.scheduler import announcements
from tests.routers.dynamo import SALT_PREFIX, Dynamo
from tests.routers.llm_d import DEFAULT_WEIGHTS, LlmD
from tests.simulated_caches import FULL, MLA, STATE, WINDOW
from tests.simulation import BLOCK, PAGE_BYTES
from tests.support import fresh_prompt, write_adapter
from tests.test_events import settles
from tests.test_write_back import PAGES, PROMPT_BLOCKS, prompts, send

TOKENS = 5 * BLOCK


class Setup(NamedTuple):
    router: str
    storage_medium: str
    dram: float
    disk: float
    """The share of a hit that the router should count, in DRAM and on the disk."""


SETUPS = {
    "llm-d": Setup("llm-d", "auto", 0.8, 0.8),
    "llm-d-with-a-weight": Setup("llm-d", "storage", 0.8, 0.4),
    "dynamo-beside-plain-vllm": Setup("dynamo", "auto", 0.75, 0.75),
    "dynamo": Setup("dynamo", "storage", 0.75, 0.25),
}


@pytest.fixture(params=SETUPS)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture
def routed(setup, simulate, socket, stack, tmp_path):
    def start(engine_args=None, **options):
        port = free_port()
        events = KVEventsConfig(True, "zmq", f"tcp://*:{port}", topic="kv@pod@model")
        settings = {"lookup_timeout_ms": 1500, "storage_medium": setup.storage_medium}
        engine = simulate(
            engine_args={"kv_events_config": events, **(engine_args or {})},
            transfer=connector_config(socket, **settings),
            **options,
        ).attached()
        stack.callback(engine.scheduler.kv_event_publisher.shutdown)
        stream = f"tcp://127.0.0.1:{port}"
        if setup.router == "dynamo":
            router = stack.enter_context(Dynamo(stream, BLOCK, tmp_path / "dynamo.log"))
        else:
            extra = {"storage": setup.disk} if setup.storage_medium == "storage" else {}
            router = LlmD(stream, BLOCK, DEFAULT_WEIGHTS | extra)
            stack.enter_context(contextlib.closing(router))

        # ZMQ drops what is published before a subscriber has joined.
        probe = fresh_prompt(BLOCK + 1)
        engine.serve(probe)
        settles(engine, lambda: engine.serve(probe) and router.saved_tokens(probe))
        return engine, router

    return start


@pytest.fixture
def start_daemon(socket, tmp_path):
    args = ["--disk", str(tmp_path / "disk"), "--disk-size=16MiB"]
    return lambda: Daemon(socket, "16MiB", tmp_path / "daemon.log", args=args)


def assert_scores(engine, router, prompt, tokens, **request):
    with contextlib.suppress(AssertionError):
        settles(engine, lambda: router.saved_tokens(prompt, **request) == tokens)
    assert router.saved_tokens(prompt, **request) == tokens


def follow_down_the_tiers(setup, start_daemon, routed, fields=None, request=None, **options):
    """A prompt leaves vLLM's cache, and then DRAM. At last it is cleared from the disk."""
    prompt, request = fresh_prompt(TOKENS + 1), request or {}
    with start_daemon():
        engine, router = routed(**options)
        engine.serve(prompt, **fields or {})
        assert_scores(engine, router, prompt, TOKENS, **request)
        engine.forget()
        assert_scores(engine, router, prompt, TOKENS * setup.dram, **request)
        assert not request or router.saved_tokens(prompt) == 0
    assert_scores(engine, router, prompt, 0, **request)
    with start_daemon() as daemon:
        assert_scores(engine, router, prompt, TOKENS * setup.disk, **request)
        clear = [installed_program("kvcache"), "clear", "--all", "--socket", daemon.socket]
        subprocess.check_output(clear)
        assert_scores(engine, router, prompt, 0, **request)


@pytest.mark.parametrize(
    "caches", [[FULL], [MLA], [WINDOW, FULL], [STATE, FULL]], ids=["full", "mla", "window", "state"]
)
def test_a_prompt_is_scored_by_its_fastest_tier(setup, start_daemon, routed, caches):
    follow_down_the_tiers(setup, start_daemon, routed, caches=caches)


def test_a_salted_prompt_is_scored_only_with_its_salt(setup, start_daemon, routed, monkeypatch):
    monkeypatch.setattr(announcements, "_ANNOUNCED_AT_ONCE", 2)
    salt = f"{SALT_PREFIX}tenant" if setup.router == "dynamo" else "tenant"
    fields = {"cache_salt": salt, "variant": salt}
    follow_down_the_tiers(setup, start_daemon, routed, fields, {"salt": salt})


@pytest.mark.parametrize("setup", [SETUPS["dynamo"]], ids=["dynamo"])
def test_an_adapters_prompt_is_scored_only_with_its_name(setup, start_daemon, routed, tmp_path):
    """llm-d is left out, since it matches no adapter's blocks even in vLLM's own events."""
    lora = LoRARequest("sql", 1, str(write_adapter(tmp_path / "sql", b"weights")))
    fields = {"lora_request": lora, "variant": "sql"}
    follow_down_the_tiers(setup, start_daemon, routed, fields, {"lora": "sql"})


@pytest.mark.parametrize("caches", [[FULL], [WINDOW, FULL]], ids=["first-group", "second-group"])
def test_the_connectors_events_need_none_of_vllms_before_them(setup, daemon, routed, caches):
    engine, router = routed({"enable_prefix_caching": False}, caches=caches)
    engine.serve(prompt := fresh_prompt(TOKENS + 1))
    assert_scores(engine, router, prompt, TOKENS * setup.dram)


def test_prompts_that_are_written_back_keep_their_whole_score(setup, socket, tmp_path, routed):
    with Daemon(socket, f"{PAGES * PAGE_BYTES}B", tmp_path / "daemon.log") as daemon:
        (engine, router), cycle = routed(pages=PAGES + 1), prompts(16)
        for prompt in cycle * 3:
            send(engine, prompt)
        assert daemon.status()["stored_bytes"] > 2 * len(cycle) * PROMPT_BLOCKS * PAGE_BYTES
        least = PROMPT_BLOCKS * BLOCK * setup.dram - 1
        settles(engine, lambda: all(router.saved_tokens(prompt) >= least for prompt in cycle))
