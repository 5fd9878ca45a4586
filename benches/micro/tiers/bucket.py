"""A prompt of 100,000 tokens on SeaweedFS: its requests, and its speed beside a plain download."""

import os
import subprocess
from pathlib import Path

from benches.common.errors import BenchError
from benches.common.sampling import Samples, alternate
from benches.micro.tiers.driver import Driver
from harness.daemon import Daemon
from harness.stores import Seaweed
from harness.tools import tool

BLOCKS, BLOCK_BYTES = 6250, 32 << 10
BYTES = BLOCKS * BLOCK_BYTES
TURNS = 50
DOWNLOADS = {f"curl, {count} objects": count for count in (4, 25)}
"""The baselines, and the number of objects that each downloads at once."""


def _daemon(folder: Path, s3: Seaweed) -> Daemon:
    return Daemon(folder / "s", f"{2 * BYTES}B", folder / "log", args=["--remote", s3.url])


def _write(folder: Path, s3: Seaweed, prompt: int, turns: int) -> int:
    """Returns the number of requests, those of the daemon's start included."""
    before = s3.requests()
    with _daemon(folder, s3) as daemon:
        driver = Driver(daemon, BLOCK_BYTES, BLOCKS)
        for turn in range(1, turns + 1):
            # An engine looks each prompt up before it computes and stores it.
            driver.look_up(chain := driver.chain(prompt, BLOCKS * turn // turns))
            driver.store(chain)
            daemon.wait_until(lambda: not driver.is_writing(), "writes", 600)
        if driver.tier("remote")["stored_bytes"] != BYTES:
            raise BenchError("not every block was written, once")
    return s3.requests() - before


def _read(folder: Path, s3: Seaweed, prompt: int, first_loaded: int) -> dict[str, float]:
    """A new daemon reads each time, so that it knows nothing of the packs."""
    before = s3.requests()
    with _daemon(folder, s3) as daemon:
        driver = Driver(daemon, BLOCK_BYTES, BLOCKS)
        seconds = driver.hit(driver.chain(prompt), first_loaded)
        if driver.tier("remote")["loaded_bytes"] != BYTES:
            raise BenchError("not every block came from the store, once")
    return {"rate": BYTES / seconds, "requests": s3.requests() - before}


def _curl(s3: Seaweed, *args: str) -> list[list[str]]:
    """Returns the bytes and the seconds of each transfer."""
    command = [str(tool("curl")), "--silent", "--fail", "--fail-early", "--noproxy", "*"]
    command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{s3.KEY}:{s3.SECRET}"]
    command += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    command += ["--parallel", "--parallel-immediate", "--no-progress-meter"]
    command += ["--write-out", "%{size_download} %{time_total}\n", *args]
    return [line.split() for line in subprocess.check_output(command, text=True).splitlines()]


def _download(s3: Seaweed, count: int) -> dict[str, float]:
    """The time is that of the slowest transfer, without curl's start. The bytes are discarded."""
    transfers = _curl(s3, "--output", os.devnull, f"{s3.endpoint}/blocks/{count}-[1-{count}]")
    if sum(int(size) for size, _ in transfers) != BYTES:
        raise BenchError("curl did not download every byte")
    return {"rate": BYTES / max(float(seconds) for _, seconds in transfers)}


def _upload(folder: Path, s3: Seaweed, name: str, size: int) -> None:
    (folder / "object").write_bytes(os.urandom(size))
    _curl(s3, "--upload-file", str(folder / "object"), f"{s3.endpoint}/blocks/{name}")


def speed(folder: Path, rounds: int) -> Samples:
    with Seaweed(folder / "s3") as s3:
        for count in DOWNLOADS.values():
            for index in range(1, count + 1):
                _upload(folder, s3, f"{count}-{index}", BYTES // count)
        _write(folder, s3, 1, 1)
        # Blocks become hits in order, so the last one's load ends when all are in the pool.
        own = {"into the pool": BLOCKS - 1, "into pages": 0}

        def measure(arm: str, _: int) -> dict[str, float]:
            return _read(folder, s3, 1, own[arm]) if arm in own else _download(s3, DOWNLOADS[arm])

        samples = alternate("SeaweedFS", [*DOWNLOADS, *own], rounds, measure)
        s3.kill()
    return samples


def requests(folder: Path, rounds: int) -> dict[str, list[float]]:
    """Each round has new prompts, since their keys decide where packs start."""
    counts: dict[str, list[float]] = {}
    with Seaweed(folder / "s3") as s3:
        # SeaweedFS takes longer over its first large write than a daemon waits.
        _upload(folder, s3, "first", 1 << 20)
        for prompt in range(2 * rounds):
            turns = TURNS if prompt % 2 else 1
            how = f"grown over {turns} turns" if prompt % 2 else "stored at once"
            counts.setdefault(f"write a prompt {how}", []).append(_write(folder, s3, prompt, turns))
            read = _read(folder, s3, prompt, 0)["requests"]
            counts.setdefault(f"read a prompt {how}", []).append(read)
        s3.kill()
    return counts
