"""A real SGLang server on a CPU."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import isolation
from harness.process import ProcessError, free_port, installed_program
from harness.server import Completion, EngineError, Server

LAUNCH_SERVER = (sys.executable, "-m", "sglang.launch_server")
WITH_CPU_GAPS_FILLED = (sys.executable, "-m", "harness.sglang.cpu_gaps")
_FLUSH_TIMEOUT_S = 20
# SGLang changes weights and adapters only for a caller that has its admin key.
_ADMIN_KEY = "for-tests"
_FLAGS = (
    *("--device=cpu", "--host=127.0.0.1", "--attention-backend=torch_native"),
    *("--sampling-backend=pytorch", "--grammar-backend=none", "--skip-server-warmup"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
    *("--mem-fraction-static=0.5", "--sleep-on-idle", "--enable-cache-report"),
    f"--admin-api-key={_ADMIN_KEY}",
)
ENVIRONMENT = {
    # SGLang builds an extension with ninja when it first needs it, and keeps it in its cache.
    "PATH": os.pathsep.join([str(installed_program("ninja").parent), *os.get_exec_path()]),
    "SGLANG_CACHE_DIR": str(Path(sys.prefix, "cache")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_TIMEOUT_KEEP_ALIVE": "86400",  # The default drops a connection after 5 idle seconds.
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_NCCL_SO_PATH": "none",  # With the NCCL that comes with torch, two ranks need a GPU.
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Compiling would add half a minute to the first request.
    "PYTHONDONTWRITEBYTECODE": "",  # Without cached bytecode each start takes twice as long.
}


def linker_flags(socket: Path, **settings: object) -> list[str]:
    """The flags that join SGLang to the daemon at `socket`, as `kvcache run` adds them."""
    config = {
        "linker": "KVCacheLinker",
        "linker_module_path": "kvcache_connector",
        "linker_extra_config": {"socket": str(socket), **settings},
        "prefetch_policy": "wait_complete",
    }
    return [
        "--enable-unified-cache-external-linker",
        "--unified-cache-external-linker-backend=dynamic",
        f"--unified-cache-external-linker-config={json.dumps(config)}",
    ]


@dataclass(frozen=True)
class Reply(Completion):
    loaded_tokens: int
    """Those of the cached tokens that came through a linker, or from HiCache's storage."""


class SGLang(Server):
    """The constructor returns once it answers, or without `wait` at once."""

    health_path = "/model_info"  # Its /health runs the model, which would add to the caches.

    def __init__(
        self,
        model: Path,
        log: Path,
        *,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        program: Sequence[str] = LAUNCH_SERVER,
        wait: bool = True,
    ) -> None:
        if not isolation.is_isolated():
            raise ProcessError("SGLang listens on every interface: start it in harness.isolated")
        self.headers = {**self.headers, "Authorization": f"Bearer {_ADMIN_KEY}"}
        port = free_port()
        command = [*program, f"--model-path={model}", f"--port={port}", *_FLAGS, *args]
        super().__init__(command, log, port, {**ENVIRONMENT, **(env or {})})
        if wait:
            self.wait_until_serving()

    def complete(self, prompt: list[int], max_tokens: int, **body: Any) -> Reply:
        """Generates greedily. Its time is that of the whole reply, so time it with one token."""
        sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **body}
        payload = json.dumps(request).encode()
        start = time.perf_counter()
        with self._request("POST", "/generate", payload) as response:
            text = response.read()
        seconds, reply = time.perf_counter() - start, json.loads(text)
        facts = reply["meta_info"]
        if facts["finish_reason"]["type"] != "length":
            raise EngineError(f"the request ended early: {facts['finish_reason']}")
        return Reply(
            ttft=seconds,
            text=reply.get("text", ""),
            token_ids=reply["output_ids"],
            logprobs=[entry[0] for entry in facts.get("output_token_logprobs", ())],
            prompt_tokens=facts["prompt_tokens"],
            cached_tokens=facts["cached_tokens"],
            loaded_tokens=(facts.get("cached_tokens_details") or {}).get("storage") or 0,
        )

    def load(self) -> dict[str, Any]:
        """The scheduler's latest report of its queue and its pages."""
        with self._request("GET", "/v1/loads") as response:
            report: dict[str, Any] = json.load(response)["loads"][0]
        return report

    def pause(self, mode: str) -> None:
        self.post("/pause_generation", {"mode": mode})
        # That route does not wait for the scheduler, but this one does, and changes nothing.
        self.post("/slow_down", {"forward_sleep_time": None})

    def resume(self) -> None:
        self.post("/continue_generation", {"torch_empty_cache": False})

    def flush_cache(self) -> None:
        """Empties SGLang's own cache, once its requests and stores have ended."""
        self.post(f"/flush_cache?timeout={_FLUSH_TIMEOUT_S}")
