"""One `vllm serve` with a rank in each of two network namespaces, and a daemon beside each."""

import contextlib
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.daemon import Daemon, connector_config
from harness.engine import Engine
from harness.process import installed_program
from tests import network
from tests.models.kinds import ON_OLDEST_VLLM
from tests.support import eventually, fresh_prompt, frozen, idle_status, mapped_pool, same

pytestmark = pytest.mark.skipif(ON_OLDEST_VLLM, reason="vLLM 0.19's CPU backend needs one host")

BLOCK, HIT = 32, 256
_ARGS = [
    *("--tensor-parallel-size=2", "--nnodes=2", "--distributed-executor-backend=mp"),
    *("--dtype=float32", f"--block-size={BLOCK}", "--max-model-len=1024", "--max-num-seqs=8"),
    "--num-gpu-blocks-override=160",
]
# vLLM takes ranks that share /dev/shm for one host, and would then not use the network.
_OWN_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
either_host = pytest.mark.parametrize("host", [0, 1], ids=["the scheduler's", "the other"])


class Cluster:
    def __init__(self, stack, hosts, model, folder):
        self._stack, self._hosts, self._folder = stack, hosts, folder
        self._sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._models = [model, shutil.copytree(model, folder / "copy of the model")]
        self.daemons, self.engines = [None, None], []
        for host in range(2):
            self.start_daemon(host)
        self.start_engine()

    def start_daemon(self, host):
        if self.daemons[host] is not None:
            self.daemons[host].stop()
        flags = [f"--disk={self._folder}/disk{host}", "--disk-size=256MiB"]
        with self._hosts[host].entered():
            log = self._folder / f"daemon{host}.log"
            daemon = Daemon(self._sockets / str(host), "64MiB", log, args=flags)
        self.daemons[host] = self._stack.enter_context(daemon)

    def start_engine(self):
        for engine in self.engines:
            engine.stop(grace=0)
        self.engines = [self._stack.enter_context(self._start_node(host)) for host in range(2)]
        self.engines[0].wait_until_serving()
        assert "on the host of rank 1" in self.engines[0].log.read_text()

    def _start_node(self, host):
        args = [*_ARGS, f"--master-addr={self._hosts[0].address}", f"--node-rank={host}"]
        env = {
            "VLLM_HOST_IP": self._hosts[host].address,
            "GLOO_SOCKET_IFNAME": network.INTERFACE,
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "OMP_NUM_THREADS": "1",
            "TORCH_COMPILE_DISABLE": "1",
            "HF_HUB_OFFLINE": "1",
        }
        with self._hosts[host].entered():
            return Engine(
                str(self._models[host]),
                self._folder / f"vllm{host}.log",
                args=[*args, "--headless"] if host else args,
                connector=connector_config(self.daemons[host].socket, lookup_timeout_ms=1000),
                env=env,
                prefix=_OWN_SHM,
                wait=False,
            )

    def ask(self, prompt):
        return self.engines[0].complete(prompt, 4, logprobs=0, ignore_eos=True)

    def ask_afresh(self, prompt):
        self.engines[0].reset_prefix_cache()
        return self.ask(prompt)

    def warm(self):
        """A prompt that both daemons have, and the reply that vLLM's own cache gave for it."""
        prompt = fresh_prompt(HIT + 5)
        assert self.ask(prompt).cached_tokens == 0
        local = self.ask(prompt)
        assert local.cached_tokens == HIT
        eventually(lambda: self.ask_afresh(prompt).cached_tokens == HIT, timeout=60)
        return prompt, local

    def assert_reloads(self, prompt, local):
        before = [idle_status(daemon)["loaded_bytes"] for daemon in self.daemons]
        reply = self.ask_afresh(prompt)
        assert reply.cached_tokens == HIT
        assert same(reply, local)
        for daemon, loaded in zip(self.daemons, before, strict=True):
            assert idle_status(daemon)["loaded_bytes"] > loaded

    def clear(self, host):
        command = ["clear", "--all", "--socket", self.daemons[host].socket]
        subprocess.run([installed_program("kvcache"), *command], check=True)


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    with network.two_hosts() as hosts, hosts[0].entered(), contextlib.ExitStack() as stack:
        yield Cluster(stack, hosts, model, tmp_path_factory.mktemp("two-hosts"))


def test_a_reload_is_the_same_as_a_local_hit_unless_the_other_hosts_pool_is_corrupted(cluster):
    prompt, local = cluster.warm()
    cluster.assert_reloads(prompt, local)
    with mapped_pool(cluster.daemons[1]) as pool:
        content, pool[:] = pool[:], bytes(len(pool))
        assert not same(cluster.ask_afresh(prompt), local)
        pool[:] = content
    cluster.assert_reloads(prompt, local)


@either_host
def test_an_emptied_daemon_costs_one_hit(cluster, host):
    prompt, local = cluster.warm()
    cluster.clear(host)
    assert cluster.ask_afresh(prompt).cached_tokens == 0
    cluster.assert_reloads(prompt, local)


@contextlib.contextmanager
def under_load(cluster, references):
    """Yields a function that waits for that many more replies. Each must equal its reference."""
    stop, replies = threading.Event(), []

    def send(own):
        while not stop.is_set():
            for prompt, reference in own:
                reply = cluster.ask(prompt)
                assert same(reply, reference)
                replies.append(reply)

    def wait_for(count):
        wanted = len(replies) + count
        eventually(lambda: len(replies) >= wanted or any(s.done() for s in senders), timeout=120)

    with ThreadPoolExecutor(3) as threads:
        senders = [threads.submit(send, references[start::3]) for start in range(3)]
        try:
            yield wait_for
        finally:
            stop.set()
    for sender in senders:
        sender.result()


@pytest.fixture(scope="module")
def references(cluster):
    """More prompts than vLLM's own cache holds, so that most of them must be loaded."""
    prompts = [fresh_prompt(HIT + 5) for _ in range(30)]
    return [(prompt, cluster.ask(prompt)) for prompt in prompts]


@either_host
@pytest.mark.parametrize("fault", ["kill", "freeze", "clear"])
def test_a_fault_under_load_costs_hits_and_no_request(cluster, references, fault, host):
    def loaded():
        return cluster.daemons[1 - host].status()["loaded_bytes"]

    with under_load(cluster, references) as wait_for:
        before = loaded()
        eventually(lambda: loaded() > before, timeout=120)
        if fault == "kill":
            cluster.daemons[host].kill()
            wait_for(10)
            cluster.start_daemon(host)
        elif fault == "freeze":
            with frozen(cluster.daemons[host]):
                wait_for(10)
        else:
            cluster.clear(host)
        wait_for(10)
    cluster.assert_reloads(*cluster.warm())


def test_a_new_engine_reloads_from_the_disks_of_new_daemons(cluster):
    prompt, local = cluster.warm()
    for host in range(2):
        cluster.start_daemon(host)
    cluster.start_engine()
    cluster.assert_reloads(prompt, local)
