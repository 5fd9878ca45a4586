"""The command line."""

import argparse
import re
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benches.blowup import reference
from benches.blowup.target import ENGINE, KVCACHE, STARTABLE_ARMS, UNNAMED
from benches.common import arms, flags

MODULE = "benches.blowup"
EXPERIMENTS = (
    "components",
    "published",
    "controlled",
    "interference",
    "load",
    "replay",
    "overflow",
)
SPARE_TOKENS = 2048
"""The context that an engine gets beyond the longest prompt."""

_ENGINE_OPTIONS = (
    *("arms", "tp", "gpu_mem", "dram_gpu_mem", "pool_prompts", "dram", "past_dram"),
    *("hbm", "attention_backend", "vllm_args"),
)
_DEFAULT_EXPERIMENTS = ["published", "controlled", "interference", "overflow"]
_DEFAULTS: dict[str, Any] = {
    "only": _DEFAULT_EXPERIMENTS,
    "tokens": reference.NOMINAL_TOKENS,
    "rounds": 6,
    "warm_rounds": 12,
    "overflow": [0.5, 2, 4],
}
_QUICK = {"arms": [ENGINE, KVCACHE], "tokens": 16_000, "rounds": 3, "warm_rounds": 6}


@dataclass
class Options:
    model: str
    only: list[str]
    arms: list[str]
    urls: dict[str, str]
    tokens: int
    rounds: int
    warm_rounds: int
    overflow: list[float]
    overflow_passes: int
    past_dram: bool
    load_seconds: float | None
    tokenizer: str
    trace: Path | None
    trace_requests: int | None
    trace_speed: float
    tp: int
    gpu_mem: float | None
    dram_gpu_mem: float | None
    pool_prompts: int | None
    dram: int | None
    hbm: int | None
    attention_backend: str | None
    vllm_args: list[str]
    out: Path
    report: bool


def parse(arguments: Sequence[str]) -> Options:
    parser = _parser()
    given = vars(parser.parse_args(arguments))
    if given["trace"] is not None and given["only"] is None:
        given["only"] = ["replay"]
    named = given["urls"]
    urls = given["urls"] = dict(named)
    if len(urls) < len(named) or (len(urls) > 1 and UNNAMED in urls):
        parser.error("give each --url an arm of its own, as in --url engine=http://HOST:PORT")
    if urls:
        for name in _ENGINE_OPTIONS:
            if given[name] != parser.get_default(name):
                parser.error(f"--{name.replace('_', '-')} has no effect on a server given by --url")
        given |= {"arms": list(urls), "model": given["model"] or UNNAMED}
    if given["report"] and given["out"] is None:
        parser.error("--report needs --out")
    defaults = {"model": "thin", "arms": [], **_DEFAULTS, **(_QUICK if given.pop("quick") else {})}
    defaults["out"] = Path("results", time.strftime("blowup-%Y%m%d-%H%M%S"))
    options = Options(**given | {k: v for k, v in defaults.items() if given[k] is None})
    if ("replay" in options.only) != (options.trace is not None):
        parser.error("the replay experiment and --trace go together")
    if options.dram_gpu_mem is not None and set(options.only) - {"components", "published", "load"}:
        parser.error("--dram-gpu-mem is only for published and load: the others need equal gpu-mem")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {MODULE}",
        description="Measures prefill with KV in HBM, in DRAM or nowhere. See docs/blowup.md.",
    )
    add = parser.add_argument_group("what to run").add_argument
    add("--quick", action="store_true", help="engine and kvcache at 16,000 tokens")
    add(
        "--only",
        type=_names(EXPERIMENTS),
        help=f"from {','.join(EXPERIMENTS)} (default: {','.join(_DEFAULT_EXPERIMENTS)})",
    )
    add(
        "--arms",
        type=_names(STARTABLE_ARMS),
        help=f"from {','.join(STARTABLE_ARMS)} (default: all that this device can run)",
    )
    add(
        "--tokens",
        type=flags.number(int, 2_000, 4_000_000),
        help="the long prompt (default: 100000)",
    )
    add("--rounds", type=flags.number(int, 0, 1_000), help="of kvcache's cold bursts (default: 6)")
    add("--warm-rounds", type=_count, help="of the other cases (default: 12)")
    add("--overflow", type=_factors, help="working sets, in engine pools (default: 0.5,2,4)")
    add("--overflow-passes", type=_count, default=1, help="by an engine alone at 4x (default: 1)")
    add("--past-dram", action="store_true", help="add a working set larger than the DRAM pool")
    add("--load-seconds", type=flags.number(float, 0.1, 86_400), help="(default: as published)")
    add("--tokenizer", default=arms.MODEL, help="for components (default: %(default)s)")
    add("--trace", type=Path, metavar="FILE", help="replay a trace in Mooncake's format")
    add("--trace-requests", type=flags.number(int, 1, 10**9), metavar="N", help="only the first N")
    add("--trace-speed", type=flags.number(float, 1e-3, 1e9), default=1, help="2 halves every gap")

    add = parser.add_argument_group("engines").add_argument
    add("--model", help="thin (default), wide, a folder or a Hugging Face id; a label with --url")
    add(
        "--url",
        type=_url,
        action="append",
        default=[],
        dest="urls",
        metavar="[ARM=]URL",
        help="measure this server instead of starting one; may be repeated",
    )
    add("--tp", type=_count, default=1, help="tensor-parallel size")
    add("--gpu-mem", type=_share, help="vLLM's gpu-memory-utilization (default: 0.85)")
    add("--dram-gpu-mem", type=_share, help="the same for arms with a DRAM tier, if it differs")
    add("--pool-prompts", type=_count, help="CPU pool, in long prompts (default: 4; 2 in overflow)")
    add(
        "--dram", type=flags.size, metavar="SIZE", help="each DRAM tier (default: room for the run)"
    )
    add("--hbm", type=flags.size, metavar="SIZE", help="adds kvcache-hbm, with this HBM tier a GPU")
    add("--attention-backend", help="for every arm (default: CPU_ATTN, FLASH_ATTN, TRITON_ATTN)")
    add("--vllm-args", type=shlex.split, default=[], help="as in --vllm-args='--a --b 1'")

    add = parser.add_argument_group("results").add_argument
    add("--out", type=Path, metavar="FOLDER", help="resumed if it has results (default: a new one)")
    add("--report", action="store_true", help="run nothing, and report on --out again")
    return parser


def _names(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse_names(text: str) -> list[str]:
        names = [name.strip().lower() for name in text.split(",")]
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return [name for name in known if name in names]

    return parse_names


_count = flags.number(int, 1, 1_000)
_share = flags.number(float, 0.01, 1)


def _factors(text: str) -> list[float]:
    return sorted(
        {flags.number(float, 0.01, 64)(part.lower().rstrip("x ")) for part in text.split(",")}
    )


def _url(text: str) -> tuple[str, str]:
    if (match := re.fullmatch(r"(?:([\w-]+)=)?(https?://\S+)", text, re.IGNORECASE)) is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not http://HOST:PORT or ARM=http://HOST:PORT"
        )
    return (match[1] or UNNAMED).lower(), match[2]
