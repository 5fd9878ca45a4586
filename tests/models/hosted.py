"""What runs in an engine's front process.

Importing vLLM is most of an engine's start, and each of its processes would do it again. So one
process imports this module, and every engine is forked from that one.
"""

import asyncio
import contextlib
import gc
import importlib
import itertools
import os
import signal
import tempfile
import time
import traceback

import torch
from vllm import SamplingParams, envs
from vllm.config import KVTransferConfig
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.reader import get_metrics_snapshot

for _module in ("v1.worker.cpu_worker", "model_executor.models.llama"):
    importlib.import_module(f"vllm.{_module}")
gc.freeze()  # Without this, each collection in each forked process would copy the whole heap.


class Host:
    def __init__(self, args):
        if transfer := args.pop("kv_transfer_config", None):
            args["kv_transfer_config"] = KVTransferConfig(**transfer)
        args.setdefault("worker_extension_cls", "tests.models.in_worker.WorkerExtension")
        self._vllm = AsyncLLM.from_engine_args(AsyncEngineArgs(**args))
        self._ids = itertools.count()

    async def generate(self, prompt, max_tokens, lora=None, replica=None, transfer=None):
        if "prompt_embeds" in prompt:
            prompt["prompt_embeds"] = torch.from_numpy(prompt["prompt_embeds"])
        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
        sampling.extra_args = transfer and {"kv_transfer_params": transfer}
        outputs = self._vllm.generate(
            prompt,
            sampling,
            f"request-{next(self._ids)}",
            lora_request=LoRARequest(*lora) if lora else None,
            data_parallel_rank=replica,
        )
        last = [output async for output in outputs][-1]
        assert last.outputs[0].finish_reason == "length", "the request failed"
        tokens, logprobs = last.outputs[0].token_ids, last.outputs[0].logprobs
        chosen = [step[token].logprob for token, step in zip(tokens, logprobs, strict=True)]
        reply = list(tokens), chosen, last.num_cached_tokens
        return (reply, last.kv_transfer_params) if transfer else reply

    async def generate_together(self, prompts, max_tokens):
        return await asyncio.gather(*(self.generate(prompt, max_tokens) for prompt in prompts))

    async def generate_through_a_pause(self, prompts, max_tokens, after_s):
        replies = asyncio.ensure_future(self.generate_together(prompts, max_tokens))
        await asyncio.sleep(after_s)
        await self._vllm.pause_generation(mode="keep")
        await self._vllm.resume_generation()
        return await replies

    async def call(self, method, *args, **options):
        return await getattr(self._vllm, method)(*args, **options)

    async def reset_prefix_cache(self, connector):
        return await self._vllm.reset_prefix_cache(reset_connector=connector)

    async def counter(self, name, **labels):
        series = [m for m in get_metrics_snapshot() if m.name == name]
        assert series, f"vLLM has no metric called {name}"
        return sum(m.value for m in series if labels.items() <= m.labels.items())


def serve(connection, log, args, environment, fork):
    """Answers each `(method, args, options)` with `(error, result)`, until the caller has gone."""
    os.setsid()
    with log.open("wb") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.environ.update(environment)
    tempfile.tempdir = None
    if fork:
        # The CPU backend asks for spawning so as to give each worker its OpenMP threads.
        envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    registry._run_in_subprocess = lambda inspect: inspect()
    # An engine has more processes than a small host has cores, so those that wait must not spin.
    SpinCondition.wait = lambda *_, **__: time.sleep(0.0005)
    try:
        asyncio.run(_answer(connection, args))
    except Exception:  # noqa: BLE001 - The caller shows the log.
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)


async def _answer(connection, args):
    host = Host(args)
    connection.send((None, None))
    with contextlib.suppress(EOFError):
        while True:
            method, args, options = await asyncio.to_thread(connection.recv)
            try:
                connection.send((None, await getattr(host, method)(*args, **options)))
            except Exception:  # noqa: BLE001 - The caller raises it.
                connection.send((traceback.format_exc(), None))
