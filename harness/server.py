"""An engine's HTTP server on loopback, and a client light enough to time it with."""

import contextlib
import json
import queue
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from harness.process import Process

_START_TIMEOUT_S = 600
_REQUEST_TIMEOUT_S = 600


class EngineError(RuntimeError):
    """An engine refused or failed a request."""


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
    """Prompt tokens that were not computed, whether the engine or a connector supplied them."""


class Server(Process):
    """Every method is thread-safe."""

    health_path = "/health"
    headers: Mapping[str, str] = {"Content-Type": "application/json"}

    def __init__(
        self, command: Sequence[str], log: Path, port: int, env: Mapping[str, str]
    ) -> None:
        self._port = port
        self._idle: queue.SimpleQueue[HTTPConnection] = queue.SimpleQueue()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(command, log, env=env)

    def wait_until_serving(self, timeout: float = _START_TIMEOUT_S) -> None:
        self._wait_until_ready(self.is_healthy, "the engine to start", timeout)

    def post(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        with self._request("POST", path, json.dumps(body).encode() if body else None) as response:
            return response.read()

    def hang_up(self, path: str, body: dict[str, Any], after: float) -> None:
        """Send a request, and close the connection `after` seconds later."""
        with contextlib.closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", path, json.dumps(body), self.headers)
            time.sleep(after)

    def stop(self, grace: float = 10) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()
        super().stop(grace)

    def is_healthy(self) -> bool:
        try:
            with self._request("GET", self.health_path, timeout=1):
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
            connection.request(method, path, body, self.headers)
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
