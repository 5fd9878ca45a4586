"""The published experiment: MiniMax-M2.5 FP8 on 2 x MI300X, vLLM 0.19.0, LMCache.

From github.com/andyluo7/cpu-gpu-codesign-agentic-inference, commit 5fac1f0 (May 2026).
"""

from typing import NamedTuple

NOMINAL_TOKENS = 100_000
OUTPUT_TOKENS = 64
WARM_UP_OUTPUT_TOKENS = 16
HBM_WARM_UPS = 3
DRAM_WARM_UPS = 5


class Published(NamedTuple):
    """One arm of one scenario. Times are means in ms."""

    batches: int
    http: int
    prefill: int
    decode: int
    total: int


class Scenario(NamedTuple):
    name: str
    concurrency: int
    tokens: int
    hbm: Published | None
    dram: Published | None
    """None where that arm skipped the scenario."""


_P = Published
SCENARIOS = (
    Scenario("single_1k", 1, 1_990, _P(5, 7, 41, 1_780, 1_828), _P(5, 7, 44, 2_653, 2_704)),
    Scenario("single_8k", 1, 5_990, _P(5, 15, 124, 3_142, 3_282), _P(3, 15, 178, 3_376, 3_569)),
    Scenario("single_32k", 1, 19_704, _P(3, 47, 682, 7_736, 8_465), None),
    Scenario("single_100k", 1, 58_560, _P(3, 131, 3_555, 20_792, 24_479), None),
    Scenario("conc4_8k", 4, 5_990, _P(5, 53, 137, 3_101, 3_291), _P(3, 50, 121, 3_455, 3_627)),
    Scenario(
        "conc16_32k", 16, 19_704, _P(3, 555, 498, 7_832, 8_885), _P(3, 515, 1_655, 8_063, 10_233)
    ),
    Scenario(
        "conc32_32k", 32, 19_704, _P(3, 1_130, 636, 7_873, 9_639), _P(3, 1_135, 722, 8_386, 10_243)
    ),
    Scenario(
        "conc32_100k",
        32,
        58_560,
        _P(2, 3_885, 2_479, 19_591, 25_957),
        _P(2, 3_937, 28_537, 20_769, 53_244),
    ),
)


class Load(NamedTuple):
    name: str
    concurrency: int
    tokens: int
    seconds: int
    requests: int
    mean_s: float
    mean_ttft_s: float
    requests_per_s: float


LOADS = (
    Load("conc1_1k", 1, 1_000, 20, 1, 94.2, 92.6, 0.05),
    Load("conc4_8k", 4, 8_000, 30, 36, 3.6, 0.2, 1.2),
    Load("conc16_32k", 16, 32_000, 40, 64, 10.5, 1.7, 1.6),
    Load("conc32_32k", 32, 32_000, 40, 128, 10.9, 2.0, 3.2),
    Load("conc32_100k", 32, 100_000, 40, 32, 74.6, 51.8, 0.8),
)

COMPONENTS_MS = {
    "tokenizer encode, 100,000 tokens": 220,
    "tokenizer decode, 100,000 tokens": 26,
    "incremental decode of 128, after 1,000 tokens": 0.27,
    "JSON of a text prompt, 1,000 tokens": 0.05,
    "JSON of a text prompt, 100,000 tokens": 0.82,
    "SSE parsing, one chunk": 0.0019,
    "SHA-256 of the text, 1,000 tokens": 0.007,
    "SHA-256 of the text, 100,000 tokens": 0.62,
}


def scaled(tokens: int, longest: int) -> int:
    """A published length, for a run whose "100k" is `longest` tokens."""
    return max(1, round(tokens * longest / NOMINAL_TOKENS))
