"""Weights that change in a live engine, and sleep."""

import pytest

from harness import small_models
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


@pytest.mark.parametrize("by_loader", [True, False], ids=["load_weights", "in place"])
def test_weights_that_the_users_code_changes_miss_and_never_reach_another_engine(start, by_loader):
    rig, unchanged = start(), start()
    prompt = rig.prompt()
    old, longer = rig.warm(prompt), prompt + rig.prompt()
    rig.engine.in_workers("retrain", by_loader=by_loader)
    new = rig.warm(prompt)
    assert not same(new, old)
    rig.assert_reloads(prompt, new)

    rig.ask_afresh(longer)
    expected = unchanged.compute(longer, cache_salt="reference")
    reply = unchanged.reload(longer)
    assert reply.cached_tokens == old.cached_tokens
    assert same(reply, expected)


def test_a_pause_that_keeps_its_requests_succeeds_while_they_load(start):
    rig = start()
    for after_s in (0, 0.002, 0.005, 0.01, 0.02, 0.05):
        prompts = [rig.prompt() for _ in range(5)]
        expected = [rig.compute(prompt) for prompt in prompts]
        rig.engine.forget()
        assert all(map(same, rig.engine.ask_through_a_pause(prompts, after_s), expected))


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
