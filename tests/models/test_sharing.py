"""Which engines share a warm daemon's blocks, and which must not."""

import shutil

import pytest

from harness import small_models
from tests.conftest import SHAPE
from tests.models.kinds import KINDS
from tests.support import same


def test_a_killed_engines_successor_hits_with_another_pool_size_and_path(start, model, tmp_path):
    first = start()
    prompt = first.prompt()
    local = first.warm(prompt)
    first.engine.kill()
    moved = shutil.copytree(model, tmp_path / "moved")
    start(moved, num_gpu_blocks_override=70).assert_reloads(prompt, local)


def test_engines_share_whatever_their_hash_seed(start):
    first = start()
    prompt = first.prompt()
    local = first.warm(prompt)
    start(fork=False, env={"PYTHONHASHSEED": "0"}).assert_reloads(prompt, local)


def assert_shares_nothing(earlier, start_later):
    prompt = earlier.prompt()
    earlier.assert_reloads(prompt, before := earlier.warm(prompt))
    later = start_later()
    later.assert_reloads(prompt, after := later.warm(prompt))
    return before, after


def test_another_dtype_of_equal_size_misses(start):
    assert_shares_nothing(start(dtype="bfloat16"), lambda: start(dtype="float16"))


def test_other_rope_settings_miss(start):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    assert not same(*assert_shares_nothing(start(), lambda: start(hf_overrides=rope)))


def test_other_weights_at_the_same_path_miss(start, tmp_path):
    def deploy(seed):
        return start(small_models.write(tmp_path / "model", SHAPE, seed))

    assert not same(*assert_shares_nothing(deploy(0), lambda: deploy(1)))


@pytest.mark.parametrize("kind", ["tp2", "pp2"])
def test_two_ranks_miss_one_ranks_blocks_and_hit_only_what_both_stored(start, kind, tmp_path):
    two = start(**KINDS[kind].prepare(tmp_path / "model"))
    one = start(tmp_path / "model")
    assert same(*assert_shares_nothing(one, lambda: two))
    for rank in (0, 1):
        prompt = two.prompt()
        with two.fault("cut_stores", rank=rank, blocks=5):
            cold = two.compute(prompt, max_tokens=1)
            two.engine.forget()
        reply = two.reload(prompt, max_tokens=1)
        assert reply.cached_tokens == 5 * two.block
        assert same(reply, cold)


def test_data_parallel_replicas_hit_each_others_blocks(start):
    rig = start(data_parallel_size=2)
    for stored_by in (0, 1):
        prompt = rig.prompt()
        rig.assert_reloads(prompt, rig.warm(prompt, replica=stored_by), replica=1 - stored_by)
