"""The recipe of docs/guides/routers.md: Dynamo's frontend before two replicas of real vLLM."""

import json
import shutil
import time

import pytest
import zmq

from harness import engine
from harness.process import Process, free_port, installed_program, is_listening
from harness.small_models import word
from tests.router import Router
from tests.routers import dynamo
from tests.support import fresh_prompt
from tests.test_real_vllm import BLOCK, CHAT_TEMPLATE, LENGTH, pool_args


@pytest.fixture
def model(model, tmp_path):
    """Dynamo's frontend needs a chat template and a token that ends a reply."""
    folder = shutil.copytree(model, tmp_path / "model")
    additions = {
        "tokenizer_config": {"chat_template": CHAT_TEMPLATE},
        "config": {"eos_token_id": 0},
    }
    for name, fields in additions.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


def test_each_prompt_returns_to_the_replica_whose_daemon_has_it(model, socket, stack, tmp_path):
    """The replicas share no store, and vLLM keeps two prompts. So a hit needs the right route."""
    env = engine._ENVIRONMENT | dynamo.ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
    env |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(tmp_path / "discovery")}
    port, streams, replicas = free_port(), [free_port(), free_port()], []
    # The long timeout keeps a busy host from turning a hit into a miss.
    patient = {"kv_connector_extra_config": {"lookup_timeout_ms": 1500}}
    for stream in streams:
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{stream}"}
        command = [
            installed_program("kvcache"),
            "run",
            f"--socket={socket}{stream}",
            "--dram=64MiB",
        ]
        command += [f"--disk={tmp_path}/disk{stream}", "--disk-size=128MiB", "--"]
        command += [*dynamo.program("vllm"), f"--model={model}", "--served-model-name=model"]
        command += [*pool_args(18), f"--block-size={BLOCK}", "--enforce-eager"]
        command += ["--kv-transfer-config", json.dumps(patient)]
        command += ["--kv-events-config", json.dumps(events)]
        replicas.append(stack.enter_context(Process(command, tmp_path / f"{stream}.log", env=env)))
    command = [*dynamo.program("frontend"), "--router-mode=kv", f"--http-port={port}"]
    frontend = stack.enter_context(Process(command, tmp_path / "frontend.log", env=env))

    def is_ready():
        assert all(replica.returncode is None for replica in replicas)
        assert "materialization failed" not in frontend.log_text()
        if not is_listening(port) or not dynamo.call(port, "/v1/models")["data"]:
            return False
        instances = dynamo.call(port, "/health")["instances"]
        return sum(instance["endpoint"] == "generate" for instance in instances) == 2

    frontend.wait_until(is_ready, "both replicas to register", 300)
    subscriber = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.SUB))
    subscriber.subscribe(b"")
    for stream in streams:
        subscriber.connect(f"tcp://127.0.0.1:{stream}")
    time.sleep(2)  # The router subscribes to a new replica in the background.

    def ask(prompt):
        request = {"model": "model", "prompt": " ".join(map(word, prompt)), "max_tokens": 1}
        reply = dynamo.call(
            port, "/v1/completions", request | {"nvext": {"extra_fields": ["worker_id"]}}
        )
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        return reply["nvext"]["worker_id"]["decode_worker_id"], cached or 0

    prompts, router = [fresh_prompt(LENGTH) for _ in range(20)], Router()
    first = [ask(prompt) for prompt in prompts]
    assert len(set(first)) == 2
    assert {cached for _, cached in first} == {0}
    # Under Dynamo the connector names the disk tier by itself.
    while router.tokens(prompts[-1], "STORAGE") < 8 * BLOCK:
        assert subscriber.poll(15_000), "the events have ended"
        router.apply(subscriber.recv_multipart()[2])
    assert [ask(prompt) for prompt in prompts] == [(worker, 8 * BLOCK) for worker, _ in first]
