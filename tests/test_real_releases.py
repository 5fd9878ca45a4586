"""Real engines that differ from every release that the connector knows."""

import functools

from tests.models.rig import attached, refusals, with_connector
from tests.support import fresh_prompt, idle_status, same


def call_it(version):
    import vllm

    vllm.__version__ = vllm.version.__version__ = version


def remove_hook(name):
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    delattr(KVConnectorBase_V1, name)


def test_an_engine_that_calls_itself_0_99_hits_after_a_restart_too(model, daemon, tmp_path):
    alter = functools.partial(call_it, "0.99.0")
    with attached(model, daemon, tmp_path / "first.log", alter=alter) as rig:
        assert rig.engine.in_workers("version") == ["0.99.0"]
        prompt = rig.prompt()
        local = rig.warm(prompt)
        rig.assert_reloads(prompt, local)
    with attached(model, daemon, tmp_path / "second.log", alter=alter) as rig:
        rig.assert_reloads(prompt, local)


def test_an_engine_without_a_hook_names_it_and_serves_uncached(model, daemon, tmp_path):
    alter, prompt = functools.partial(remove_hook, "reset_cache"), fresh_prompt(300)
    with with_connector(model, daemon, tmp_path / "vllm.log", alter=alter) as engine:
        first = engine.ask(prompt)
        engine.forget()
        second = engine.ask(prompt)
        (refusal,) = refusals(engine)
    assert "lacks KVConnectorBase_V1.reset_cache" in refusal
    assert second.cached_tokens == idle_status(daemon)["stored_bytes"] == 0
    assert same(first, second)
