"""A daemon with a remote tier, and a client that checks every byte that it loads."""

import itertools
import json
import subprocess

import torch

from harness.process import installed_program
from tests.support import eventually, fresh_prompt

BLOCK, BLOCK_BYTES = 16, 32 << 10
NAMES = {"model": "m", "weights_id": "w", "block_tokens": BLOCK, "block_bytes": BLOCK_BYTES}


class Host:
    def __init__(self, daemon, client):
        self.daemon, self.client = daemon, client

    def tier(self):
        return self.daemon.status()["tiers"]["remote"]

    def store(self, blocks):
        prompt = fresh_prompt(blocks * BLOCK)
        assert self.client.store(prompt, contents(prompt)) == len(prompt)
        return prompt

    def publish(self, blocks):
        prompt = self.store(blocks)
        self.wait_for_writes()
        return prompt

    def serve(self, prompt):
        """As an engine does: it looks up, and stores the rest."""
        self.client.lookup(prompt)
        assert self.client.store(prompt, contents(prompt)) == len(prompt)
        return prompt

    def wait_for_writes(self):
        eventually(lambda: self.tier()["queued_blocks"] == 0, 60)

    def load(self, prompt):
        pages = torch.zeros_like(expected := contents(prompt))
        blocks = self.client.load(prompt, pages) // BLOCK
        assert torch.equal(pages[:blocks], expected[:blocks])
        return blocks


def clear(daemon, selection):
    """Returns how many blocks the remote store had."""
    command = [installed_program("kvcache"), "clear", selection, "--remote", "--json"]
    cleared = json.loads(subprocess.check_output([*command, "--socket", daemon.socket]))
    return cleared["blocks"]["remote"]


def contents(prompt):
    """Each block's bytes follow from its prefix, so prompts can share blocks."""
    blocks = (tuple(prompt[at : at + BLOCK]) for at in range(0, len(prompt) - BLOCK + 1, BLOCK))
    seeds = list(itertools.accumulate(blocks, lambda *pair: hash(pair) % 2**48, initial=0))[1:]
    return torch.tensor(seeds)[:, None] + torch.arange(1, BLOCK_BYTES // 8 + 1)
