"""A real prefiller and decoder that hand prompts over with NIXL, each with kvcache beside it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import isolation
from harness.daemon import connector_config
from harness.process import free_port
from tests.models.kinds import ON_OLDEST_VLLM
from tests.models.rig import Rig, refusals, running_daemon, with_connector
from tests.support import same


@pytest.mark.skipif(ON_OLDEST_VLLM, reason="its environment has no NIXL")
@pytest.mark.skipif(not isolation.can_isolate(), reason="needs a network namespace")
def test_both_orders_cache_and_hand_over(model):
    """NIXL listens on every interface, so the engines run where there is only loopback."""
    result = subprocess.run(
        [sys.executable, "-m", __name__, model], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


def start(model, daemon, log, ours_first):
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    children = [nixl, connector_config(daemon.socket, lookup_timeout_ms=10_000)]
    transfer = {
        "kv_connector": "MultiConnector",
        "kv_connector_module_path": None,
        "kv_load_failure_policy": "fail",
        "kv_buffer_device": "cpu",
        "kv_connector_extra_config": {"connectors": children[:: -1 if ours_first else 1]},
    }
    env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), "UCX_NET_DEVICES": "lo"}
    return with_connector(model, daemon, log, transfer=transfer, env=env)


def hand_over(prefiller, decoder):
    """The decoder's daemon is another, so only NIXL can bring it the prompt."""
    prompt = prefiller.prompt()
    local = prefiller.warm(prompt)
    prefiller.assert_reloads(prompt, local)

    prefiller.engine.forget()
    first, where = prefiller.engine.ask_with({"do_remote_decode": True}, prompt, 1)
    assert first.cached_tokens == local.cached_tokens
    loaded = decoder.total("loaded_bytes")
    decoder.engine.forget()
    reply, _ = decoder.engine.ask_with(where, prompt, 8)
    assert reply.cached_tokens >= local.cached_tokens
    assert decoder.total("loaded_bytes") == loaded
    assert same(reply, local)
    decoder.assert_reloads(prompt, local)


def main(model):
    if not isolation.is_isolated():
        isolation.reexecute_isolated(["-m", __spec__.name, model], {})
    isolation.bring_up_loopback()
    with (
        tempfile.TemporaryDirectory() as one,
        tempfile.TemporaryDirectory() as other,
        running_daemon(Path(one)) as first_daemon,
        running_daemon(Path(other)) as second_daemon,
        start(model, first_daemon, Path(one, "vllm.log"), ours_first=True) as first,
        start(model, second_daemon, Path(other, "vllm.log"), ours_first=False) as second,
    ):
        assert not refusals(first) + refusals(second)
        rigs = Rig(first, first_daemon), Rig(second, second_daemon)
        hand_over(*rigs)
        hand_over(*reversed(rigs))


if __name__ == "__main__":
    main(sys.argv[1])
