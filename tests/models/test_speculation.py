"""A wrong draft page leaves the answer right, and shows only in how many drafts are accepted."""

import pytest

from tests.models.kinds import KINDS
from tests.support import mapped_pool, same

_LENGTH = 100


def with_acceptance(rig, ask, prompt):
    def totals():
        return [
            rig.engine.counter(f"vllm:spec_decode_num_{name}_tokens")
            for name in ("accepted", "draft")
        ]

    before, reply = totals(), ask(prompt, _LENGTH)
    accepted, drafted = (now - then for now, then in zip(totals(), before, strict=True))
    return reply, accepted / drafted


@pytest.mark.parametrize("kind", ["ngram", "eagle", "draft"])
def test_a_reload_keeps_the_acceptance_rate_and_holds_no_rejected_draft(start, kind, tmp_path):
    rig = start(**KINDS[kind].prepare(tmp_path / "model"))
    prompt = rig.prompt()
    with mapped_pool(rig.daemon) as pool:
        rig.engine.forget()
        before = pool[:]
        cold, cold_rate = with_acceptance(rig, rig.compute, prompt)
        reloaded, rate = with_acceptance(rig, rig.reload, prompt)
        assert same(reloaded, cold)
        assert rate == pytest.approx(cold_rate, rel=0.05)
        assert kind == "draft" or cold_rate < 1

        longer = prompt + cold.token_ids
        reply = rig.reload(longer)
        assert reply.cached_tokens > len(prompt)
        assert same(reply, rig.compute(longer, cache_salt="reference"))
        if kind == "ngram":
            return

        # The draft's layers are the second half of each block.
        size = rig.ranks[0][0]["page_bytes"] // 2
        for at in range(size, len(pool), 2 * size):
            if pool[at : at + size] != before[at : at + size]:
                pool[at : at + size] = bytes(size)
    corrupted, rate = with_acceptance(rig, rig.reload, prompt)
    assert same(corrupted, cold)
    assert rate < 0.95 * cold_rate
