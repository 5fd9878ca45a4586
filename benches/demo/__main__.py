"""`make demo`: one long prompt, cold, from vLLM's cache, pushed out of it, and after a restart."""

import contextlib
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benches.common import arms, host, report
from benches.common.errors import BenchError
from benches.demo import document
from harness.daemon import Daemon
from harness.engine import Completion, Engine, EngineError
from harness.process import ProcessError, installed_program

_PAGE_TOKENS = 128
_ANSWER_TOKENS = 20


@dataclass(frozen=True)
class Model:
    name: str
    context_tokens: int
    document_days: int


_CHAT_MODEL = Model(arms.MODEL, context_tokens=5120, document_days=180)
# This model is for a hub mirror that lacks the first one. It cannot answer questions, but its KV
# reloads in the same way.
_SPARE_MODEL = Model("distilbert/distilgpt2", context_tokens=1024, document_days=45)


@dataclass(frozen=True)
class Answer:
    situation: str
    completion: Completion
    reloaded_tokens: int
    reloaded_bytes: int


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="kvcache-demo-"))
    try:
        answers = _run(folder)
        print(_describe(answers))
        _check(answers)
        print(_savings(answers))
    except (BenchError, EngineError, ProcessError) as error:
        sys.exit(f"demo: {error}\nThe logs are in {folder}")
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        sys.exit("\ndemo: interrupted")
    shutil.rmtree(folder)


def _run(folder: Path) -> list[Answer]:
    model = _fetch_model()
    prompt = document.prompt(model.document_days, seed=1)
    with Daemon(folder / "kvcache.sock", "1GiB", folder / "kvcache.log") as daemon:
        with _start_engine("Starting vLLM", model, daemon, folder / "vllm-1.log") as engine:
            answers = [
                _ask(where, prompt, engine, daemon) for where in ("cold", "in vLLM's own cache")
            ]
            with _step("Pushing it out with other prompts"):
                for seed in (2, 3):
                    engine.complete(document.prompt(model.document_days * 2 // 3, seed), 1)
            answers.append(_ask("pushed out of vLLM", prompt, engine, daemon))
        with _start_engine("Restarting vLLM", model, daemon, folder / "vllm-2.log") as engine:
            answers.append(_ask("after a restart", prompt, engine, daemon))
    return answers


def _fetch_model() -> Model:
    try:
        with _step(f"Fetching {_CHAT_MODEL.name}"):
            arms.download_model(_CHAT_MODEL.name)
        return _CHAT_MODEL
    except BenchError as error:
        print(f"demo: {error}", file=sys.stderr)
    with _step(f"Fetching {_SPARE_MODEL.name} instead, whose answer will make no sense"):
        arms.download_model(_SPARE_MODEL.name)
    return _SPARE_MODEL


@contextlib.contextmanager
def _start_engine(title: str, model: Model, daemon: Daemon, log: Path) -> Iterator[Engine]:
    run = [str(installed_program("kvcache")), "run", "--socket", str(daemon.socket), "--"]
    # vLLM's own cache has room for one long prompt, so two others push it out.
    args = [
        *("--dtype", host.fastest_dtype(), "--max-model-len", str(model.context_tokens)),
        *("--num-gpu-blocks-override", str(model.context_tokens // _PAGE_TOKENS + 1)),
        *("--kv-cache-memory-bytes", str(256 << 20)),
    ]
    with contextlib.ExitStack() as stack:
        with _step(f"{title} (about a minute)"):
            engine = stack.enter_context(Engine(model.name, log, args=args, prefix=run))
            engine.complete("A new engine's first request is slow.", 4)
        yield engine


def _ask(situation: str, prompt: str, engine: Engine, daemon: Daemon) -> Answer:
    def reloaded() -> tuple[int, int]:
        tokens = engine.metric("vllm:prompt_tokens_by_source", source="external_kv_transfer")
        return int(tokens), daemon.status()["loaded_bytes"]

    with _step(f"Asking about the document: {situation}"):
        before = reloaded()
        completion = engine.complete(prompt, _ANSWER_TOKENS)
        after = reloaded()
    return Answer(situation, completion, after[0] - before[0], after[1] - before[1])


def _describe(answers: list[Answer]) -> str:
    cold, hardware = answers[0].completion, host.hardware()
    rows = [("The prompt is", "First token", "Tokens reloaded", "Bytes reloaded", "Answer")]
    for answer in answers:
        same = answer.completion.token_ids == cold.token_ids
        verdict = "matches" if same else f"differs: {answer.completion.text!r}"
        rows.append(
            (
                answer.situation,
                f"{answer.completion.ttft * 1e3:,.0f} ms",
                f"{answer.reloaded_tokens:,}",
                f"{answer.reloaded_bytes:,}",
                "" if answer is answers[0] else verdict,
            )
        )
    return (
        f"\nAsked about a {cold.prompt_tokens:,}-token document: {document.QUESTION}\n"
        f"Answer: {cold.text.strip()!r}\n\n{report.columns(rows)}\n\n"
        f"Measured once each, on {hardware['cores']} cores of {hardware['cpu']}, "
        f"in {host.fastest_dtype()}."
    )


def _savings(answers: list[Answer]) -> str:
    cold, _, pushed_out, restarted = answers
    computed, reloaded = cold.completion.ttft, pushed_out.completion.ttft
    return (
        f"\nOnce vLLM had lost this prompt, kvcache saved it from computing "
        f"{pushed_out.reloaded_tokens:,} of its {cold.completion.prompt_tokens:,} tokens again.\n"
        f"The first token took {reloaded:.2f} s instead of {computed:.2f} s, "
        f"and {restarted.completion.ttft:.2f} s after a restart of vLLM."
    )


def _check(answers: list[Answer]) -> None:
    # Reloads are compared with the hit in vLLM's own cache. That splits the computation as a reload
    # does, and so has the same rounding errors.
    _, local, *reloads = answers
    for answer in reloads:
        if not 0 < answer.reloaded_tokens == local.completion.cached_tokens:
            raise BenchError(f"{answer.situation}, the prompt was not reloaded in full")
        if answer.completion.token_ids != local.completion.token_ids:
            raise BenchError(f"{answer.situation}, the answer differs from vLLM's own cache's")


@contextlib.contextmanager
def _step(title: str) -> Iterator[None]:
    """Shows `title`, with a running clock on a terminal."""
    started, done = time.monotonic(), threading.Event()

    def show(end: str) -> None:
        print(f"\r{title} ... {time.monotonic() - started:.0f} s", end=end, file=sys.stderr)

    def tick() -> None:
        while not done.wait(0.5):
            show(end="")

    if sys.stderr.isatty():
        threading.Thread(target=tick, daemon=True).start()
    else:
        print(f"{title} ...", file=sys.stderr)
    try:
        yield
    finally:
        done.set()
        if sys.stderr.isatty():
            show(end="\n")


if __name__ == "__main__":
    main()
