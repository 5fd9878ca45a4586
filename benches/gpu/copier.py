"""A worker that stores and loads without pause, for others to freeze or kill in mid-copy.

python -m benches.gpu.copier SOCKET DEVICE BYTES IDLE_SECONDS
"""

import os
import sys
import time
from pathlib import Path

import torch

from kvcache_connector import _native
from kvcache_connector.client.jobs import Load, Namespace, Store
from kvcache_connector.client.transfers import Route, TransferQueue

_PAGE_BYTES = 1 << 18
_TIMEOUT_S = 60


def main(socket: Path, device: str, size: int, idle_s: float) -> None:
    """Prints a line as it reaches each stage, and ends when its parent does."""
    parent, pages = os.getppid(), list(range(size // _PAGE_BYTES))
    kv = torch.full((len(pages), _PAGE_BYTES), 0x7F, dtype=torch.uint8, device=device)
    print("warming up", flush=True)
    layout = _native.Layout([kv], len(pages))
    copies = TransferQueue(socket, "copier", layout)
    copies.prepare_gpu(1.0)
    copies.wait_for_daemon(_TIMEOUT_S)
    print("idle", flush=True)
    time.sleep(idle_s)
    namespace, copied = Namespace(bytes(32), "copier", 1, (_PAGE_BYTES,)), False
    routes = {0: Route(namespace.to_native(), 0, [layout])}
    while os.getppid() == parent:
        keys = os.urandom(32 * len(pages))
        jobs: list[Load | Store] = [Store(0, namespace.digest, keys, pages), Load("", keys, pages)]
        for job in jobs:
            copies.submit([job], routes)
            moved = sum(outcome.blocks for outcome in copies.take_outcomes(_TIMEOUT_S))
            if moved and not copied:
                copied = True
                print("copying", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
