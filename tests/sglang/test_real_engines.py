"""Whole SGLang servers on a CPU. A reload must give the logprobs of a hit in SGLang's own cache.

An engine takes half a minute to start, so the tests of a class share one.
"""

import contextlib
import json
import random
import re
import subprocess
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import model_kinds, small_models
from harness.daemon import Daemon, connector_config, mapped_pool
from harness.engine import Engine
from harness.process import installed_program
from harness.sglang.engine import LAUNCH_SERVER, WITH_CPU_GAPS_FILLED, SGLang, linker_flags
from tests.conftest import SHAPE
from tests.models.test_endpoint_commands import fresh_text, write_byte_tokenizer
from tests.models.zoo import write_adapter
from tests.support import eventually, fresh_prompt, frozen, idle_status, same

LENGTH, HIT = 300, 288
SIZES = ["--dtype=float32", "--page-size=16", "--max-total-tokens=4096"]
KVCACHE = str(installed_program("kvcache"))


class Site:
    """A daemon with a disk tier, which a test may replace, and a model."""

    def __init__(self, folder, stack):
        self.folder, self.socket, self._stack = folder, folder / "s", stack
        self.model = small_models.write(folder / "model", SHAPE)
        write_byte_tokenizer(self.model)
        self.start_daemon()

    def start_daemon(self):
        flags = [f"--disk={self.folder}/disk", "--disk-size=256MiB", "--http=127.0.0.1:0"]
        daemon = Daemon(self.socket, "128MiB", self.folder / "daemon.log", args=flags)
        self.daemon = self._stack.enter_context(daemon)

    def start(self, *args, model=None, **options):
        """With a `program` that is `kvcache run`, the linker's flags are left to that."""
        if options.get("program", LAUNCH_SERVER)[0] != KVCACHE:
            args = (*linker_flags(self.socket, lookup_timeout_ms=2000), *args)
        log = self.folder / f"engine-{time.monotonic_ns()}.log"
        return SGLang(model or self.model, log, args=[*SIZES, *args], **options)

    def get(self, path):
        address = self.daemon.log_text().partition("http://")[2].split()[0].partition("/")[0]
        with urllib.request.urlopen(f"http://{address}/{path}") as response:
            return response.read().decode()

    def run(self, *args):
        result = subprocess.run([KVCACHE, *args, "--json"], capture_output=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)


@contextlib.contextmanager
def new_site():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield Site(Path(folder), stack)


@pytest.fixture(scope="class")
def site():
    with new_site() as site:
        yield site


@pytest.fixture(scope="class")
def engine(site):
    run = (KVCACHE, "run", f"--socket={site.socket}", "--", "sglang", "serve")
    config = json.dumps({"linker_extra_config": {"lookup_timeout_ms": 2000}})
    with site.start(f"--unified-cache-external-linker-config={config}", program=run) as engine:
        yield engine


def ask(engine, prompt, **fields):
    return engine.complete(prompt, 8, **fields)


def ask_afresh(engine, prompt, **fields):
    engine.flush_cache()
    return ask(engine, prompt, **fields)


def store(engine, **fields):
    """Returns a new prompt, and the reply of a hit in SGLang's own cache."""
    prompt = fresh_prompt(LENGTH)
    assert ask(engine, prompt, **fields).cached_tokens == 0
    local = ask(engine, prompt, **fields)
    assert (local.cached_tokens, local.loaded_tokens) == (HIT, 0)
    engine.flush_cache()
    return prompt, local


def caches(engine):
    ask(engine, prompt := fresh_prompt(LENGTH))
    return ask_afresh(engine, prompt).loaded_tokens == HIT


def check_reload(engine, prompt, local, **fields):
    # A flush leaves the bytes in the pages, so another prompt overwrites those first.
    engine.flush_cache()
    engine.complete(fresh_prompt(2 * LENGTH), 1)
    reloaded = ask_afresh(engine, prompt, **fields)
    assert reloaded.cached_tokens == reloaded.loaded_tokens == HIT
    assert same(reloaded, local)


def check_corruption_shows(site, engine):
    with mapped_pool(site.daemon) as pool:
        before = pool[:]
        prompt, local = store(engine)
        idle_status(site.daemon)
        # This zeroes 16 KiB of what that prompt has added, which is half a page of the Llama.
        steps = range(0, len(pool), 4096)
        changed = [at for at in steps if pool[at : at + 4096] != before[at : at + 4096]]
        middle = len(changed) * 4 // 5
        for at in changed[middle : middle + 4]:
            pool[at : at + 4096] = bytes(4096)
    reloaded = ask_afresh(engine, prompt)
    assert reloaded.cached_tokens == HIT
    assert not same(reloaded, local)


@contextlib.contextmanager
def under_load(engine):
    """Keeps sending more prompts than SGLang's cache holds. Each must get its usual tokens."""
    prompts = [fresh_prompt(LENGTH) for _ in range(20)]
    expected = [engine.complete(prompt, 2).token_ids for prompt in prompts]
    is_over, answered = threading.Event(), []

    def send(rng):
        while not is_over.is_set():
            index = rng.randrange(len(prompts))
            assert engine.complete(prompts[index], 2).token_ids == expected[index]
            answered.append(index)

    def wait_for_answers():
        wanted = len(answered) + 12
        eventually(lambda: len(answered) >= wanted or any(own.done() for own in senders), 60)

    with ThreadPoolExecutor(4) as threads:
        senders = [threads.submit(send, random.Random(seed)) for seed in range(4)]
        try:
            wait_for_answers()
            yield wait_for_answers
        finally:
            is_over.set()
        for sender in senders:
            sender.result()


class TestOneEngine:
    def test_a_reload_equals_a_local_hit_and_is_reported(self, site, engine):
        check_reload(engine, *store(engine))
        eventually(lambda: site.daemon.status()["total"]["requests"] == 4)
        status = site.daemon.status()
        counts = [status["total"][f"{source}_tokens"] for source in ("local", "loaded", "computed")]
        assert counts == [HIT, HIT, 5 * LENGTH - 2 * HIT]
        assert [(own["name"], own["engines"]) for own in status["models"]] == [(str(site.model), 1)]
        # SGLang's log shows no levels, so any further line of the linker counts as a warning.
        assert re.findall(r"\] kvcache: (\w+)", engine.log_text()) == ["caching"]

    def test_top_and_the_live_pages_data_show_it(self, site, engine):
        check_reload(engine, *store(engine))
        top = [KVCACHE, "top", "--once", f"--socket={site.socket}"]
        screen, status = (
            subprocess.check_output(top, text=True),
            json.loads(site.get("status.json")),
        )
        assert re.search(r"Supplied by kvcache: [1-9]", screen)
        (name,) = (own["name"] for own in status["clients"] if "rank" not in own["name"])
        assert name.startswith("sglang ")
        assert name in screen
        assert status["total"]["loaded_tokens"] >= HIT

    def test_a_corrupted_page_changes_the_logprobs(self, site, engine):
        check_corruption_shows(site, engine)

    def test_a_salt_keeps_prompts_apart(self, engine):
        prompt, local = store(engine, cache_salt="one")
        check_reload(engine, prompt, local, cache_salt="one")
        assert ask_afresh(engine, prompt, cache_salt="two").cached_tokens == 0

    def test_generated_tokens_are_stored_too(self, engine):
        prompt = fresh_prompt(LENGTH)
        prompt += engine.complete(prompt, 40).token_ids
        assert ask_afresh(engine, prompt).cached_tokens == 336

    def test_a_burst_that_outgrows_sglangs_cache_hits_throughout(self, engine):
        prompts = [fresh_prompt(1025) for _ in range(10)]
        expected = [ask(engine, prompt).token_ids for prompt in prompts]
        engine.flush_cache()
        with ThreadPoolExecutor(2 * len(prompts)) as threads:
            replies = list(threads.map(lambda prompt: ask(engine, prompt), prompts * 2))
        assert [reply.cached_tokens for reply in replies] == [1024] * len(replies)
        assert [reply.token_ids for reply in replies] == expected * 2

    def test_warm_stores_what_a_chat_then_loads(self, site, engine):
        (file := site.folder / "system.txt").write_text(text := fresh_text(400))
        flags = [f"--url={engine.url}", f"--socket={site.socket}", "--salt=team", "--pin=1m"]
        (warmed,) = site.run("warm", f"--system={file}", *flags)["prompts"]
        assert warmed["cached_tokens"] == warmed["tokens"] == 400
        engine.flush_cache()
        messages = [{"role": "system", "content": text}, {"role": "user", "content": "Why?"}]
        chat = {"messages": messages, "max_tokens": 1, "cache_salt": "team"}
        usage = json.loads(engine.post("/v1/chat/completions", chat))["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 400

    def test_bench_serve_finds_the_caches_size_and_overflows_it(self, site, engine):
        before = site.daemon.status()["loaded_bytes"]
        flags = [f"--url={engine.url}", "--samples=6", "--tokens=512"]
        report = site.run("bench", "serve", *flags)
        assert report["engine_cache"] == {"tokens": 4096, "source": f"{engine.url}/server_info"}
        assert site.daemon.status()["loaded_bytes"] > before

    def test_the_doctor_and_the_metrics_know_it(self, site, engine):
        findings = site.run("doctor", f"--socket={site.socket}", "--dram=64MiB")["findings"]
        assert [own["level"] for own in findings if own["check"] == "SGLang"] == ["ok"]
        check_reload(engine, *store(engine))
        lines = site.get("metrics").splitlines()
        (loaded,) = (line for line in lines if 'prompt_tokens_total{source="dram"}' in line)
        assert float(loaded.split()[1]) > 0

    def test_vllm_shares_the_daemon_and_no_block(self, site, engine):
        args = ["--dtype=float32", f"--kv-cache-memory-bytes={16 << 20}", "--max-model-len=1024"]
        connector = connector_config(site.socket, lookup_timeout_ms=2000)
        prompt, local = store(engine)
        with Engine(
            str(site.model), site.folder / "vllm.log", args=args, connector=connector
        ) as vllm:
            assert vllm.complete(prompt, 8).cached_tokens == 0
            assert vllm.complete(other := fresh_prompt(LENGTH), 8).cached_tokens == 0
            vllm.reset_prefix_cache()
            with ThreadPoolExecutor(1) as thread:
                reloading = thread.submit(vllm.complete, prompt, 8)
                check_reload(engine, prompt, local)
            assert reloading.result().cached_tokens == 256
            assert ask(engine, other).cached_tokens == 0
            assert [own["engines"] for own in site.daemon.status()["models"]] == [1, 1]

    def test_a_request_that_is_aborted_during_its_load_leaks_nothing(self, site, engine):
        """SGLang checks that all of its pages are free at each flush, and stops if they are not."""
        prompt, local = store(engine)
        lookups = idle_status(site.daemon)["lookups"]
        with ThreadPoolExecutor(1) as thread:
            with frozen(site.daemon):
                reply = thread.submit(engine.post, "/generate", {"input_ids": prompt})
                eventually(lambda: engine.load()["num_waiting_reqs"] == 1)
                engine.pause("in_place")
            # The paused engine leaves the answer unread, so its load meets a frozen daemon.
            eventually(lambda: site.daemon.status()["lookups"] > lookups)
            with frozen(site.daemon):
                engine.resume()
                eventually(lambda: engine.load()["num_waiting_prefetch_tokens"] == HIT)
                engine.post("/abort_request", {"abort_all": True})
                eventually(lambda: engine.load()["num_waiting_reqs"] == 0)
                assert engine.load()["num_used_tokens"] == HIT, "the copy still has its pages"
        assert json.loads(reply.result())["meta_info"]["finish_reason"]["type"] == "abort"
        engine.flush_cache()
        assert idle_status(site.daemon)["leases"] == 0
        check_reload(engine, prompt, local)

    def test_a_frozen_and_then_killed_daemon_costs_no_request(self, site, engine):
        prompt, local = store(engine)
        with under_load(engine) as wait_for_answers:
            with frozen(site.daemon):
                wait_for_answers()
            wait_for_answers()
            site.daemon.kill()
            wait_for_answers()
            site.start_daemon()
            eventually(lambda: site.daemon.status()["loaded_bytes"] > 0, 60)
        check_reload(engine, prompt, local)  # It comes from the disk.

    def test_weights_that_are_updated_during_a_store_miss(self, site, engine):
        prompt, local = store(engine)
        other = small_models.write(site.folder / "other", SHAPE, seed=1)
        check_reload(engine, prompt, local)
        with frozen(site.daemon):
            engine.complete(prompt[: HIT + 1], 20)  # Only its store needs the daemon.
            engine.post("/update_weights_from_disk", {"model_path": str(other)})
        assert ask(engine, prompt).cached_tokens == 0
        eventually(lambda: caches(engine))  # A store that times out drops its connection.
        ask(engine, prompt)
        updated = ask(engine, prompt)
        assert not same(updated, local)
        check_reload(engine, prompt, updated)

    def test_weights_can_be_updated_while_requests_are_retracted(self, site, engine):
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(engine.complete, fresh_prompt(LENGTH), 300)
            eventually(lambda: engine.load()["num_running_reqs"] == 1)
            engine.pause("retract")
            try:
                engine.post("/update_weights_from_disk", {"model_path": str(site.model)})
                assert not reply.done()
            finally:
                engine.resume()
        assert len(reply.result().token_ids) == 300


def test_a_restart_hits_unless_the_weights_at_that_path_are_new():
    with new_site() as site:
        run = (KVCACHE, "run", f"--socket={site.socket}", "--", *LAUNCH_SERVER)
        with site.start(program=run) as engine:
            prompt, local = store(engine)
        with site.start("--max-total-tokens=2048") as engine:
            check_reload(engine, prompt, local)
        small_models.write(site.model, SHAPE, seed=1)
        with site.start() as engine:
            assert ask(engine, prompt).cached_tokens == 0
            assert ask_afresh(engine, prompt).cached_tokens == HIT


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
YARN |= {"original_max_position_embeddings": 2048, "mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    ("kind", "changes", "shards"),
    [
        ("gemma3_text", {}, [2, 2]),
        ("deepseek_v3", {"rope_parameters": YARN, "moe_layer_freq": 1}, [1]),
    ],
    ids=["sliding window", "MLA"],
)
def test_a_kind_of_model_reloads_on_two_ranks(kind, changes, shards):
    with new_site() as site:
        model = model_kinds.write(site.folder / kind, kind, **changes)
        options = {"env": {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}, "program": WITH_CPU_GAPS_FILLED}
        with site.start("--tp-size=2", "--skip-tokenizer-init", model=model, **options) as engine:
            check_reload(engine, *store(engine))
            assert [own["shards"] for own in site.daemon.status()["models"]] == shards
            check_corruption_shows(site, engine)


def test_a_data_parallel_replica_loads_what_the_other_stored():
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    with new_site() as site, site.start("--dp-size=2", env=cores) as engine:
        prompt, local = store(engine, routed_dp_rank=0)
        check_reload(engine, prompt, local, routed_dp_rank=1)
        assert [own["engines"] for own in site.daemon.status()["models"]] == [2]


def test_adapters_are_known_by_their_content():
    with new_site() as site:
        # SGLang ignores an adapter's keys and values unless it has queries too.
        first, copy = (
            write_adapter(site.folder / name, SHAPE, 0, "qkv") for name in ("first", "copy")
        )
        flags = ["--enable-lora", "--lora-backend=torch_native", f"--lora-paths=first={first}"]
        with site.start(*flags, program=WITH_CPU_GAPS_FILLED) as engine:
            prompt, local = store(engine, lora_path="first")
            check_reload(engine, prompt, local, lora_path="first")
            plain = ask_afresh(engine, prompt)
            assert plain.cached_tokens == 0
            assert not same(plain, local)

            engine.post("/load_lora_adapter", {"lora_name": "copy", "lora_path": str(copy)})
            check_reload(engine, prompt, local, lora_path="copy")

            engine.post("/unload_lora_adapter", {"lora_name": "first"})
            write_adapter(first, SHAPE, 1, "qkv")
            engine.post("/load_lora_adapter", {"lora_name": "first", "lora_path": str(first)})
            assert ask_afresh(engine, prompt, lora_path="first").cached_tokens == 0
            assert ask_afresh(engine, prompt, lora_path="first").cached_tokens == HIT
