"""Several engines at once, which store new prompts and load earlier ones as fast as they can."""

import contextlib
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from harness.native import NativeError, NativeScheduler, NativeWorker
from kvcache_connector import _native

_ENGINES = 4
_DIGEST = bytes(32)
_STORES_PER_LOAD = 4


def kv_pages(block_bytes: int, blocks: int, is_constant: bool) -> Any:
    """Normal bf16 numbers shrink about as real KV does. Constant ones shrink as far as any can."""
    shape = (blocks, block_bytes // 2)
    return (torch.ones if is_constant else torch.randn)(shape, dtype=torch.bfloat16)


def with_repeats(prompts: range) -> list[int]:
    """Each prompt in turn, and now and then an earlier one."""
    choices, order = random.Random(0), []
    for turn, prompt in enumerate(prompts):
        order.append(prompt)
        if turn % _STORES_PER_LOAD == 0:
            order.append(choices.choice(prompts[: turn + 1]))
    return order


def serve(socket: Path, pages: Any, prompts: Sequence[int]) -> None:
    """Loads each prompt that hits, and stores the others. Each has a block for a row of `pages`."""
    threads = ThreadPoolExecutor(_ENGINES)
    shares = [prompts[engine::_ENGINES] for engine in range(_ENGINES)]
    try:
        list(threads.map(lambda share: _engine(socket, pages.clone(), share), shares))
    finally:
        # After an interrupt, the engines end when the daemon does.
        threads.shutdown(wait=False)


def _engine(socket: Path, pages: Any, prompts: Sequence[int]) -> None:
    namespace = _native.Namespace(_DIGEST, "bench", 1, [pages[0].nbytes])
    scheduler, worker = NativeScheduler(socket, namespace), NativeWorker(socket, namespace, pages)
    for prompt in prompts:
        chain = _native.KeyChain(_DIGEST, 1)
        chain.extend([prompt] * len(pages))
        hit = scheduler.cached_tokens(chain, len(chain))
        # A full pool may decline a part of a copy, and an engine would then go on too.
        with contextlib.suppress(NativeError):
            if hit:
                worker.load(chain.keys(0, hit), range(hit))
            else:
                worker.store(_DIGEST, chain.keys(0, len(chain)), range(len(chain)))
