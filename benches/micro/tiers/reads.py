"""Reads from each lower tier, against the usual tool for measuring its store."""

import contextlib
import csv
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from benches.common.errors import BenchError
from benches.common.sampling import Samples, alternate
from benches.micro.tiers.driver import Driver
from harness.daemon import Daemon
from harness.stores import Valkey
from harness.tools import tool

QUEUE_DEPTH = 32
CONNECTIONS = 8
DISK_BYTES = 1 << 30
VALKEY_BYTES = 512 << 20

Arms = dict[str, Callable[[], float]]
"""Each arm reads all the data once, and returns its speed in bytes a second."""


def _own_arms(driver: Driver, tier: str) -> Arms:
    chain = driver.chain(1)
    driver.store(chain)
    driver.wait_for_writes(tier)
    # Blocks become hits in order, so the last one's load ends when all are in the pool.
    return {
        "into the pool": lambda: driver.reload(chain, tier, driver.blocks - 1),
        "into pages": lambda: driver.reload(chain, tier),
    }


def _run(title: str, arms: Arms, rounds: int) -> Samples:
    return alternate(title, list(arms), rounds, lambda arm, _: {"rate": arms[arm]()})


def disk(folder: Path, block_bytes: int, rounds: int, foyer: Path | None) -> Samples:
    fio = [str(tool("fio")), "--name=read", f"--filename={folder / 'fio'}", f"--size={DISK_BYTES}"]
    fio += [f"--bs={block_bytes}", f"--iodepth={QUEUE_DEPTH}", "--direct=1", "--ioengine=io_uring"]

    def run_fio(mode: str = "read") -> float:
        # fio's buffers get huge pages, as the pool does. On small pages fio is much slower.
        env = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        output = subprocess.check_output([*fio, f"--rw={mode}", "--output-format=json"], env=env)
        return float(json.loads(output)["jobs"][0][mode]["bw_bytes"])

    args = ["--disk", str(folder / "disk"), f"--disk-size={2 * DISK_BYTES}B"]
    with (
        Daemon(folder / "s", f"{2 * DISK_BYTES}B", folder / "log", args=args) as daemon,
        contextlib.ExitStack() as stack,
    ):
        run_fio("write")
        arms = {"fio": run_fio} | _own_arms(
            Driver(daemon, block_bytes, DISK_BYTES // block_bytes), "disk"
        )
        for engine in ("uring", "psync") if foyer else ():
            place = folder / f"foyer-{engine}"
            numbers = (block_bytes, DISK_BYTES // block_bytes, QUEUE_DEPTH)
            arms[f"foyer, {engine}"] = stack.enter_context(_foyer(foyer, place, *numbers, engine))
        return _run(f"disk, {block_bytes >> 10} KiB", arms, rounds)


@contextlib.contextmanager
def _foyer(*command: object) -> Iterator[Callable[[], float]]:
    pipe = subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True) as child:

        def ask(line: str = "\n") -> str:
            print(line, end="", file=child.stdin, flush=True)
            if not (child.stdout and (answer := child.stdout.readline())):
                raise BenchError("foyer's benchmark has stopped")
            return str(answer)

        ask("")
        yield lambda: float(ask())


def valkey(folder: Path, block_bytes: int, rounds: int) -> Samples:
    blocks = VALKEY_BYTES // block_bytes
    with Valkey(folder) as server:
        command = [str(tool("valkey-benchmark", "valkey-server")), "-h", "127.0.0.1", "--csv"]
        command += ["-p", str(server.port), "-c", str(CONNECTIONS), "-d", str(block_bytes)]
        # The tool reads each key once, as the other arms do.
        command += ["-n", str(blocks), "-r", str(blocks), "--sequential"]

        def run_benchmark(verb: str = "get") -> float:
            output = subprocess.check_output([*command, "-t", verb], text=True)
            return float(next(csv.DictReader(output.splitlines()))["rps"]) * block_bytes

        run_benchmark("set")
        args = ["--remote", server.url, f"--remote-connections={CONNECTIONS}"]
        with Daemon(folder / "s", f"{2 * VALKEY_BYTES}B", folder / "log", args=args) as daemon:
            arms = {"valkey-benchmark": run_benchmark}
            own = _own_arms(Driver(daemon, block_bytes, blocks), "remote")
            return _run(f"Valkey, {block_bytes >> 10} KiB", {**arms, **own}, rounds)
