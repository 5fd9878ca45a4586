"""The packs in `packs-v2/` were written by the first release that had them, and must always hit.

They hold a prompt's first blocks raw, with a boundary among them, and then its end and a branch
compressed.
"""

import shutil
from pathlib import Path

import pytest
import torch

from kvcache_connector.client import Client
from tests.hosts import BLOCK
from tests.support import eventually

FIXTURE = Path(__file__).parent / "packs-v2"
NAMES = {"model": "fixture", "weights_id": "w", "block_tokens": BLOCK, "block_bytes": 4096}
FIRST_TOKEN = 2
PROMPT = list(range(FIRST_TOKEN, FIRST_TOKEN + 7 * BLOCK))
RAW_BLOCKS = 4
BRANCH = PROMPT[: 5 * BLOCK] + [1] * BLOCK


def contents(prompt):
    """Small whole numbers, which bf16 holds exactly, and whose exponents compress."""
    return ((torch.tensor(prompt[::BLOCK])[:, None] + torch.arange(2048)) % 251).bfloat16()


def files(root):
    packs = root.glob(f"kvcache/v2/{'?' * 64}/*")
    return {str(pack.relative_to(root)): pack.read_bytes() for pack in packs}


def write(start_daemon, url, compression, prompt):
    daemon = start_daemon(url, args=[f"--compression={compression}"])
    with Client(daemon.socket, **NAMES) as client:
        client.lookup(prompt)
        assert client.store(prompt, contents(prompt)) == len(prompt)
    eventually(lambda: daemon.status()["tiers"]["remote"]["queued_blocks"] == 0)
    daemon.stop()


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_stored_packs_hit(request, start_daemon, kind):
    store = request.getfixturevalue(kind)
    if kind == "folder":
        shutil.copytree(FIXTURE, store.path)
    else:
        store.objects = {f"/bucket/{name}": pack for name, pack in files(FIXTURE).items()}
    with Client(start_daemon(store.url).socket, **NAMES) as client:
        for prompt in (PROMPT, BRANCH):
            pages = torch.zeros_like(contents(prompt))
            assert client.load(prompt, pages) == len(prompt)
            assert torch.equal(pages, contents(prompt))


def test_raw_packs_are_still_written_with_the_same_names_and_bytes(start_daemon, folder):
    write(start_daemon, folder.url, "off", PROMPT[: RAW_BLOCKS * BLOCK])
    written = files(folder.path)
    assert len(written) == 2
    assert written.items() < files(FIXTURE).items()
