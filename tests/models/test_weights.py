"""Weights that change in a live engine, and sleep."""

import pytest

from benches import small_models
from tests.conftest import SHAPE
from tests.models.kinds import ON_OLDEST_VLLM
from tests.support import same


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("retrained"), SHAPE, seed=1)


def by_reset(engine, update):
    update()
    engine.forget(connector=True)


def unannounced(engine, update):
    update()
    engine.forget()


def in_a_pause(engine, update):
    engine.call("pause_generation", clear_cache=True)
    update()
    engine.call("resume_generation")


def asleep(engine, update):
    engine.call("sleep", 2)
    engine.call("wake_up", ["weights"])
    update()
    engine.call("wake_up", ["kv_cache"])


@pytest.mark.parametrize("apply", [by_reset, unannounced, in_a_pause, asleep])
def test_after_an_update_old_entries_miss_and_new_ones_hit(start, retrained, apply):
    rig = start()
    prompt, later = rig.prompt(), rig.prompt()
    old = rig.warm(prompt)
    rig.assert_reloads(prompt, old)
    apply(rig.engine, lambda: rig.engine.in_workers("reload_weights", weights_path=str(retrained)))
    new = rig.warm(prompt)
    assert not same(new, old)
    rig.assert_reloads(prompt, new)

    rig.compute(later)
    unchanged = start()
    unchanged.compute(later)
    unchanged.assert_reloads(prompt, old)


def test_hits_outlast_a_sleep_that_keeps_the_cache_and_resume_after_one_that_clears_it(start):
    rig = start()
    prompt = rig.prompt()
    local = rig.warm(prompt)
    rig.engine.call("sleep", 0)
    rig.engine.call("wake_up")
    rig.assert_reloads(prompt, local)

    rig.engine.call("sleep", 1)
    rig.engine.call("wake_up")
    # vLLM 0.19 resets no connector, and without sleep mode its weights stay as they are.
    assert same((rig.reload if ON_OLDEST_VLLM else rig.compute)(prompt), local)
    rig.assert_reloads(prompt, local)
