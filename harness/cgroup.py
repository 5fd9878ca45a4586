"""A memory cgroup with a limit and no swap, as a kubelet gives a container. It needs root."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class MemoryCgroup:
    folder: Path
    is_v2: bool

    def command(self, *words: str | Path) -> list[str | Path]:
        """Wraps a command so that it runs in this cgroup from its start."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self.folder / "cgroup.procs", *words]

    def needed_bytes(self) -> int:
        """All that is charged, including the kernel's memory, but for the cache of files.

        That cache grows up to the limit, and the kernel drops it before it kills anything.
        """
        usage = self.folder / ("memory.current" if self.is_v2 else "memory.usage_in_bytes")
        # The cache may grow or be dropped between two reads, so it is read on both sides.
        before, charged = self._file_cache_bytes(), int(usage.read_text())
        return charged - max(before, self._file_cache_bytes())

    def kills(self) -> int:
        """How many processes the kernel has killed to keep to the limit."""
        return self._counters("memory.events" if self.is_v2 else "memory.oom_control")["oom_kill"]

    def _file_cache_bytes(self) -> int:
        counters = self._counters("memory.stat")
        return counters["active_file"] + counters["inactive_file"]

    def _counters(self, name: str) -> dict[str, int]:
        lines = (self.folder / name).read_text().splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}


@contextlib.contextmanager
def memory_cgroup(limit_bytes: int) -> Iterator[MemoryCgroup]:
    is_v2 = (_MOUNT / "cgroup.controllers").exists()
    if is_v2:
        # Under v2, a cgroup that has processes cannot limit its children, unless it is the root.
        parent, settings = _MOUNT, {"memory.max": limit_bytes, "memory.swap.max": 0}
    else:
        own = Path("/proc/self/cgroup").read_text().partition(":memory:/")[2].partition("\n")[0]
        parent = _MOUNT / "memory" / own
        settings = {"memory.limit_in_bytes": limit_bytes, "memory.swappiness": 0}
    folder = Path(tempfile.mkdtemp(prefix="kvcache-", dir=parent))
    try:
        for name, value in settings.items():
            (folder / name).write_text(str(value))
        yield MemoryCgroup(folder, is_v2)
    finally:
        folder.rmdir()
