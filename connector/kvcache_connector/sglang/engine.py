"""Reaches the parts of SGLang that its linker interface leaves out.

A linker is told nothing of the model, its weights or a prompt's tokens. So it finds the scheduler
and the radix cache among its callers.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from sglang import version
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.wrappers import callers

_Value = TypeVar("_Value")
# The linker relies on internals, which another release could change without any error at start.
_RELEASE = "1.0"


class Engine(NamedTuple):
    scheduler: Any
    cache: Any

    @classmethod
    def find(cls) -> "Engine":
        if not version.__version__.startswith(f"{_RELEASE}."):
            raise NotCacheable(f"kvcache supports SGLang {_RELEASE}, not {version.__version__}")
        owners = [frame.f_locals.get("self") for frame in callers()]
        scheduler = next((own for own in owners if hasattr(own, "init_request_dispatcher")), None)
        attachment = next((own for own in owners if hasattr(own, "_build_linker")), None)
        if scheduler is None or attachment is None:
            raise NotCacheable("this SGLang does not start its linker from its scheduler")
        return cls(scheduler, attachment._cache)

    @property
    def is_computing(self) -> bool:
        """Whether any request has been admitted and has not ended."""
        scheduler = self.scheduler
        batches = (scheduler.running_batch, scheduler.last_batch)
        has_batch = any(batch is not None and not batch.is_empty() for batch in batches)
        return has_batch or scheduler.chunked_req is not None


class Ranks:
    """The ranks that hold the same requests, each with its share of the attention heads."""

    def __init__(self, params: Any) -> None:
        self._group = params.attn_tp_cache_group
        self.own = 0 if self._group is None else torch.distributed.get_rank(self._group)

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, in order. Every rank must call it."""
        if self._group is None:
            return [value]
        values = [value] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(values, value, self._group)
        return values


def check_features(params: Any) -> None:
    """Raises NotCacheable for a feature under which a page is not decided by its prefix alone."""
    features, parallel = context.get_exec(), context.get_parallel()
    if params.disable:
        raise NotCacheable("SGLang has turned its own radix cache off")
    if (algorithm := context.get_spec().speculative_algorithm) not in (None, "NGRAM"):
        raise NotCacheable(
            f"the KV of a draft model ({algorithm}) is not supported",
            "leave out --speculative-algorithm, or use NGRAM",
        )
    if parallel.dcp_size > 1 or params.attn_cp_size > 1:
        raise NotCacheable("context parallelism is not supported")
    if features.dllm.dllm_algorithm is not None:
        raise NotCacheable("diffusion language models are not supported")
    if features.moe.elastic_ep_backend is not None:
        raise NotCacheable("elastic expert parallelism is not supported")


def engine_name() -> str:
    """How the daemon lists this engine."""
    return f"sglang {os.getpid()}"


def started_ns() -> int:
    """A moment before this rank read any weights."""
    return int(psutil.Process().create_time() * 1e9)


def memo_folder() -> Path:
    return Path(envs.SGLANG_CACHE_DIR.get()).expanduser() / "kvcache" / "fingerprints"
