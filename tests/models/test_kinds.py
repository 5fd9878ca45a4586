"""Tests that every kind of model and engine must pass. Each kind has one engine for all of them."""

import pytest

from harness.daemon import Daemon
from tests.models.kinds import KINDS
from tests.models.rig import DRAM, attached, running_daemon
from tests.support import fresh_prompt, mapped_pool, same


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def rig(kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp(kind)
    args = KINDS[kind].prepare(folder / "model")
    with (
        running_daemon(folder) as daemon,
        attached(daemon=daemon, log=folder / "vllm.log", **args) as started,
    ):
        assert {group["kind"] for group in started.ranks[0]} == KINDS[kind].specs
        yield started


def test_the_comparison_fails_when_one_page_is_corrupted(rig):
    """This test runs first, while the pool has room that was never written."""
    prompt = rig.prompt()
    size = min(group["page_bytes"] for group in rig.ranks[0])
    with mapped_pool(rig.daemon) as pool:
        rig.engine.forget()
        before = pool[:]
        local = rig.warm(prompt)
        pages = [slice(at, at + size) for at in range(0, len(pool), size)]
        written = [page for page in pages if pool[page] != before[page]]
        # A window's earlier pages, or an earlier state, may be stored and yet not be loaded.
        for page in written:
            content, pool[page] = pool[page], bytes(size)
            corrupted = rig.reload(prompt)
            pool[page] = content
            if not same(corrupted, local):
                break
        else:
            pytest.fail(f"none of {len(written)} pages changed the answer")
    rig.assert_reloads(prompt, local)


def test_the_comparison_fails_when_a_page_of_any_kind_does_not_arrive(rig, kind):
    prompt = rig.prompt()
    local = rig.warm(prompt)
    for part in range(len(KINDS[kind].specs)):
        with rig.fault("misplace_loads", part=part):
            assert not same(rig.reload(prompt), local)


@pytest.mark.parametrize("tokens", [-1, 0, 1, 5])
def test_a_reload_is_the_same_as_a_local_hit(rig, tokens):
    prompt = rig.prompt(8, tokens)
    local = rig.warm(prompt)
    assert 6 * rig.block <= local.cached_tokens < len(prompt)
    rig.assert_reloads(prompt, local)


def test_a_load_continues_a_partial_local_hit(rig):
    if not rig.has_own_cache:
        pytest.skip("the CPU backend turns vLLM's prefix cache off for MLA")
    prompt = rig.prompt()
    local = rig.warm(prompt)
    head = prompt[: 4 * rig.block] + fresh_prompt(5)
    rig.ask_afresh(head)
    before = {source: tokens_from(rig, source) for source in (LOCAL, EXTERNAL)}
    reply = rig.ask(prompt)
    assert reply.cached_tokens == local.cached_tokens + rig.surplus
    assert same(reply, local)
    assert all(tokens_from(rig, source) > tokens for source, tokens in before.items())


LOCAL, EXTERNAL = "local_cache_hit", "external_kv_transfer"


def tokens_from(rig, source):
    return rig.engine.counter("vllm:prompt_tokens_by_source", source=source)


def test_a_prompt_that_branches_off_is_the_same_as_if_computed(rig, kind):
    """A recurrent model may hit only where the daemon has a state to resume from."""
    prompt = rig.prompt()
    rig.compute(prompt)
    branch = prompt[: 5 * rig.block + 9] + rig.prompt(1)
    is_recurrent = "MambaSpec" in KINDS[kind].specs
    rig.engine.forget()
    if is_recurrent:
        # A chunk then ends at the branch, which changes the rounding in bfloat16.
        rig.ask(prompt, cache_salt="reference")
    expected = rig.ask(branch, cache_salt="reference")
    reply = rig.ask_afresh(branch)
    assert (0 if is_recurrent else 4 * rig.block) <= reply.cached_tokens <= 5 * rig.block
    assert same(reply, expected)


def test_the_next_turn_hits_generated_blocks(rig):
    question, follow_up, length = rig.prompt(3, -4), fresh_prompt(20), rig.block + 12
    answer = rig.compute(question, length, cache_salt="reference")
    conversation = question + answer.token_ids + follow_up
    expected = rig.ask(conversation, cache_salt="reference")
    assert same(rig.compute(question, length), answer)
    reply = rig.reload(conversation)
    assert reply.cached_tokens > len(question)
    assert reply.cached_tokens >= expected.cached_tokens
    assert same(reply, expected)


@pytest.mark.parametrize("at", [0, 0.5, 1], ids=["first", "middle", "last"])
def test_a_failed_load_is_recomputed(rig, at):
    prompt = rig.prompt()
    cold = rig.compute(prompt)
    with rig.fault("break_loads", at=at):
        reply = rig.ask_afresh(prompt)
    assert reply.cached_tokens < 8 * rig.block
    assert same(reply, cold)
    assert same(rig.reload(prompt), cold)


def test_requests_in_one_batch_store_and_load_their_own_pages(rig):
    shared = rig.prompt(2, 0)
    prompts = [shared + rig.prompt(1 + number % 3, number) for number in range(1, 5)]
    rig.engine.forget()
    rig.engine.ask_together(prompts)
    rig.engine.forget()
    reloaded = rig.engine.ask_together(prompts)
    for prompt, reply in zip(prompts, reloaded, strict=True):
        assert reply.cached_tokens >= len(shared)
        assert same(reply, rig.compute(prompt, cache_salt=f"alone {len(prompt)}"))


def test_a_load_from_a_daemon_that_dies_is_recomputed_and_hits_then_resume(rig):
    """This test runs last, since it replaces the daemon."""
    prompt, old = rig.prompt(), rig.daemon
    cold = rig.compute(prompt)
    with rig.fault("kill_before_loads", daemon=old.pid):
        assert same(rig.ask_afresh(prompt), cold)
    old.stop()
    with Daemon(old.socket, DRAM, old.log) as rig.daemon:
        rig.wait_for_hits()
        rig.assert_reloads(prompt, rig.warm(prompt))
