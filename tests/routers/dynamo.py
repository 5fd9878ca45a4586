"""Dynamo's own programs, from the packages in requirements.txt."""

import json
import sys
import urllib.request
from pathlib import Path

from harness.process import Process, free_port, is_listening

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).resolve().parents[2] / ".routers")}
SALT_PREFIX = "dynamo-cache-salt:"
"""Dynamo's workers put this before a request's salt."""


def program(name):
    return [sys.executable, "-m", f"dynamo.{name}"]


def call(port, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


class Dynamo(Process):
    """The selection service, which has the router's decoder, index and scorer."""

    def __init__(self, stream, block_tokens, log):
        self._port = free_port()
        command = [*program("select_service"), f"--port={self._port}"]
        super().__init__(command, log, env=ENVIRONMENT)
        self._wait_until_ready(lambda: is_listening(self._port), "Dynamo to listen", 60)
        worker = {"worker_id": 1, "endpoint": "http://127.0.0.1:1", "kv_events_endpoint": stream}
        sizes = {"block_size": block_tokens, "max_num_batched_tokens": 4096}
        call(self._port, "/workers", worker | sizes)

    def saved_tokens(self, prompt, salt=None, lora=None):
        """How much prefill the router expects the engine's caches to be worth."""
        salt = salt and salt.removeprefix(SALT_PREFIX)
        request = {"token_ids": prompt, "cache_salt": salt, "lora_name": lora}
        return len(prompt) - call(self._port, "/select", request)["effective_prefill_tokens"]
