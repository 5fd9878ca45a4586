"""A real `vllm serve` on loopback, and a client light enough to time it with."""

import contextlib
import json
import os
import queue
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness.process import Process, free_port, installed_program

_START_TIMEOUT_S = 600
_REQUEST_TIMEOUT_S = 600
_RESET_TIMEOUT_S = 10
_JSON = {"Content-Type": "application/json"}

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
    "PYTHONDONTWRITEBYTECODE": "",  # Without cached bytecode each start takes twice as long.
    "VLLM_SERVER_DEV_MODE": "1",  # Exposes /reset_prefix_cache.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",  # The default drops a connection after 5 idle seconds.
}


class EngineError(RuntimeError):
    """vLLM refused or failed a request."""


@dataclass(frozen=True)
class Completion:
    ttft: float
    """Seconds from sending the request to the arrival of the first token."""
    text: str
    token_ids: list[int]
    logprobs: list[float]
    """Of the chosen tokens; empty unless the request set `logprobs`."""
    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens that were not computed, whether vLLM or a connector supplied them."""


class Engine(Process):
    """`vllm serve`. The constructor returns once it answers; every method is thread-safe."""

    def __init__(
        self,
        model: str,
        log: Path,
        *,
        args: Sequence[str] = (),
        connector: dict[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
        eager: bool = True,
        wait: bool = True,
    ) -> None:
        """Without `wait` it returns at once, so that several engines can start together."""
        self._port = free_port()
        self._idle: queue.SimpleQueue[HTTPConnection] = queue.SimpleQueue()
        self.url = f"http://127.0.0.1:{self._port}"
        vllm = installed_program("vllm")
        command = [*prefix, str(vllm), "serve", model, "--host", "127.0.0.1"]
        command += ["--port", str(self._port), "--enable-prompt-tokens-details"]
        if eager:
            command.append("--enforce-eager")
        if connector is not None:
            command += ["--kv-transfer-config", json.dumps(connector)]
        path = os.pathsep.join([str(vllm.parent), *os.get_exec_path()])
        super().__init__([*command, *args], log, env={**_ENVIRONMENT, "PATH": path, **(env or {})})
        if wait:
            self.wait_until_serving()

    def wait_until_serving(self, timeout: float = _START_TIMEOUT_S) -> None:
        self._wait_until_ready(self.is_healthy, "vLLM to start", timeout)

    def complete(self, prompt: str | list[int], max_tokens: int, **body: Any) -> Completion:
        """Stream one greedy completion. `body` adds to or overrides the request's fields."""
        request = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            **body,
        }
        payload = json.dumps(request).encode()
        start = time.perf_counter()
        with self._request("POST", "/v1/completions", payload) as response:
            # Parsing waits for the end of the stream, so that it delays no timestamp.
            lines = [(time.perf_counter() - start, line) for line in response]
        return _parse_stream(lines)

    def abandon(self, prompt: list[int], max_tokens: int, after: float) -> None:
        """Send a request, and close the connection `after` seconds later."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        with contextlib.closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), _JSON)
            time.sleep(after)

    def processes(self, role: str) -> list[psutil.Process]:
        """The engine's processes that have this role: "EngineCore" or "Worker"."""
        found = [p for p in self._members() if p.name().startswith(f"VLLM::{role}"[:15])]
        if not found:
            raise EngineError(f"vLLM has no {role} process")
        return found

    def reset_prefix_cache(self, external: bool = False) -> None:
        """Empty vLLM's own prefix cache, and with `external` the connector's too."""
        path = f"/reset_prefix_cache?reset_external={json.dumps(external)}"

        def reset() -> bool:
            with self._request("POST", path) as response:
                return bool(json.load(response)["success"])

        # vLLM declines, with status 200, while a request or another connector still holds pages.
        self.wait_until(reset, "a successful prefix cache reset", _RESET_TIMEOUT_S)

    def post(self, path: str, body: dict[str, Any] | None = None) -> None:
        with self._request("POST", path, json.dumps(body).encode() if body else None):
            pass

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series called `name` that have `labels`. A counter needs no `_total`."""
        with self._request("GET", "/metrics") as response:
            lines = response.read().decode().splitlines()
        relevant = "\n".join(line for line in lines if line.startswith(name))
        samples = [
            sample
            for family in text_string_to_metric_families(relevant)
            for sample in family.samples
            if sample.name in (name, f"{name}_total")
        ]
        if not samples:
            raise EngineError(f"vLLM exports no metric called {name}")
        return float(sum(s.value for s in samples if labels.items() <= s.labels.items()))

    def stop(self, grace: float = 10) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()
        super().stop(grace)

    def is_healthy(self) -> bool:
        try:
            with self._request("GET", "/health", timeout=1):
                return True
        except (OSError, HTTPException, EngineError):
            return False

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: bytes | None = None, timeout: float = _REQUEST_TIMEOUT_S
    ) -> Iterator[HTTPResponse]:
        try:
            connection = self._idle.get_nowait()
        except queue.Empty:
            connection = HTTPConnection("127.0.0.1", self._port)
        try:
            connection.timeout = timeout
            if connection.sock is not None:
                connection.sock.settimeout(timeout)
            connection.request(method, path, body, _JSON)
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                detail = response.read().decode(errors="replace")
                raise EngineError(f"{method} {path} gave status {response.status}: {detail}")
            yield response
            response.read()
        except BaseException:
            connection.close()
            raise
        self._idle.put(connection)


def _parse_stream(lines: Sequence[tuple[float, bytes]]) -> Completion:
    """Assemble a completion from server-sent event lines and their arrival times."""
    events = [(at, json.loads(line[6:])) for at, line in lines if line.startswith(b"data: {")]
    for _, event in events:
        if "error" in event:
            raise EngineError(f"the request failed: {event['error']}")
    timed = [(at, choice) for at, event in events for choice in event["choices"]]
    usage = events[-1][1].get("usage") if events else None
    if not timed or not usage:
        raise EngineError("the stream ended before the completion did")
    choices = [choice for _, choice in timed]
    return Completion(
        ttft=timed[0][0],
        text="".join(choice["text"] for choice in choices),
        token_ids=[token for choice in choices for token in choice.get("token_ids") or ()],
        logprobs=[p for c in choices if c.get("logprobs") for p in c["logprobs"]["token_logprobs"]],
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
    )
