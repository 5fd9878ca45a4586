"""An engine that cannot be cached safely says why as it starts, and serves uncached."""

from dataclasses import replace

import pytest

from tests.models.kinds import KINDS, ON_OLDEST_VLLM
from tests.models.rig import refusals, with_connector
from tests.support import fresh_prompt, idle_status, same

REFUSED = (
    {
        "several KV groups": replace(KINDS["gemma3"], absence=None),
        "pipeline stage": replace(KINDS["pp2"], absence=None),
    }
    if ON_OLDEST_VLLM
    else {
        "--enable-prefix-caching": KINDS["mamba_hybrid"].using(enable_prefix_caching=False),
        # The workers refuse this one, from processes of their own.
        "--long-prefill-token-threshold": KINDS["tp2"].using(
            scheduling_policy="priority", long_prefill_token_threshold=64
        ),
    }
)


@pytest.mark.parametrize("reason", REFUSED)
def test_it_gives_the_reason_and_serves_uncached(reason, daemon, tmp_path):
    args = REFUSED[reason].prepare(tmp_path / "model")
    with with_connector(daemon=daemon, log=tmp_path / "vllm.log", **args) as engine:
        (refusal,) = refusals(engine)
        assert reason in refusal
        prompt = fresh_prompt(300)
        first = engine.ask(prompt)
        engine.forget()
        second = engine.ask(prompt)
    assert second.cached_tokens == 0
    assert same(first, second)
    assert idle_status(daemon)["stored_bytes"] == 0
