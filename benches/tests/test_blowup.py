"""The blowup harness: its schedule, bookkeeping and reports."""

import _thread
import collections
import gc
import json
import re
import signal
from types import SimpleNamespace

import pytest

from benches.blowup import controlled, fleet, interference, options, run
from benches.blowup.__main__ import main
from benches.blowup.client import split_events
from benches.blowup.models import Model
from benches.blowup.records import Batch, Request, Section
from benches.blowup.results import Results
from benches.tests import mock_server


@pytest.fixture
def server():
    with mock_server.serving() as running:
        yield running


@pytest.fixture
def blowup(server, tmp_path):
    def launch(*arguments, arm="engine"):
        gc.collect()  # An earlier run's exception can hold the folder's lock.
        problem = main([f"--url={arm}={server.url}", f"--out={tmp_path}", *arguments])
        return problem, Results(tmp_path).sections

    return launch


@pytest.mark.parametrize(
    ("arm", "expected"),
    [
        ("engine", {1_990: 3 + 5, 5_990: 5 + 20, 19_704: 3 + 48 + 96, 58_560: 3 + 64}),
        ("lmcache", {1_990: 5 + 5, 5_990: 3 + 12, 19_704: 48 + 96, 58_560: 64, 33_647: 1}),
    ],
)
def test_the_published_schedule_is_sent_as_published(server, blowup, arm, expected):
    assert blowup("--only=published", arm=arm)[0] is None
    _first_request, *prompts = server.prompts
    lengths = collections.Counter(map(len, prompts))
    assert lengths == {**expected, 100_000: 128 + (arm == "engine")}
    *published, lead_in = prompts[:-64]
    assert all(prompt == published[-1][: len(prompt)] for prompt in published)
    assert lead_in == prompts[-1][: len(lead_in)] != published[-1][: len(lead_in)]


def test_failed_requests_are_counted_and_their_messages_stay_text(server, blowup, tmp_path, capsys):
    faults = {20: "refuse", 21: "disconnect", 22: "cut short", 23: "error"}
    server.fault = faults.get
    problem, (section,) = blowup("--only=published", "--tokens=2000")
    assert problem == "blowup: failed requests: 4"
    assert sum(len(batch.requests) for batch in section.batches) == len(server.prompts) - 1
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    for cause in ("status 500", "disconnected", "after 63 of 64 tokens", "the engine died"):
        assert cause in printed
    assert "\x1b" not in printed
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    links = re.findall(r'(?:src|href)="(.{1,5})', page)
    assert "data:" in links
    assert all(link.startswith(("data:", "#")) for link in links)


def test_an_interrupted_run_keeps_its_rounds_and_resumes(server, blowup, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    arguments = ["--only=overflow", "--overflow=0.5", "--tokens=2000", "--warm-rounds=6"]
    # The first request, priming, and three rounds of one prompt come before it.
    server.fault = lambda number: number == 6 and _thread.interrupt_main()
    problem, (section,) = blowup(*arguments)
    assert "interrupted" in problem
    assert len(section.finished) == 3
    assert "0.5x 3" in (tmp_path / "report.html").read_text()
    kept = section.batches
    problem, (section,) = blowup(*arguments)
    assert problem is None
    assert section.batches[: len(kept)] == kept
    assert len(section.select("engine", "0.5x")) == 6
    sent = len(server.prompts)
    assert blowup(*arguments)[0] is None
    assert len(server.prompts) == sent


def test_results_are_never_mixed_or_overwritten(blowup, tmp_path):
    blowup("--only=load", "--tokens=2000", "--load-seconds=0.1")
    before = (tmp_path / "results.json").read_bytes()
    problem, _ = blowup("--only=load", "--tokens=3000", "--load-seconds=0.1")
    assert "tokens = 2000, not 3000" in problem
    assert (tmp_path / "results.json").read_bytes() == before
    (tmp_path / "results.json").write_bytes(before[:100])
    assert "not a file of results" in main(["--report", f"--out={tmp_path}"])


def test_a_server_that_cannot_be_reset_is_told_how(blowup):
    problem, (section,) = blowup("--only=controlled", "--tokens=2000")
    assert "VLLM_SERVER_DEV_MODE=1" in problem
    assert section.cases == ["cold", "warm in HBM"]


def test_a_replay_shares_the_prefixes_that_the_trace_does(server, blowup, tmp_path):
    rows = [(0, 600, [7, 8]), (300, 1030, [7, 9, 10])]
    entries = [
        {"timestamp": at, "input_length": length, "output_length": 2, "hash_ids": ids}
        for at, length, ids in rows
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, entries)))
    problem, (section,) = blowup(f"--trace={trace}")
    assert problem is None
    _, first, second = server.prompts
    assert (len(first), len(second)) == (600, 1030)
    assert first[:512] == second[:512]
    assert first[512:] != second[512:600]
    assert section.batches[0].requests[1].sent_s >= 0.299


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--arms=kvcash", "'kvcash' is not one of engine, "),
        ("--tokens=100k", "'100k' is not a whole number"),
        ("--overflow=2,nan", "'nan' is not a number"),
        ("--dram=64", "unit"),
        ("--url=http://a --hbm=1G", "--hbm has no effect"),
        ("--url=localhost:8000", "is not http://HOST:PORT"),
        ("--url=http://a --url=http://b", "an arm of its own"),
        ("--url=http://a --tp=2", "--tp has no effect"),
        ("--only=replay", "--trace"),
        ("--dram-gpu-mem=0.78", "equal gpu-mem"),
    ],
)
def test_a_bad_option_is_named(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        options.parse(arguments.split())
    assert cause in capsys.readouterr().err


def test_on_a_gpu_arms_differ_in_gpu_mem_alone_and_run_in_turn(monkeypatch):
    monkeypatch.setattr(fleet, "platform", lambda: "rocm")
    flags = "--only=published --tp=2 --gpu-mem=0.85 --dram-gpu-mem=0.78 --dram=64GiB"
    model = Model("folder", "auto", 196_608, 253_952)
    setup = run.setup_for(options.parse(flags.split()), model, "published")
    hbm, dram = (set(setup.engine_args(arm)) for arm in ("engine", "lmcache"))
    assert hbm ^ dram == {"--gpu-memory-utilization=0.85", "--gpu-memory-utilization=0.78"}
    assert {"--attention-backend=TRITON_ATTN", "--tensor-parallel-size=2"} <= hbm
    assert not setup.fits_together(["engine", "lmcache"])


def test_events_are_timed_by_their_last_byte():
    chunks = [
        (1.0, b'data: {"choi'),
        (2.0, b'ces":[1]}\n\ndata: {}\r\n\r\n'),
        (3.0, b"data: [DONE]\n"),
    ]
    assert [(at, len(event.choices)) for at, event in split_events(chunks)] == [(2, 1), (2, 0)]


def test_gaps_start_with_the_wait_in_which_the_admissions_do():
    progress = [(0, 1), (1, 2), (3, 3), (7, 5), (17, 6)]
    running = [SimpleNamespace(progress=progress, max_tokens=100)]
    assert interference.token_gaps_ms(running, start=2, stop=4) == ([2000, 2000, 2000, 10_000], 3)


def test_a_slow_load_does_not_dilute_its_own_cost():
    def batch(case, gaps, window):
        extra = {"tokens_during_admissions": window}
        return Batch("kvcache", case, [Request("id", 0)], 1, 0, "1", extra=extra, gaps_ms=gaps)

    warm = batch("warm admissions", [50, 10, 10, 10, 10], 1)
    reloaded = batch("reloaded admissions", [20, 20, 10, 50, 10], 4)
    found = interference.findings(Section("interference", "thin", {}, batches=[warm, reloaded]))
    assert found.figures[0].estimate.value == pytest.approx(100 / 80)


@pytest.mark.parametrize(
    ("slowdown", "loads", "verdicts"), [(1.05, 1, ("met", "met")), (1.2, 32, ("missed", "missed"))]
)
def test_verdicts_follow_the_records_and_leave_out_failed_batches(slowdown, loads, verdicts):
    def batch(case, index, ttft, moved):
        error = "refused" if index == 0 else None
        request = Request("id", 0, prefill_ms=ttft, cached_tokens=128, error=error)
        return Batch("kvcache", case, [request], 1, 0, f"{index}", loaded_bytes=moved)

    section = Section("controlled", "thin", {"kv_bytes_per_token": 512})
    for index in range(7):
        section.batches.append(batch("warm in HBM", index, 100 + index, 0))
        section.batches.append(batch("only in DRAM", index, (100 + index) * slowdown, loads << 16))
    found = controlled.findings(section)
    (figure,) = found.figures
    assert (figure.estimate.value, figure.estimate.samples) == (pytest.approx(slowdown), 6)
    assert (figure.verdict, found.checks[1].verdict) == verdicts
