"""Runs one case, and checks that it filled and read the tiers that it is meant to."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benches.common.errors import BenchError
from benches.memory import traffic
from benches.memory.cases import Case
from benches.memory.container import Container, running
from harness.stores import Seaweed, Valkey

# A disk counts as full from here on, since its last slots may be in transit or too small.
_FULL = 0.8
# The traffic ends with this many loads in a row, so that all engines read at once.
_LAST_LOADS = 32
_WRITES_TIMEOUT_S = 300


class Peak(NamedTuple):
    """Both sizes leave out the pool."""

    allowed_bytes: int
    needed_bytes: int
    tiers: Mapping[str, Any]


def measure(case: Case, parent: Path) -> list[Peak]:
    """Returns the daemon's peak, and that of its successor if it has a disk."""
    pages = traffic.kv_pages(case.block_bytes, case.prompt_blocks, case.is_constant)
    prompts = range(case.offered_bytes // pages.nbytes)
    with tempfile.TemporaryDirectory(dir=parent) as name, _store(case, Path(name)) as remote:
        folder, values = Path(name), {**case.values, **remote}
        with running(values, folder) as daemon:
            _churn(daemon, pages, prompts)
            peaks = [_peak(daemon)]
        _check_use(peaks[0].tiers)
        if "disk" in values:
            with running({**values, **case.upgrade}, folder) as daemon:
                if not (found := daemon.status()["tiers"]["disk"]["blocks"]):
                    raise BenchError("the restarted daemon found no blocks on its disk")
                _churn(daemon, pages, range(prompts.stop, prompts.stop + found // len(pages) + 1))
                peaks.append(_peak(daemon))
        return peaks


def _churn(daemon: Container, pages: Any, prompts: range) -> None:
    def is_written() -> bool:
        return not any(tier.get("queued_blocks") for tier in daemon.status()["tiers"].values())

    traffic.serve(daemon.socket, pages, traffic.with_repeats(prompts))
    daemon.wait_until(is_written, "its writes", _WRITES_TIMEOUT_S)
    traffic.serve(daemon.socket, pages, prompts[:: -(-len(prompts) // _LAST_LOADS)])


def _peak(daemon: Container) -> Peak:
    tiers = daemon.status()["tiers"]
    pool = tiers["dram"]["capacity_bytes"]
    return Peak(daemon.limit_bytes - pool, daemon.peak_bytes - pool, tiers)


def _check_use(tiers: Mapping[str, Any]) -> None:
    # The room that was made for the last copies may be left unused, so evictions are the proof.
    if not tiers["dram"]["evicted_blocks"]:
        raise BenchError(f"the pool was never full: {tiers['dram']}")
    if (disk := tiers.get("disk")) and disk["used_bytes"] < _FULL * disk["capacity_bytes"]:
        raise BenchError(f"the disk was not full: {disk}")
    # The disk answers first, so a remote tier below it may never be read.
    lower = next((name for name in ("disk", "remote") if name in tiers), None)
    if lower and not tiers[lower]["loaded_bytes"]:
        raise BenchError(f"nothing was loaded from the {lower} tier: {tiers[lower]}")
    if "remote" in tiers and not tiers["remote"]["stored_bytes"]:
        raise BenchError("nothing was stored in the remote tier")


@contextlib.contextmanager
def _store(case: Case, folder: Path) -> Iterator[dict[str, Any]]:
    """Starts the case's remote store, and gives the chart's values for it."""
    if case.store == "valkey":
        limit = ["--maxmemory", "3gb", "--maxmemory-policy", "allkeys-lru"]
        with Valkey(folder / "valkey", limit) as valkey:
            yield {"remote": {"url": valkey.url}}
    elif case.store == "s3":
        with Seaweed(folder / "s3") as s3:
            keys = {"AWS_ACCESS_KEY_ID": s3.KEY, "AWS_SECRET_ACCESS_KEY": s3.SECRET}
            yield {
                "remote": {"url": s3.url.replace(f"{s3.KEY}:{s3.SECRET}@", "")},
                "daemon": {"env": [{"name": name, "value": key} for name, key in keys.items()]},
            }
            s3.kill()
    else:
        yield {}
