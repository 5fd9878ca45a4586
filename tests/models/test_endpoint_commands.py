"""`kvcache warm` and `kvcache bench serve`, against a real `vllm serve` with a chat template."""

import contextlib
import json
import random
import string
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.daemon import Daemon, connector_config
from harness.engine import Engine
from harness.process import installed_program
from tests.models.kinds import KINDS, ON_OLDEST_VLLM
from tests.support import eventually, fresh_prompt, idle_status

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CONTEXT = 2048
ENGINE_PAGES = 200
BLOCK = 32
ONLY_FULL_ATTENTION = pytest.mark.parametrize("server", ["llama"], indirect=True)


def write_byte_tokenizer(folder):
    """Each character of ASCII text is one token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: at for at, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def fresh_text(characters):
    return "".join(random.Random(str(fresh_prompt(8))).choices(string.ascii_letters, k=characters))


class Server:
    def __init__(self, engine, folder):
        self.engine, self.folder, self.socket = engine, folder, folder / "kvcache.sock"

    @contextlib.contextmanager
    def daemon(self, dram, *flags):
        with Daemon(self.socket, dram, self.folder / "daemon.log", args=flags) as daemon:
            eventually(lambda: len(daemon.status()["clients"]) == 2)
            yield daemon

    def run(self, *args):
        command = [installed_program("kvcache"), *args, "--url", self.engine.url, "--json"]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)

    def warm(self, *args, **files):
        for name, text in files.items():
            (self.folder / name).write_text(text)
        return self.run("warm", "--socket", self.socket, *args)["prompts"]

    def chat(self, system, user, **fields):
        """Returns the tokens that hit vLLM's own cache, and those that were loaded."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        body = {"messages": messages, "max_tokens": 1, **fields}
        body["kv_transfer_params"] = {"kvcache_report": True}
        url, headers = (
            f"{self.engine.url}/v1/chat/completions",
            {"Content-Type": "application/json"},
        )
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as reply:
            report = json.load(reply)["kv_transfer_params"]["kvcache_report"]
        return report["local_tokens"], report["loaded_tokens"]

    def loaded_afresh(self, system, user, **fields):
        self.engine.reset_prefix_cache()
        return self.chat(system, user, **fields)[1]


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen3_next"])
def server(request, tmp_path_factory):
    args = KINDS[request.param].prepare(tmp_path_factory.mktemp("model"))
    write_byte_tokenizer(args["model"])
    flags = [f"--dtype={args.get('dtype', 'float32')}", f"--max-model-len={CONTEXT}"]
    flags += [f"--block-size={BLOCK}", f"--num-gpu-blocks-override={ENGINE_PAGES}"]
    flags += ["--enable-prefix-caching", "--no-disable-hybrid-kv-cache-manager", "--max-num-seqs=8"]
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCH_COMPILE_DISABLE": "1"}
    log = tmp_path_factory.mktemp("log") / "vllm.log"
    # The folder is not under pytest's, whose path can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = connector_config(folder / "kvcache.sock", lookup_timeout_ms=10_000)
        options = {"args": flags, "connector": config, "env": env}
        with Engine(str(args["model"]), log, **options) as engine:
            yield Server(engine, folder)


def test_chats_load_all_that_was_pinned_even_after_a_restart(server, tmp_path):
    system, document = fresh_text(600) + "\n", fresh_text(700) + "\n"
    disk = [f"--disk={tmp_path}/disk", "--disk-size=256MiB"]
    with server.daemon("64MiB", *disk) as daemon:
        flags = ["--system=system", "document", "--salt=tenant", "--pin=1h"]
        alone, both = server.warm(*flags, system=system, document=document)
        block = max(model["block_tokens"] for model in daemon.status()["models"])
        assert alone["tokens"] == (len("<system>") + 600) // block * block > 0
        assert both["tokens"] == (len("<system></><user>") + 1301) // block * block
        pinned = daemon.status()["pinned_bytes"]
    with server.daemon("64MiB", *disk) as daemon:
        eventually(lambda: daemon.status()["pinned_bytes"] == pinned)
        read, salt = daemon.status()["tiers"]["disk"]["loaded_bytes"], {"cache_salt": "tenant"}
        assert server.loaded_afresh(system, "Hello", **salt) == alone["tokens"]
        assert server.loaded_afresh(system, f"{document}\nWhy?", **salt) == both["tokens"]
        assert daemon.status()["tiers"]["disk"]["loaded_bytes"] == read
        assert server.loaded_afresh(system, "Hello") == 0


def test_a_prompt_that_only_vllm_has_reaches_the_daemon(server):
    system = fresh_text(900)
    server.chat(system, fresh_text(600))
    with server.daemon("64MiB"):
        (warmed,) = server.warm("--system=system", system=system)
        assert server.loaded_afresh(system, "Hello") == warmed["tokens"] > 0


@ONLY_FULL_ATTENTION
def test_a_full_pool_takes_a_prompt_that_it_had_left_to_vllm(server):
    system = fresh_text(700)
    with server.daemon("4MiB") as daemon:
        server.engine.reset_prefix_cache()
        server.chat(system, "Hello")
        others = [fresh_text(500) for _ in range(5)]
        for other in others * 3:
            server.chat(other, "Hello")
        stored = idle_status(daemon)["stored_bytes"]
        assert server.chat(system, "Hello") == (704, 0)
        assert idle_status(daemon)["stored_bytes"] == stored

        (warmed,) = server.warm("--system=system", "--pin=1h", system=system)
        for other in others:
            server.loaded_afresh(other, "Hello")
        assert server.loaded_afresh(system, "Hello") == warmed["tokens"] == 704


@pytest.mark.parametrize("workload", ["chat", "documents", "agent"])
@ONLY_FULL_ATTENTION
def test_the_benchmark_misses_then_hits_vllm_and_then_hits_the_daemon(server, workload):
    with server.daemon("128MiB") as daemon:
        report = server.run("bench", "serve", "--workload", workload, "--samples=6")
        loaded = (
            idle_status(daemon)["loaded_bytes"] // daemon.status()["models"][0]["bytes_per_token"]
        )
    assert report["engine_cache"]["tokens"] == ENGINE_PAGES * BLOCK
    cold, warm, overflowed = report["servers"][0]["phases"]
    # vLLM 0.19 leaves out a count of zero.
    assert cold["cached_tokens"] == (None if ON_OLDEST_VLLM else 0)
    for phase in (warm, overflowed):
        assert phase["cached_tokens"] > 0.85 * phase["prompt_tokens"] > CONTEXT / 2
    requests = report["servers"][0]["requests"]
    assert loaded == sum(own["cached_tokens"] for own in requests if own["phase"] == "overflowed")
