"""A real vLLM engine that starts in seconds. It has the processes of `vllm serve`, but no HTTP."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

from harness.engine import EngineError
from tests.support import eventually

_TIMEOUT_S = 180
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",  # The least. Engines set their number of pages instead.
    "NUMBA_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",  # OpenMP's threads would not survive a fork.
    "TORCH_COMPILE_DISABLE": "1",  # Even an eager engine would compile its sampler.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONUNBUFFERED": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",  # It frees what killed engines leave.
}


class Reply(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    cached_tokens: int


def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.models.hosted"])
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()
    return context


def with_torch(function, *args):
    """Calls `function` in a process that has imported torch and transformers already."""
    with ProcessPoolExecutor(1, _fork_server()) as process:
        return process.submit(function, *args).result()


def _run(alter, *arguments):
    from tests.models import hosted

    if alter is not None:
        alter()
    hosted.serve(*arguments)


class ForkedEngine:
    def __init__(self, model, log, *, env=None, fork=True, alter=None, **args):
        """`args` are vLLM's. Without `fork` its scheduler and workers are new interpreters.

        `alter` may change vLLM's code before the engine starts.
        """
        self.log = log
        context = _fork_server()
        self._scratch = tempfile.TemporaryDirectory()
        env = {
            "TMPDIR": self._scratch.name,
            "VLLM_RPC_BASE_PATH": self._scratch.name,
            **(env or {}),
        }
        self._connection, theirs = context.Pipe()
        args = {"model": str(model), "enforce_eager": True, **args}
        self._front = context.Process(target=_run, args=(alter, theirs, log, args, env, fork))
        self._front.start()
        theirs.close()
        try:
            self._receive()
            self.in_workers("prepare")
        except BaseException:
            self.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        """Kills the engine, since an orderly stop would take as long as the start."""
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._front.pid, signal.SIGKILL)
        self._front.kill()
        self._front.join()
        self._scratch.cleanup()

    def log_text(self):
        return self.log.read_text(errors="replace")

    def ask(self, prompt, max_tokens=8, *, lora=None, replica=None, **fields):
        """`prompt` is token ids, or None beside `prompt_embeds`. `lora` is a name, id and path."""
        if prompt is not None:
            fields["prompt_token_ids"] = prompt
        return Reply(*self._request("generate", fields, max_tokens, lora, replica))

    def ask_together(self, prompts, max_tokens=8):
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        return [Reply(*reply) for reply in self._request("generate_together", prompts, max_tokens)]

    def ask_through_a_pause(self, prompts, after_s):
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        return [
            Reply(*own) for own in self._request("generate_through_a_pause", prompts, 8, after_s)
        ]

    def ask_with(self, transfer, prompt, max_tokens):
        """`transfer` is the request's `kv_transfer_params`. It also returns the reply's."""
        fields = {"prompt_token_ids": prompt}
        reply, params = self._request("generate", fields, max_tokens, transfer=transfer)
        return Reply(*reply), params

    def call(self, method, *args, **options):
        """Calls a method of vLLM's `AsyncLLM`."""
        return self._request("call", method, *args, **options)

    def in_workers(self, method, **options):
        return self.call("collective_rpc", method, kwargs=options)

    def counter(self, name, **labels):
        return self._request("counter", name, **labels)

    def forget(self, connector=False):
        """Empties vLLM's own cache, which it declines while another connector holds a page."""
        eventually(lambda: self._request("reset_prefix_cache", connector))
        self.in_workers("wipe_pages")

    def _request(self, method, *args, **options):
        self._connection.send((method, args, options))
        return self._receive()

    def _receive(self):
        try:
            answered = self._connection.poll(_TIMEOUT_S)
            error, result = self._connection.recv() if answered else ("vLLM hangs", None)
        except EOFError:
            error = "vLLM has exited"
        if error is not None:
            tail = "\n".join(self.log_text().splitlines()[-40:])
            raise EngineError(f"{error}\nThe end of {self.log}:\n{tail}")
        return result
