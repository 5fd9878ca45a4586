"""An engine and its daemon, with the steps that most tests share."""

import contextlib
import math
import tempfile
from pathlib import Path

from harness.daemon import Daemon, connector_config
from tests.models.engine import ForkedEngine
from tests.support import eventually, fresh_prompt, idle_status, same

DRAM = "32MiB"
_DEFAULTS = {
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 160,
    "enable_prefix_caching": True,
    "disable_hybrid_kv_cache_manager": False,
    "skip_tokenizer_init": True,
}


@contextlib.contextmanager
def running_daemon(folder, dram=DRAM):
    # The socket is not under `folder`, whose path can be too long for a socket's name.
    with (
        tempfile.TemporaryDirectory() as short,
        Daemon(Path(short, "kvcache.sock"), dram, folder / "daemon.log") as daemon,
    ):
        yield daemon


def with_connector(model, daemon, log, *, transfer=None, **args):
    # A busy host must not turn a hit into a miss.
    config = connector_config(daemon.socket, lookup_timeout_ms=10_000) | (transfer or {})
    return ForkedEngine(model, log, kv_transfer_config=config, **_DEFAULTS | args)


def refusals(engine):
    return [line for line in engine.log_text().splitlines() if "CACHING IS OFF" in line]


@contextlib.contextmanager
def attached(model, daemon, log, **args):
    with with_connector(model, daemon, log, **args) as engine:
        assert not refusals(engine)
        yield Rig(engine, daemon)


class Rig:
    def __init__(self, engine, daemon):
        self.engine, self.daemon = engine, daemon
        self.ranks = engine.in_workers("describe_groups")
        self.block = math.lcm(*(group["block_tokens"] for group in self.ranks[0]))
        self.has_own_cache = all(engine.in_workers("has_prefix_cache"))
        self.surplus = self.block * any(engine.in_workers("drops_last_block"))
        """How many more tokens a reload has than a hit in vLLM's own cache."""
        self.wait_for_hits()

    def wait_for_hits(self):
        """Waits until the scheduler and every rank have attached."""
        prompt = self.prompt(4)
        eventually(lambda: self.ask_afresh(prompt).cached_tokens > 0, timeout=60)

    def prompt(self, blocks=8, tokens=5):
        return fresh_prompt(blocks * self.block + tokens)

    def total(self, name):
        return idle_status(self.daemon)[name]

    def ask(self, prompt, max_tokens=8, **fields):
        return self.engine.ask(prompt, max_tokens, **{"replica": 0, **fields})

    def ask_afresh(self, prompt, max_tokens=8, **fields):
        self.engine.forget()
        return self.ask(prompt, max_tokens, **fields)

    def compute(self, prompt, max_tokens=8, **fields):
        """A miss, which stores the prompt."""
        reply = self.ask_afresh(prompt, max_tokens, **fields)
        assert reply.cached_tokens == 0
        return reply

    def warm(self, prompt, **fields):
        """Stores a prompt. Returns what a reload must equal: a hit in vLLM's own cache, if any."""
        cold = self.compute(prompt, **fields)
        if not self.has_own_cache:
            return cold._replace(cached_tokens=(len(prompt) - 1) // self.block * self.block)
        loaded = self.total("loaded_bytes")
        local = self.ask(prompt, **fields)
        assert self.total("loaded_bytes") == loaded
        return local

    def reload(self, prompt, max_tokens=8, **fields):
        """A hit that only the daemon can have supplied."""
        loaded = self.total("loaded_bytes")
        reply = self.ask_afresh(prompt, max_tokens, **fields)
        assert reply.cached_tokens > 0
        assert self.total("loaded_bytes") > loaded
        return reply

    def assert_reloads(self, prompt, local, **fields):
        reply = self.reload(prompt, **fields)
        assert reply.cached_tokens == local.cached_tokens + self.surplus
        assert same(reply, local)

    @contextlib.contextmanager
    def fault(self, name, **options):
        self.engine.in_workers(name, **options)
        try:
            yield
        finally:
            struck = self.engine.in_workers("mend")
        assert any(struck), f"{name} struck no job"
