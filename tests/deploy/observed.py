"""A daemon with every lower tier and an HTTP listener, and traffic for it."""

import contextlib
from pathlib import Path

import torch

from harness.daemon import Daemon
from harness.process import Process, free_port, is_listening
from harness.tools import tool
from kvcache_connector.client import Client

BLOCK_TOKENS = 16
BLOCK_BYTES = 4096
TOKEN = "correct-horse-battery-staple"
HOSTILE = '<img src="http://127.0.0.1:1/x" onerror="document.title=1">"} 1\n\\\x1b[31m\r{{é}}'


def prompt(number, blocks=8):
    return [number] * (blocks * BLOCK_TOKENS)


def store(client, tokens):
    shape = (len(tokens) // BLOCK_TOKENS, BLOCK_BYTES)
    return client.store(tokens, torch.ones(shape, dtype=torch.uint8))


def load(client, tokens):
    shape = (len(tokens) // BLOCK_TOKENS, BLOCK_BYTES)
    return client.load(tokens, torch.zeros(shape, dtype=torch.uint8))


class Site(contextlib.ExitStack):
    """One host. By default its DRAM holds 32 prompts. Its HTTP port outlasts restarts."""

    def __init__(self, socket: Path, folder: Path, dram="1MiB", address="127.0.0.1"):
        super().__init__()
        self.socket, self.folder, self.port = socket, folder, free_port()
        self.daemon = self.valkey = None
        self._dram, self._http = dram, f"{address}:{self.port}"
        (folder / "token").write_text(TOKEN)

    def lower_tiers(self, disk="disk"):
        """Starts Valkey if need be, and returns the flags for a disk tier and a remote tier."""
        if self.valkey is None:
            port = free_port()
            command = [tool("valkey-server"), "--bind", "127.0.0.1", "--port", str(port)]
            command += ["--save", "", "--dir", self.folder]
            self.valkey = self.enter_context(Process(command, self.folder / "valkey.log"))
            self.valkey.wait_until(lambda: is_listening(port), "its port")
            self._remote = f"--remote=valkey://127.0.0.1:{port}"
        return [f"--disk={self.folder / disk}", "--disk-size=256MiB", self._remote]

    def url(self, route="", password=None):
        credentials = f"anyone:{password}@" if password else ""
        return f"http://{credentials}{self._http}/{route}"

    def token(self):
        return f"--http-token-file={self.folder / 'token'}"

    def serve(self, *flags):
        """Stops the daemon that runs, if one does, and starts another."""
        if self.daemon:
            self.daemon.stop()
        args = [f"--http={self._http}", *flags]
        daemon = Daemon(self.socket, self._dram, self.folder / "daemon.log", args=args)
        self.daemon = self.enter_context(daemon)

    def take_over(self):
        old, log = self.daemon, self.folder / f"after-{self.daemon.pid}.log"
        self.daemon = self.enter_context(Daemon(self.socket, self._dram, log, args=["--takeover"]))
        self.daemon.wait_until(lambda: old.returncode == 0, "the old daemon's exit")

    def client(self, model="llama", weights_id="w"):
        sizes = {"block_tokens": BLOCK_TOKENS, "block_bytes": BLOCK_BYTES}
        return Client(self.socket, model=model, weights_id=weights_id, **sizes)

    def store_through(self, client, tokens):
        """Returns once the lower tiers have the blocks too."""
        before = self.daemon.status()["stored_bytes"]
        self.wait_for_writes(before + store(client, tokens) // BLOCK_TOKENS * BLOCK_BYTES)

    def wait_for_writes(self, size):
        """Returns once this daemon has written `size` bytes to each lower tier."""

        def is_written():
            tiers = self.daemon.status()["tiers"]
            return all(tiers[name]["stored_bytes"] >= size for name in ["disk", "remote"])

        self.daemon.wait_until(is_written, "the lower tiers' writes")

    def fill_tiers(self, *flags):
        """Serves with prompt 1 in the remote tier alone, 2 on disk, and 3 in DRAM."""
        for number, disk in [(1, "another-disk"), (2, "disk")]:
            self.serve(*self.lower_tiers(disk))
            with self.client() as client:
                self.store_through(client, prompt(number))
        self.serve(*self.lower_tiers(), *flags)
        client = self.enter_context(self.client())
        self.store_through(client, prompt(3))
        return client

    def break_remote(self, client):
        self.valkey.kill()
        store(client, prompt(99))
        self.daemon.wait_until(lambda: self.daemon.status()["tiers"]["remote"]["fault"], "a fault")
