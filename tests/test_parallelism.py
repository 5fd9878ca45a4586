"""Tensor, pipeline and data parallelism, and caches that all ranks hold alike."""

from dataclasses import replace

import pytest

from tests.simulated_caches import FULL, MLA, STATE, WINDOW
from tests.simulation import BLOCK, OLDEST, PAGE_BYTES, both_schedulers, refused_on_oldest
from tests.support import eventually, fresh_prompt
from tests.turmoil import replayed_fraction, run_turmoil

HIT = 4 * BLOCK
PROMPT = fresh_prompt(HIT + 5)


def moved_pages(daemon):
    eventually(lambda: daemon.status()["leases"] == 0)
    status = daemon.status()
    return status["stored_bytes"] / PAGE_BYTES, status["loaded_bytes"] / PAGE_BYTES


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_mla_is_stored_once_and_loaded_by_every_rank(daemon, simulate, ranks):
    engine = simulate(caches=[MLA], ranks=ranks).attached()
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    assert moved_pages(daemon) == (4, 4 * ranks)
    assert daemon.status()["tiers"]["dram"]["used_bytes"] == 4 * PAGE_BYTES


@refused_on_oldest
@pytest.mark.parametrize(
    ("caches", "stages", "stored"),
    [([MLA], 2, 2 * 4), ([MLA, STATE], 1, 4 + 4 * 1), ([MLA, FULL], 1, 4 * 2 * 4)],
    ids=["in each stage", "beside a state", "beside a sharded group"],
)
def test_only_what_ranks_hold_alike_is_stored_once(daemon, simulate, caches, stages, stored):
    engine = simulate(caches=caches, ranks=4, stages=stages).attached()
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    assert moved_pages(daemon)[0] == stored


def test_a_sparse_mla_indexer_is_saved_with_its_layer(daemon, simulate):
    engine = simulate(caches=[replace(MLA, has_indexer=True)], ranks=2).attached()
    assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
    assert moved_pages(daemon) == (4, 8)


@refused_on_oldest
@both_schedulers
@pytest.mark.parametrize(
    "caches",
    [[FULL], [replace(FULL, stage=1), WINDOW], [FULL, replace(STATE, stage=0), STATE]],
    ids=["even", "a stage without full attention", "a stage with fewer states"],
)
def test_each_pipeline_stage_has_its_own_shards(daemon, simulate, caches, run_ahead):
    engine = simulate(caches=caches, ranks=4, stages=2, run_ahead=run_ahead).attached()
    first = engine.add(fresh_prompt(10 * BLOCK), max_tokens=BLOCK + 1)
    engine.drain()
    assert engine.serve(list(first.all_token_ids), 3) == 11 * BLOCK


@refused_on_oldest
def test_other_parallel_shapes_do_not_share(daemon, simulate):
    for ranks, stages in ((1, 1), (2, 1), (2, 2), (4, 2)):
        engine = simulate(caches=[MLA], ranks=ranks, stages=stages).attached()
        assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]


@refused_on_oldest
def test_slow_copies_in_a_pipeline(daemon, simulate):
    options = {"caches": [MLA], "ranks": 4, "stages": 2}
    engine = simulate(pages=24, delays=[2, 0, 7, 1], **options).attached()
    requests = run_turmoil(engine, daemon, seed=0, count=30)
    assert replayed_fraction(simulate(**options).attached(), requests) > 0.5


def test_a_block_that_one_rank_did_not_store_ends_the_hit_for_all(daemon, simulate):
    engine = simulate(ranks=2, delays=[0, 0]).attached()
    engine.lose_store(2, rank=1)
    assert [engine.serve(PROMPT) for _ in range(3)] == [0, 2 * BLOCK, HIT]


def test_data_parallel_replicas_share_and_never_wait_for_copies(daemon, simulate):
    def replica(index):
        def place(config):
            parallel = config.parallel_config
            parallel.data_parallel_size = 2
            parallel.data_parallel_rank = parallel.data_parallel_index = index

        return simulate(adjust=place).attached()

    first, second = replica(0), replica(1)
    assert first.serve(PROMPT) == 0
    eventually(lambda: moved_pages(daemon)[0] == 4)
    assert second.serve(PROMPT) == HIT
    assert OLDEST or second.scheduler.schedule().kv_connector_metadata.timeout_s == 0


@both_schedulers
@pytest.mark.parametrize("cache", [FULL, MLA], ids=["full attention", "MLA"])
def test_ranks_that_split_the_tokens_each_store_their_own(daemon, simulate, cache, run_ahead):
    engine = simulate(caches=[cache], ranks=2, split=2, run_ahead=run_ahead).attached()
    prompt = fresh_prompt(HIT + BLOCK + 5)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, HIT]
    assert moved_pages(daemon) == (2 * 2, 2 * 2)
    engine.weights += 1
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.serve(prompt)


@pytest.mark.parametrize("lost", range(3))
def test_a_block_that_lacks_one_ranks_tokens_ends_the_hit(daemon, simulate, lost):
    engine = simulate(caches=[MLA], ranks=2, split=2, delays=[0, 0]).attached()
    prompt = fresh_prompt(6 * BLOCK + 5)
    engine.lose_store(lost, rank=1)
    assert [engine.serve(prompt) / BLOCK for _ in range(3)] == [0, 2 * lost, 6]


def test_other_ways_to_split_the_tokens_do_not_share(daemon, simulate):
    for split, interleave in ((1, 1), (2, 1), (4, 1), (2, 4)):

        def adjust(config, interleave=interleave):
            config.parallel_config.cp_kv_cache_interleave_size = interleave

        engine = simulate(caches=[MLA], ranks=4, split=split, adjust=adjust).attached()
        assert [engine.serve(PROMPT), engine.serve(PROMPT)] == [0, HIT]
