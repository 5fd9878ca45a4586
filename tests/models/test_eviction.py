"""A hybrid's hit needs blocks of several kinds, which the daemon evicts one by one."""

import pytest

from tests.models.kinds import KINDS
from tests.support import same


@pytest.mark.parametrize(("kind", "stride"), [("gemma3", 1), ("mamba_hybrid", 2)])
def test_a_partly_evicted_prompt_hits_less_and_is_the_same(start, kind, stride, tmp_path):
    rig = start(**KINDS[kind].prepare(tmp_path / "model"), dram="1MiB")
    hits = []
    for blocks in range(0, 13 * stride, stride):
        prompt = rig.prompt()
        cold = rig.compute(prompt, max_tokens=2)
        rig.compute(rig.prompt(blocks), max_tokens=1)
        reply = rig.ask_afresh(prompt, max_tokens=2)
        assert same(reply, cold)
        hits.append(reply.cached_tokens // rig.block)
    assert hits[0] == 8
    assert min(hits) < 8
