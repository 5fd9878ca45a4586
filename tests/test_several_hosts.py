"""An engine whose ranks are on several hosts, each with a daemon of its own."""

import os
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from vllm.lora.request import LoRARequest

from harness.daemon import Daemon, connector_config
from kvcache_connector.vllm.identity import weights
from tests.simulated_caches import FULL, MLA, STATE, WINDOW
from tests.simulation import BLOCK, PAGE_BYTES, both_schedulers, refused_on_oldest
from tests.support import eventually, fresh_prompt, idle_status
from tests.turmoil import replayed_fraction, run_turmoil

HIT = 4 * BLOCK
PROMPT = fresh_prompt(HIT + 5)


def hybrid(caches, stages, name):
    return pytest.param(caches, stages, id=name, marks=refused_on_oldest)


every_shape = pytest.mark.parametrize(
    ("caches", "stages"),
    [
        pytest.param([FULL], 1, id="tensor"),
        pytest.param([MLA], 1, id="MLA"),
        hybrid([MLA], 2, "pipeline"),
        hybrid([FULL, WINDOW, STATE], 1, "hybrid"),
        hybrid([replace(FULL, stage=1), WINDOW], 2, "a host without full attention"),
    ],
)
either_host = pytest.mark.parametrize("host", [0, 1], ids=["the scheduler's", "the other"])


class Cluster:
    """Two hosts with two ranks on each. The scheduler runs on the first."""

    def __init__(self, stack, simulate, socket, folder):
        self._stack, self._simulate, self._folder = stack, simulate, folder
        self.sockets = [socket, Path(stack.enter_context(tempfile.TemporaryDirectory()), "s")]
        self.daemons = [None, None]

    def start_daemon(self, host, *args):
        if self.daemons[host] is not None:
            self.daemons[host].stop()
        daemon = Daemon(self.sockets[host], "32MiB", self._folder / f"{host}.log", args=args)
        self.daemons[host] = self._stack.enter_context(daemon)

    def start_engine(self, **options):
        sockets = [socket for socket in self.sockets for _ in range(2)]
        return self._simulate(ranks=4, sockets=sockets, **options).attached()

    def pages(self, direction):
        return [idle_status(daemon)[f"{direction}_bytes"] / PAGE_BYTES for daemon in self.daemons]


@pytest.fixture
def cluster(stack, simulate, socket, tmp_path):
    cluster = Cluster(stack, simulate, socket, tmp_path)
    for host in range(2):
        cluster.start_daemon(host)
    return cluster


@both_schedulers
@every_shape
def test_a_prompt_and_its_reply_reload_from_both_daemons(cluster, caches, stages, run_ahead):
    engine = cluster.start_engine(caches=caches, stages=stages, run_ahead=run_ahead)
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    assert all(cluster.pages("loaded"))
    first = engine.complete(fresh_prompt(10 * BLOCK), BLOCK + 1)
    assert engine.serve(list(first.all_token_ids), 3) == 11 * BLOCK


@pytest.mark.parametrize(("cache", "stored"), [(FULL, 2 * 4), (MLA, 4)], ids=["full", "MLA"])
def test_each_daemon_keeps_only_what_its_own_ranks_need(cluster, cache, stored):
    engine = cluster.start_engine(caches=[cache])
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    assert cluster.pages("stored") == [stored, stored]
    assert cluster.pages("loaded") == [2 * 4, 2 * 4]
    assert [daemon.status()["lookups"] for daemon in cluster.daemons] == [2, 2]


@either_host
@pytest.mark.parametrize("lost", range(4))
def test_a_hit_is_the_least_that_all_hosts_have(cluster, host, lost):
    engine = cluster.start_engine(delays=[0] * 4)
    engine.lose_store(lost, rank=2 * host + 1)
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, lost * BLOCK]
    assert cluster.pages("loaded") == [2 * lost, 2 * lost]
    assert engine.serve(PROMPT) == HIT


@refused_on_oldest
def test_hosts_that_lack_different_windows_settle_on_a_hit_that_both_have(cluster):
    caches, prompt = [FULL, replace(WINDOW, window=BLOCK)], fresh_prompt(6 * BLOCK + 5)
    engine = cluster.start_engine(caches=caches, delays=[0] * 4)
    engine.lose_store(4, 5, rank=0, job=1)
    engine.lose_store(5, 6, rank=2, job=1)
    assert [engine.serve(prompt) / BLOCK for _ in range(3)] == [0, 4, 6]


@either_host
@every_shape
def test_a_dead_daemon_costs_hits_until_an_empty_one_has_been_filled(cluster, host, caches, stages):
    engine = cluster.start_engine(caches=caches, stages=stages)
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    cluster.daemons[host].stop()
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, 0]
    cluster.start_daemon(host)
    eventually(lambda: engine.serve(PROMPT) == HIT)


@either_host
def test_a_frozen_daemon_holds_up_no_step(cluster, host):
    engine = cluster.start_engine()
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    engine.forget()
    os.kill(cluster.daemons[host].pid, signal.SIGSTOP)
    try:
        waiting, other = engine.add(PROMPT), engine.add(fresh_prompt(5), max_tokens=5)
        engine.step_until(other.is_finished)
        assert not waiting.is_finished()
        engine.drain()
        assert engine.skipped(waiting) == 0
    finally:
        os.kill(cluster.daemons[host].pid, signal.SIGCONT)
    eventually(lambda: engine.serve(PROMPT) == HIT)


def test_a_prompt_that_the_first_host_lacks_runs_in_the_first_step(cluster):
    engine = cluster.start_engine()
    request = engine.add(PROMPT)
    time.sleep(0.2)  # The first host's daemon answers meanwhile. The other cannot be asked yet.
    engine.step()
    assert request.is_finished()


def test_a_scheduler_on_a_host_without_ranks_needs_no_daemon(cluster, warnings):
    engine = cluster.start_engine(transfer=connector_config("/none/s", lookup_timeout_ms=1500))
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    assert not warnings


@every_shape
def test_each_host_reloads_from_its_own_disk(cluster, tmp_path, caches, stages):
    for expected in (0, HIT):
        for host in range(2):
            cluster.start_daemon(host, f"--disk={tmp_path}/disk{host}", "--disk-size=8MiB")
        assert cluster.start_engine(caches=caches, stages=stages).serve(PROMPT) == expected


@pytest.mark.parametrize(("cache", "objects"), [(FULL, 2 * 4), (MLA, 4)], ids=["full", "MLA"])
def test_hosts_that_swap_places_reload_from_the_remote_tier(cluster, valkey, cache, objects):
    for host in range(2):
        cluster.start_daemon(host, "--remote", valkey.url)
    assert cluster.start_engine(caches=[cache]).serve(PROMPT) == 0
    eventually(lambda: len(valkey.call("KEYS", "*").split()) == objects)
    cluster.start_daemon(1, "--remote", valkey.url)
    cluster.sockets.reverse()
    assert cluster.start_engine(caches=[cache]).serve(PROMPT) == HIT


def test_other_weights_on_one_host_share_nothing(cluster, monkeypatch):
    def serve(*by_host):
        answers = iter(by_host)
        monkeypatch.setattr(weights, "identify", lambda *_: next(answers))
        return cluster.start_engine().serve(PROMPT)

    assert [serve("a", "a"), serve("a", "b"), serve("a", "a")] == [0, 0, HIT]


def test_a_request_with_an_adapter_is_served_uncached(cluster, warnings):
    engine, lora = cluster.start_engine(), LoRARequest("name", 1, "/adapter")
    assert [engine.serve(PROMPT, lora_request=lora) for _ in range(2)] == [0, 0]
    assert "may differ between the engine's hosts" in warnings[0]


@pytest.mark.parametrize(
    ("caches", "stages"), [pytest.param([MLA], 1, id="MLA"), hybrid([FULL, WINDOW], 2, "hybrid")]
)
def test_slow_copies_through_preemption_and_aborts(cluster, caches, stages):
    options = {"caches": caches, "stages": stages}
    engine = cluster.start_engine(pages=18 * len(caches), delays=[2, 0, 7, 1], **options)
    requests = run_turmoil(engine, cluster.daemons[1], seed=0, count=20)
    assert replayed_fraction(cluster.start_engine(**options), requests) > 0.5
