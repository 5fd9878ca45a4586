"""Every experiment of the blowup harness, briefly, on two real engines."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benches.blowup.results import Results

TOKENS = 4000
PREFIX = TOKENS // 128 * 128


@pytest.fixture(scope="module")
def sections(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blowup")
    entry = {"timestamp": 0, "input_length": 1000, "output_length": 2, "hash_ids": [1, 2]}
    too_long = {**entry, "input_length": 20 * 512, "hash_ids": list(range(20))}
    (folder / "trace").write_text("\n".join(map(json.dumps, [entry, too_long])))
    arguments = [
        *("--arms=engine,kvcache", f"--tokens={TOKENS}", "--rounds=1", "--warm-rounds=1"),
        *("--only=published,controlled,interference,load,replay,overflow", "--load-seconds=0.2"),
        *("--pool-prompts=4", "--dram=64MiB", "--overflow=0.5,3", "--past-dram"),
        *(f"--trace={folder / 'trace'}", f"--out={folder}"),
    ]
    result = subprocess.run(
        [sys.executable, "-m", "benches.blowup", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.stderr.endswith("blowup: failed requests: 2\n"), result.stderr
    assert "stands in for HBM" in result.stdout
    return {section.experiment: section for section in Results(folder).sections}


def test_each_requests_tokens_add_up_to_the_engines_own_counters(sections):
    for batch in sections["controlled"].batches + sections["published"].batches:
        parts = [request.tokens for request in batch.requests]
        assert sum(part.computed for part in parts) == batch.tokens.computed
        assert sum(part.hbm for part in parts) == batch.tokens.hbm
        assert sum(part.all_loaded for part in parts) == batch.tokens.all_loaded


def test_only_the_dram_arm_enters_the_last_published_scenario_cold(sections):
    hbm, dram = (sections["published"].select(arm, "conc32_100k") for arm in ("engine", "kvcache"))
    assert hbm[0].requests[0].prompt_tokens == round(58_560 * TOKENS / 100_000)
    assert hbm[0].tokens.computed == hbm[1].tokens.computed == dram[1].tokens.computed
    assert dram[0].tokens.computed - dram[1].tokens.computed == (18 - 6) * 128


def test_the_controlled_states_are_what_they_are_called(sections):
    def first(arm, case):
        return sections["controlled"].select(arm, case)[0]

    tails = 32 * (TOKENS - PREFIX)
    for arm in ("engine", "kvcache"):
        assert first(arm, "cold").tokens.computed == PREFIX + tails
        assert first(arm, "warm in HBM").tokens.computed == tails
    assert first("engine", "only in DRAM").tokens.computed == PREFIX + tails
    reloaded = first("kvcache", "only in DRAM")
    assert (reloaded.tokens.computed, reloaded.tokens.loaded) == (tails, {"host": PREFIX})
    assert [r.tokens.loaded for r in reloaded.requests if r.tokens.all_loaded] == [{"host": PREFIX}]
    assert (reloaded.loaded_bytes, first("kvcache", "warm in HBM").loaded_bytes) == (
        PREFIX * 512,
        0,
    )


def test_overflow_has_two_cliffs(sections):
    def computed_share(arm, case):
        (batch,) = sections["overflow"].select(arm, case)
        return batch.tokens.computed / (len(batch.requests) * TOKENS)

    assert computed_share("engine", "0.5x") < 0.01 < 0.5 < computed_share("engine", "3x")
    assert computed_share("kvcache", "3x") < 0.01 < 0.1 < computed_share("kvcache", "past DRAM")


def test_interference_admits_warm_prompts_and_then_reloaded_ones(sections):
    (warm,) = sections["interference"].select("kvcache", "warm admissions")
    (reloaded,) = sections["interference"].select("kvcache", "reloaded admissions")
    assert (warm.tokens.all_loaded, reloaded.tokens.all_loaded) == (0, 4 * PREFIX)
    assert 0 < reloaded.extra["tokens_during_admissions"] <= len(reloaded.gaps_ms)


def test_a_replayed_request_past_the_context_is_counted_as_failed(sections):
    for arm in ("engine", "kvcache"):
        served, refused = sections["replay"].select(arm, "replay")[0].requests
        assert (served.prompt_tokens, served.output_tokens, served.error) == (1000, 2, None)
        assert refused.error.startswith("status 400")
