"""A real `vllm serve` on loopback, and a client light enough to time it with."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness.process import free_port, installed_program
from harness.server import Completion, EngineError, Server

__all__ = ["Completion", "Engine", "EngineError"]

_RESET_TIMEOUT_S = 10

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


class Engine(Server):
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
        vllm = installed_program("vllm")
        command = [*prefix, str(vllm), "serve", model, "--host", "127.0.0.1"]
        port = free_port()
        command += ["--port", str(port), "--enable-prompt-tokens-details"]
        if eager:
            command.append("--enforce-eager")
        if connector is not None:
            command += ["--kv-transfer-config", json.dumps(connector)]
        path = os.pathsep.join([str(vllm.parent), *os.get_exec_path()])
        super().__init__(
            [*command, *args], log, port, {**_ENVIRONMENT, "PATH": path, **(env or {})}
        )
        if wait:
            self.wait_until_serving()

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
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        self.hang_up("/v1/completions", body, after)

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
                reply = response.read()
            # vLLM 0.19 does not say whether it succeeded.
            return not reply or bool(json.loads(reply)["success"])

        # vLLM declines, with status 200, while a request or another connector still holds pages.
        self.wait_until(reset, "a successful prefix cache reset", _RESET_TIMEOUT_S)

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
