"""What compression saves on a real model's KV, and what each mode does to reloads."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from benches.common.errors import BenchError
from benches.common.sampling import Samples, alternate
from benches.micro.tiers import real_kv
from benches.micro.tiers.driver import Driver
from harness.daemon import Daemon
from harness.stores import Valkey

RELOADED_BYTES = 256 << 20


@functools.cache
def _kv() -> Any:
    return real_kv.compute()


@contextlib.contextmanager
def _holding(
    folder: Path, tier: str, pages: Any, mode: str | None, env: Mapping[str, str] | None = None
) -> Iterator[Driver]:
    """A daemon with a lower tier of its own, to which it has written the pages."""
    folder.mkdir()
    size, args = f"{2 * pages.numel()}B", [f"--compression={mode}"] if mode else []
    with contextlib.ExitStack() as stack:
        if tier == "disk":
            args += [f"--disk={folder / 'disk'}", f"--disk-size={size}"]
        else:
            args += [f"--remote={stack.enter_context(Valkey(folder)).url}"]
        daemon = stack.enter_context(Daemon(folder / "s", size, folder / "log", args=args, env=env))
        driver = Driver(daemon, pages.shape[1], len(pages), pages)
        driver.store(driver.chain(1))
        driver.wait_for_writes(tier)
        yield driver


def ratios(folder: Path, tier: str) -> dict[str, float]:
    """The ratio that the daemon reports with compression on, for each form of the KV."""
    kv, found = _kv(), {}
    forms = {
        "bf16": kv.view(torch.uint8),
        "bf16 in blocks of 32 KiB": real_kv.pages(kv, 32 << 10, kv.nbytes // (32 << 10)),
        "cast to fp16": kv.to(torch.float16).view(torch.uint8),
        "cast to FP8": kv.to(torch.float8_e4m3fn).view(torch.uint8),
    }
    for number, (form, expected) in enumerate(forms.items()):
        pages = expected.clone()
        with _holding(folder / str(number), tier, pages, "on") as driver:
            pages.zero_()
            driver.reload(driver.chain(1), tier)
            if not torch.equal(pages, expected):
                raise BenchError(f"{form}: the {tier} tier gave back other bytes")
            found[form] = driver.tier(tier)["compression_ratio"]
    return found


def reloads(
    folder: Path, tier: str, block_bytes: int, rounds: int, baseline: Path | None
) -> tuple[Samples, dict[str, float]]:
    """Returns each arm's speeds, the baseline's first, and the ratio at which it stored."""
    pages = real_kv.pages(_kv(), block_bytes, RELOADED_BYTES // block_bytes)
    arms: dict[str, tuple[str | None, dict[str, str] | None]] = {
        "baseline": (None, {"PYTHONPATH": str(baseline.resolve())}) if baseline else ("off", None),
        "default": (None, None),
        "on": ("on", None),
    }
    with contextlib.ExitStack() as stack:
        drivers = {
            arm: stack.enter_context(_holding(folder / arm, tier, pages, *settings))
            for arm, settings in arms.items()
        }

        def measure(arm: str, _: int) -> dict[str, float]:
            return {"rate": drivers[arm].reload(drivers[arm].chain(1), tier)}

        samples = alternate(f"{tier}, {block_bytes} bytes", list(arms), rounds, measure)
        stored = {arm: own.tier(tier).get("compression_ratio", 1.0) for arm, own in drivers.items()}
    return samples, stored
