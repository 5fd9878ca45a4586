"""The sizes and counts that an operator is told are true."""

import re

import psutil
import pytest

from tests.conftest import SHAPE
from tests.models.kinds import KINDS
from tests.support import same


def test_counters_equal_a_miss_a_half_hit_and_a_full_hit(start):
    rig = start()
    prompt = rig.prompt()
    half = prompt[: 4 * rig.block] + rig.prompt(4)

    def counters():
        by_source = rig.engine.counter
        return [
            by_source("vllm:prompt_tokens_by_source", source="local_compute"),
            by_source("vllm:prompt_tokens_by_source", source="external_kv_transfer"),
            rig.total("hit_blocks") * rig.block,
            rig.total("loaded_bytes") / SHAPE.kv_bytes_per_token,
            rig.total("stored_bytes") / SHAPE.kv_bytes_per_token,
        ]

    for tokens, blocks in ((prompt, 0), (half, 4), (prompt, 8)):
        before, hit = counters(), blocks * rig.block
        assert rig.ask_afresh(tokens).cached_tokens == hit
        rig.engine.forget()
        added = [now - then for now, then in zip(counters(), before, strict=True)]
        assert added == [len(tokens) - hit, hit, hit, hit, 8 * rig.block - hit]


def test_a_fill_by_two_ranks_matches_the_announced_capacity_and_size(start):
    size = 4 << 20
    rig = start(dram=f"{size}B", tensor_parallel_size=2)
    log = rig.daemon.log_text()
    assert f"{SHAPE.kv_bytes_per_token} bytes per token" in log
    assert "holds fewer tokens" in log
    announced = int(re.search(r"for all ranks together, holds (\d+) tokens", log)[1])
    while rig.total("evicted_blocks") == 0:
        rig.compute(rig.prompt(), max_tokens=1)
    assert rig.total("models")[0]["cached_tokens"] == pytest.approx(announced, rel=0.02)

    # A shared page counts once in the sum of proportional sizes.
    processes = {rig.daemon.pid, *(client["pid"] for client in rig.total("clients"))}
    maps = [entry for pid in processes for entry in psutil.Process(pid).memory_maps()]
    assert sum(m.pss for m in maps if "memfd:kvcache" in m.path) == pytest.approx(size, rel=0.02)


def test_mla_takes_the_same_bytes_on_two_ranks_as_on_one(start, tmp_path):
    deepseek = KINDS["mla"].prepare(tmp_path / "model")
    for ranks in (1, 2):
        rig = start(**deepseek, tensor_parallel_size=ranks)
        rig.engine.forget()
        prompt, used = rig.prompt(), rig.total("tiers")["dram"]["used_bytes"]
        rig.assert_reloads(prompt, rig.warm(prompt))
        (group,) = rig.ranks[0]
        assert rig.total("tiers")["dram"]["used_bytes"] - used == 8 * group["page_bytes"]


def test_a_failed_load_is_recomputed_under_vllms_default_policy(start):
    rig = start(transfer={"kv_load_failure_policy": "fail"})
    prompt = rig.prompt()
    cold = rig.compute(prompt)
    for at, blocks in ((0, 0), (0.5, 4), (1, 7)):
        with rig.fault("break_loads", at=at):
            reply = rig.ask_afresh(prompt)
        assert reply.cached_tokens == blocks * rig.block
        assert same(reply, cold)
    assert same(rig.reload(prompt), cold)
