"""The typed client, and its example."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.daemon import Daemon
from kvcache_connector.client import Client, DaemonError
from tests.support import eventually, fresh_prompt

NAMES = {"model": "m", "weights_id": "w", "block_tokens": 4, "block_bytes": 96}


def test_layers_reload_into_other_rows_of_tensors_that_lie_otherwise(daemon):
    prompt, stacked = fresh_prompt(14), torch.rand(3, 5, 8)
    apart = [torch.zeros(6, 8) for _ in range(3)]
    with Client(daemon.socket, **NAMES) as first, Client(daemon.socket, **NAMES) as second:
        assert second.lookup(prompt) == 0
        assert first.store(prompt, list(stacked)) == 12
        assert second.load(prompt[:9] + [0] * 9, apart, rows=[5, 1, 0, 2]) == 8
    assert torch.equal(torch.stack(apart)[:, [5, 1]], stacked[:, :2])
    assert not torch.stack(apart)[:, [0, 2, 3, 4]].any()


def test_other_weights_and_salts_miss(daemon):
    prompt, blocks = fresh_prompt(8), torch.rand(2, 24)
    with Client(daemon.socket, **NAMES) as own:
        assert own.store(torch.tensor(prompt), blocks, salt="a") == 8
        assert [own.lookup(prompt, salt=salt) for salt in ("a", "b", "")] == [8, 0, 0]
    with Client(daemon.socket, **NAMES | {"weights_id": "v"}) as other:
        assert other.lookup(prompt, salt="a") == 0


@pytest.mark.parametrize(
    ("tokens", "tensors", "rows", "cause"),
    [
        (range(8), torch.zeros(2, 23), None, "a row has 92 bytes"),
        (range(12), torch.zeros(2, 24), None, "3 blocks need as many different rows"),
        (range(8), torch.zeros(2, 24), [1, 1], "different rows"),
        (range(8), torch.zeros(24, 2).T, None, "contiguous"),
        (range(8), [], None, "one or more tensors"),
        (range(-8, 0), torch.zeros(2, 24), None, "negative"),
    ],
)
def test_bad_input_is_named(daemon, tokens, tensors, rows, cause):
    with Client(daemon.socket, **NAMES) as client, pytest.raises(ValueError, match=cause):
        client.store(tokens, tensors, rows=rows)


def test_it_says_when_there_is_no_daemon_and_works_again_with_the_next(socket, tmp_path):
    with pytest.raises(DaemonError, match="no daemon"):
        Client(socket, **NAMES)
    with Daemon(socket, "1MiB", tmp_path / "log"):
        client = Client(socket, **NAMES)
    with pytest.raises(DaemonError):
        client.lookup(range(8))
    with Daemon(socket, "1MiB", tmp_path / "log") as daemon:
        eventually(lambda: daemon.status()["models"])
        assert client.store(range(8), torch.rand(2, 24)) == 8
    client.close()
    with pytest.raises(ValueError, match="closed"):
        client.lookup(range(8))


def test_a_forked_child_is_told_to_make_its_own_and_the_parents_goes_on(daemon):
    script = f"""if True:
        import os, sys, torch
        from kvcache_connector.client import Client

        def connect():
            return Client({str(daemon.socket)!r}, **{NAMES!r})

        client, blocks = connect(), torch.ones(2, 24)
        client.store(range(8), blocks)
        if os.fork() == 0:
            try:
                client.load(range(8), blocks)
            except RuntimeError as error:
                print(error)
            client.close()
            sys.exit(connect().load(range(8), blocks))
        print(os.waitstatus_to_exitcode(os.wait()[1]), client.load(range(8), blocks))
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output == "this client was made before a fork: make a new one in the child\n8 8\n"


def test_the_example_runs(daemon):
    example = Path(__file__).parent.parent / "docs/examples/client.py"
    output = subprocess.check_output([sys.executable, example, daemon.socket], text=True)
    assert "loaded 992 of 1030 tokens, and they match" in output
