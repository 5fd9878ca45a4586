from pathlib import Path

import pytest

from harness.daemon import connector_config
from kvcache_connector.client import log
from kvcache_connector.vllm.settings import Settings


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sockett": "/s"}, "unknown setting 'sockett': did you mean 'socket'"),
        ({"SOCKET": "/s"}, "did you mean 'socket'"),
        ({"dram": "1GiB"}, "unknown setting 'dram': there are socket, "),
        ({"socket": 5}, "socket must be a string"),
        ({"socket": ""}, "socket must be a string that is not empty"),
        ({"copy_threads": 0}, "copy_threads must be a whole number from 1 to 256"),
        ({"copy_threads": True}, "copy_threads must be a whole number"),
        ({"lookup_timeout_ms": "1s"}, "lookup_timeout_ms must be a whole number"),
        ({"hold_followers": "yes"}, "hold_followers must be true or false, not 'yes'"),
    ],
)
def test_a_bad_setting_is_named(given, cause):
    with pytest.raises(ValueError, match=cause):
        Settings.parse(given)


def test_defaults_and_numbers_given_as_text(monkeypatch):
    monkeypatch.setenv("KVCACHE_SOCKET", "/run/from-environment")
    assert Settings.parse({"copy_threads": "4"}) == Settings(
        Path("/run/from-environment"), lookup_timeout_ms=70, copy_threads=4, weights_id=None
    )


def test_the_settings_in_effect_are_logged(daemon, simulate, monkeypatch):
    lines = []
    monkeypatch.setattr(log.logger, "info", lambda text, *args: lines.append(text % args))
    simulate(transfer=connector_config(daemon.socket, copy_threads=3))
    assert any(f"socket {daemon.socket}, lookup_timeout_ms 70, copy_threads 3" in s for s in lines)


def test_vllm_can_read_the_connectors_figures_when_it_is_one_of_several():
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    from kvcache_connector import KVCacheConnector

    own = KVCacheConnector.build_kv_connector_stats()
    sent = MultiConnector.build_kv_connector_stats({"KVCacheConnector": {"data": {}}})
    assert isinstance(sent.data["KVCacheConnector"], type(own))
