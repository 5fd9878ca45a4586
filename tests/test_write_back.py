"""vLLM's own cache and a full pool add up. The model checks every page that comes back."""

import itertools
import random
import subprocess

import pytest

from harness.daemon import Daemon
from harness.process import installed_program
from tests.simulation import BLOCK, LOADING, OLDEST, PAGE_BYTES, both_schedulers
from tests.support import eventually, fresh_prompt, frozen, idle_status
from tests.turmoil import replayed_fraction, run_turmoil

pytestmark = pytest.mark.skipif(OLDEST, reason="vLLM 0.19 takes no steps while it is idle")

PAGES = 160
PROMPT_BLOCKS = 16


@pytest.fixture
def start_pool(socket, tmp_path, stack):
    def start(blocks=PAGES, ranks=1, args=()):
        size = f"{blocks * ranks * PAGE_BYTES}B"
        return stack.enter_context(Daemon(socket, size, tmp_path / "daemon.log", args=args))

    return start


def prompts(count):
    return [fresh_prompt(PROMPT_BLOCKS * BLOCK + 1) for _ in range(count)]


def send(engine, tokens, **fields):
    """Keeps vLLM's own cache. Returns the prompt tokens that were not computed."""
    request = engine.add(tokens, **fields)
    engine.drain()
    return engine.skipped(request)


def hit_share(engine, cycle, passes):
    hits = sum(send(engine, prompt) for _ in range(passes) for prompt in cycle)
    return hits / passes / sum(len(prompt) - 1 for prompt in cycle)


def queue_order(engine):
    return engine.scheduler.kv_cache_manager.block_pool.free_block_queue.get_all_free_blocks()


@pytest.mark.parametrize(("policy", "run_ahead"), [("learned", True), ("lru", False)])
def test_a_cycle_that_fits_in_neither_cache_hits(start_pool, simulate, run_ahead, policy):
    start_pool(ranks=2, args=[f"--policy={policy}"])
    engine, cycle = simulate(pages=PAGES + 1, ranks=2, run_ahead=run_ahead).attached(), prompts(16)
    assert hit_share(engine, cycle, 1) == 0
    assert hit_share(engine, cycle, 3) > 0.97


def test_documents_with_changing_questions_add_up_too(start_pool, simulate):
    start_pool()
    engine, documents = simulate(pages=PAGES + 1).attached(), prompts(14)
    rng, hits = random.Random(0), []
    for document in [*documents, *rng.choices(documents, k=80)]:
        hits.append(send(engine, document + fresh_prompt(BLOCK)))
    # Write-backs race with vLLM's evictions, so the share is 0.92 to 0.97. Without them it is 0.79.
    assert sum(hits[14:]) > 0.9 * 80 * PROMPT_BLOCKS * BLOCK


def test_with_room_in_the_pool_nothing_is_copied_twice(start_pool, simulate):
    daemon = start_pool(blocks=2 * PAGES)
    engine, cycle = simulate(pages=PAGES + 1).attached(), prompts(16)
    assert hit_share(engine, cycle, 2) == 0.5
    assert idle_status(daemon)["stored_bytes"] == 16 * PROMPT_BLOCKS * PAGE_BYTES
    assert [engine.serve(prompt) for prompt in cycle] == [PROMPT_BLOCKS * BLOCK] * 16


def test_a_hit_in_vllms_own_cache_does_not_store_a_dropped_prompt_again(start_pool, simulate):
    daemon = start_pool()
    engine, cycle = simulate(pages=PAGES + 1).attached(), prompts(16)
    hit_share(engine, cycle, 2)
    before = idle_status(daemon)
    assert send(engine, cycle[-4]) == PROMPT_BLOCKS * BLOCK
    after = idle_status(daemon)
    assert all(after[name] == before[name] for name in ("stored_bytes", "hit_blocks"))


def test_a_widely_shared_prefix_and_the_latest_prompt_survive_a_reset(start_pool, simulate):
    start_pool()
    engine, shared = simulate(pages=PAGES + 1).attached(), fresh_prompt(12 * BLOCK)
    for other in prompts(30):
        send(engine, shared + fresh_prompt(BLOCK + 1))
        send(engine, other)
    assert engine.serve(other) == PROMPT_BLOCKS * BLOCK
    assert engine.serve([*shared, 1]) == 12 * BLOCK


def test_write_backs_leave_vllms_own_hits_as_they_are(start_pool, simulate):
    documents = prompts(16)
    order = [*documents, *random.Random(1).choices(documents, k=60)]

    def own_hits(engine):
        requests = []
        for document in order:
            requests.append(engine.add(document, params={"kvcache_report": True}))
            engine.drain()
        replies = (engine.outputs[request.request_id][-1] for request in requests)
        return [reply.kv_transfer_params["kvcache_report"]["local_tokens"] for reply in replies]

    alone = own_hits(simulate(pages=PAGES + 1))
    daemon = start_pool()
    assert own_hits(simulate(pages=PAGES + 1).attached()) == alone
    assert idle_status(daemon)["stored_bytes"] > 20 * PROMPT_BLOCKS * PAGE_BYTES


def test_a_burst_never_waits_for_write_backs_and_the_margin_then_covers_it(start_pool, simulate):
    start_pool()
    engine, cycle = simulate(pages=PAGES + 1).attached(), prompts(12)
    hit_share(engine, cycle, 2)
    hits = []
    for first in itertools.islice(itertools.cycle(range(0, 12, 3)), 16):
        burst = [engine.announce(prompt) for prompt in cycle[first : first + 3]]
        engine.step()
        assert burst[0].num_computed_tokens > 0
        engine.drain()
        hits.append(sum(map(engine.skipped, burst)))
    assert hits[8:] == [3 * PROMPT_BLOCKS * BLOCK] * 8


def test_what_must_not_be_stored_is_never_written_back(start_pool, simulate, tmp_path, stack):
    daemon = start_pool(blocks=4 * PAGES)
    engine, (private, cleared) = simulate(pages=PAGES + 1).attached(), prompts(2)
    send(engine, cleared)
    command = [installed_program("kvcache"), "clear", "--all", "--socket", daemon.socket]
    subprocess.run(command, check=True, capture_output=True)
    successor = Daemon(
        daemon.socket, f"{4 * PAGES * PAGE_BYTES}B", tmp_path / "log", args=["--takeover"]
    )
    stack.enter_context(successor)
    eventually(lambda: daemon.returncode == 0)
    send(engine, fresh_prompt(BLOCK + 1))
    send(engine, private, params={"kvcache_store": False})
    hit_share(engine, prompts(12), 1)
    assert [engine.serve(prompt) for prompt in (private, cleared)] == [0, 0]


def test_a_new_daemon_is_given_what_vllm_evicts(start_pool, simulate):
    first = start_pool()
    engine, (kept,) = simulate(pages=PAGES + 1).attached(), prompts(1)
    send(engine, kept)
    first.kill()
    second = start_pool(blocks=4 * PAGES)
    eventually(lambda: len([c for c in second.status()["clients"] if c["name"]]) == 2)
    hit_share(engine, prompts(12), 1)
    assert engine.serve(kept) == PROMPT_BLOCKS * BLOCK


def test_a_lower_tier_is_neither_written_twice_nor_read_for_vllms_own_hit(
    start_pool, simulate, valkey
):
    daemon = start_pool(args=["--remote", valkey.url])
    engine, cycle = simulate(pages=PAGES + 1).attached(), prompts(16)
    assert hit_share(engine, cycle, 3) == pytest.approx(2 / 3)
    eventually(lambda: daemon.status()["tiers"]["remote"]["queued_blocks"] == 0)
    before = idle_status(daemon)["tiers"]
    assert before["remote"]["stored_bytes"] == 16 * PROMPT_BLOCKS * PAGE_BYTES
    assert before["dram"]["stored_bytes"] > 2 * before["remote"]["stored_bytes"]
    assert send(engine, cycle[-4]) == PROMPT_BLOCKS * BLOCK
    assert (
        idle_status(daemon)["tiers"]["remote"]["loaded_bytes"] == before["remote"]["loaded_bytes"]
    )


def test_a_frozen_daemon_or_a_reset_leaves_no_page_pinned(start_pool, simulate):
    daemon = start_pool()
    engine, cycle = simulate(pages=PAGES + 1, delays=[0]).attached(), prompts(16)
    hit_share(engine, cycle, 1)
    engine.delay_copies(10)
    request = engine.add(cycle[0])
    engine.step_until(request.is_finished)
    assert len(queue_order(engine)) < PAGES
    assert engine.scheduler.reset_prefix_cache()
    engine.drain()
    engine.delay_copies(0)
    hit_share(engine, cycle[:10], 1)
    with frozen(daemon):
        assert send(engine, fresh_prompt(4 * BLOCK)) == 0
    engine.forget()


def test_a_pause_during_a_load_comes_to_rest(start_pool, simulate):
    start_pool()
    engine, cycle = simulate(pages=PAGES + 1).attached(), prompts(16)
    hit_share(engine, cycle, 2)
    request = engine.announce(cycle[0])
    engine.step()
    assert request.status == LOADING
    engine.pause()
    engine.resume_scheduler()
    engine.drain()
    assert engine.skipped(request) == PROMPT_BLOCKS * BLOCK


@both_schedulers
def test_preemptions_and_aborts_in_a_full_pool(start_pool, simulate, run_ahead):
    daemon = start_pool(blocks=64, ranks=2)
    engine = simulate(pages=24, ranks=2, delays=[1, 4], run_ahead=run_ahead).attached()
    requests = run_turmoil(engine, daemon, seed=0, count=20)
    assert replayed_fraction(engine, requests) > 0.1


@both_schedulers
def test_overlapping_requests_never_read_a_wrong_page(start_pool, simulate, run_ahead):
    daemon = start_pool(ranks=2)
    engine = simulate(pages=PAGES + 1, ranks=2, delays=[0, 3], run_ahead=run_ahead).attached()
    rng, chats = random.Random(2), [fresh_prompt(3 * BLOCK) for _ in range(30)]
    for _ in range(200):
        turn = rng.randrange(len(chats))
        chats[turn] = chats[turn][: rng.randrange(BLOCK, 20 * BLOCK)] + fresh_prompt(2 * BLOCK)
        request = engine.add(chats[turn], max_tokens=rng.choice([1, 5, 40]))
        for _ in range(rng.randrange(40)):
            engine.step()
        if rng.random() < 0.1 and not request.is_finished():
            engine.abort(request)
    engine.drain()
    assert sum(send(engine, [*chat, 1]) for chat in chats) > sum(map(len, chats)) / 2
    assert idle_status(daemon)["evicted_blocks"] > PAGES
    engine.forget()
