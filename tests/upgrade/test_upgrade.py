"""Today's daemon and connector beside those of the last release, with real engines on one vLLM.

scripts/install-release.sh installs the release. Each model has one engine with the release's
connector and one with today's. Both use one socket, on which each test starts its own daemons.
"""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from harness.daemon import Daemon, connector_config
from harness.engine import Engine
from harness.process import ProcessError
from tests.models.kinds import KINDS
from tests.support import eventually, fresh_prompt, idle_status, same

RELEASE = Path(__file__).resolve().parents[2] / ".upgrade" / "release"
USE_RELEASE = {"PYTHONPATH": str(RELEASE)}
BLOCK = 32
CACHED_TOKENS = 8 * BLOCK
ENGINE_ARGS = (
    *("--dtype=float32", f"--block-size={BLOCK}", "--max-model-len=1024", "--skip-tokenizer-init"),
    *(f"--kv-cache-memory-bytes={32 << 20}", "--no-disable-hybrid-kv-cache-manager"),
)


class Engines(NamedTuple):
    socket: Path
    release: Engine
    today: Engine


def runs_the_release(process):
    """Whether the native module that a process has loaded is the release's."""
    paths = (Path(mapping.path) for mapping in process.memory_maps())
    (module,) = (path for path in paths if path.match("kvcache_connector/_native*.so"))
    return module.is_relative_to(RELEASE.resolve())


@pytest.fixture(scope="module", params=["llama", "gemma3"], ids=["full attention", "hybrid"])
def engines(request, tmp_path_factory):
    assert RELEASE.is_dir(), "the release is not installed: run `make test-upgrade`"
    folder = tmp_path_factory.mktemp(request.param)
    model = KINDS[request.param].prepare(folder / "model")["model"]
    with contextlib.ExitStack() as stack:
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory()), "kvcache.sock")

        def start(name, env):
            # The long timeout keeps a busy host from turning a hit into a miss.
            config = connector_config(socket, lookup_timeout_ms=10_000)
            env = {"OMP_NUM_THREADS": "1", **env}
            log = folder / f"{name}.log"
            engine = Engine(
                str(model), log, args=ENGINE_ARGS, connector=config, env=env, wait=False
            )
            return stack.enter_context(engine)

        started = Engines(socket, start("release", USE_RELEASE), start("today", {}))
        for engine in (started.release, started.today):
            engine.wait_until_serving()
            for process in (*engine.processes("EngineCore"), *engine.processes("Worker")):
                assert runs_the_release(process) == (engine is started.release)
        yield started


@pytest.fixture
def release_daemon(engines, stack, tmp_path):
    def start(*args):
        log = tmp_path / "release.log"
        daemon = stack.enter_context(
            Daemon(engines.socket, "64MiB", log, args=args, env=USE_RELEASE)
        )
        assert runs_the_release(psutil.Process(daemon.pid))
        return daemon

    return start


@pytest.fixture
def todays_daemon(engines, stack, tmp_path):
    def start(*args, wait=True):
        log = tmp_path / "today.log"
        return stack.enter_context(Daemon(engines.socket, "64MiB", log, args=args, wait=wait))

    return start


def new_prompt():
    return fresh_prompt(CACHED_TOKENS + 5)


def ask(engine, prompt):
    # The engines have no tokenizer, so the logprobs must name their tokens by id.
    return engine.complete(prompt, 8, logprobs=0, ignore_eos=True, return_tokens_as_token_ids=True)


def ask_afresh(engine, prompt):
    """Empties vLLM's own cache first, so that only the daemon can supply a hit."""
    engine.reset_prefix_cache()
    return ask(engine, prompt)


def wait_until_caching(engine):
    prompt = new_prompt()
    eventually(lambda: ask_afresh(engine, prompt).cached_tokens > 0, timeout=60)


def store(engine, daemon, prompt):
    """Returns the reply that a reload must equal, which is that of a hit in vLLM's own cache."""
    wait_until_caching(engine)
    stored = idle_status(daemon)["stored_bytes"]
    assert ask_afresh(engine, prompt).cached_tokens == 0
    local = ask(engine, prompt)
    assert idle_status(daemon)["stored_bytes"] > stored
    return local


def assert_reloads(engine, daemon, prompt, local, tier):
    before = idle_status(daemon)
    reloaded = ask_afresh(engine, prompt)
    after = idle_status(daemon)
    assert reloaded.cached_tokens == local.cached_tokens == CACHED_TOKENS
    from_tier = after["tiers"][tier]["loaded_bytes"] - before["tiers"][tier]["loaded_bytes"]
    assert from_tier == after["loaded_bytes"] - before["loaded_bytes"] > 0
    assert same(reloaded, local)


def test_todays_connector_on_the_releases_daemon_serves_uncached_and_says_why(
    engines, release_daemon
):
    daemon, engine, prompt = release_daemon(), engines.today, new_prompt()

    def has_said_why():
        ask_afresh(engine, new_prompt())
        return "is older than" in engine.log_text()

    eventually(has_said_why, timeout=60)
    first, second = (ask_afresh(engine, prompt) for _ in range(2))
    assert first.cached_tokens == second.cached_tokens == idle_status(daemon)["stored_bytes"] == 0
    assert same(first, second)


@pytest.mark.parametrize("kind", ["disk", "valkey", "s3"])
def test_what_the_release_wrote_to_a_tier_hits_today(
    engines, release_daemon, todays_daemon, request, tmp_path, kind
):
    tier = "disk" if kind == "disk" else "remote"
    if tier == "disk":
        flags = [f"--disk={tmp_path / 'disk'}", "--disk-size=256MiB"]
    else:
        flags = [f"--remote={request.getfixturevalue(kind).url}"]
    old, prompt = release_daemon(*flags), new_prompt()
    local = store(engines.release, old, prompt)
    eventually(lambda: old.status()["tiers"][tier]["queued_blocks"] == 0)
    old.stop()

    new = todays_daemon(*flags)
    assert not runs_the_release(psutil.Process(new.pid))
    wait_until_caching(engines.today)
    assert_reloads(engines.today, new, prompt, local, tier)


def test_a_takeover_from_the_release_keeps_its_blocks_and_its_engine(
    engines, release_daemon, todays_daemon
):
    old, prompt = release_daemon(), new_prompt()
    local = store(engines.release, old, prompt)
    blocks = idle_status(old)["tiers"]["dram"]["blocks"]

    new = todays_daemon("--takeover", wait=False)
    new.wait_until(lambda: old.returncode is not None, "the release's daemon to hand over")
    status = new.status()
    assert (old.returncode, status["pid"]) == (0, new.pid)
    assert not runs_the_release(psutil.Process(new.pid))
    assert status["tiers"]["dram"]["blocks"] == blocks > 0

    # The release's engine is given no time to attach again, since its session must have survived.
    assert_reloads(engines.release, new, prompt, local, "dram")
    later = new_prompt()
    assert_reloads(engines.release, new, later, store(engines.release, new, later), "dram")
    wait_until_caching(engines.today)
    assert_reloads(engines.today, new, prompt, local, "dram")


def test_the_release_refuses_a_disk_with_compressed_blocks_and_leaves_it_whole(
    engines, release_daemon, todays_daemon, tmp_path
):
    flags = [f"--disk={tmp_path / 'disk'}", "--disk-size=256MiB"]
    new, prompt = todays_daemon(*flags, "--compression=on"), new_prompt()
    local = store(engines.today, new, prompt)
    new.stop()
    with pytest.raises(ProcessError, match="format version 2"):
        release_daemon(*flags)

    new = todays_daemon(*flags)
    assert new.status()["tiers"]["disk"]["compression_ratio"] > 1
    wait_until_caching(engines.today)
    assert_reloads(engines.today, new, prompt, local, "disk")


def test_the_release_misses_compressed_values_in_valkey_and_does_not_delete_them(
    engines, release_daemon, todays_daemon, valkey
):
    new, prompt = todays_daemon(f"--remote={valkey.url}", "--compression=on"), new_prompt()
    store(engines.today, new, prompt)
    new.stop()
    compressed = set(valkey.call("KEYS", "*.z").split())

    old = release_daemon(f"--remote={valkey.url}")
    store(engines.release, old, prompt)
    assert old.status()["tiers"]["remote"]["corrupt_blocks"] == 0
    assert set(valkey.call("KEYS", "*.z").split()) == compressed != set()
