import os
from pathlib import Path

import pytest

from benches.common.errors import BenchError
from benches.memory.cases import GIB, MIB, Case
from benches.memory.measure import measure

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can create a memory cgroup")

TMPFS = Path("/dev/shm")


def disk_in_memory(volume):
    return Case({"dram": "64MiB", "disk": {"size": "512MiB", "volume": volume}}, MIB, 8, GIB)


def test_a_tmpfs_that_the_chart_knows_of_fits_the_limit_and_shows_in_the_peak():
    peak, _ = measure(disk_in_memory({"emptyDir": {"medium": "Memory"}}), TMPFS)
    assert 500 * MIB < peak.needed_bytes < peak.allowed_bytes


def test_the_benchmark_fails_if_the_daemon_is_killed():
    with pytest.raises(BenchError, match="killed at its limit"):
        measure(disk_in_memory({"emptyDir": {}}), TMPFS)
