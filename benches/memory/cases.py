"""The chart's values and the traffic of each measurement."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Case:
    values: Mapping[str, Any]
    block_bytes: int
    prompt_blocks: int
    offered_bytes: int
    store: Literal["valkey", "s3"] | None = None
    is_constant: bool = False
    """Whether the blocks compress as far as any can."""
    upgrade: Mapping[str, Any] = field(default_factory=dict)
    """A daemon with a disk is restarted on it with these values changed, and fills it again."""


# Uploads take an eighth of the pool, so this one lets them reach their limit.
_POOL = {"dram": "2GiB"}
_FOLDER = {"remote": {"volume": {"emptyDir": {}}, "size": "4GiB"}}
_COMPRESS = {"compression": "on"}
_DISK = {"dram": "1GiB", "disk": {"size": "2GiB"}}
# An index's size depends only on the number of blocks, so tiny ones stand in for a large tier.
# They are written through the page cache, since direct I/O would take minutes.
_INDEX = {"dram": "64MiB", "daemon": {"args": ["--disk-io=buffered"]}}

CASES = {
    "dram": Case({"dram": "4GiB"}, 2 * MIB, 64, 16 * GIB),
    "dram-small-blocks": Case({"dram": "4GiB"}, 32 * KIB, 64, 32 * GIB),
    # This has as many blocks, and as much memory for them, as a 32 GiB pool of 32 KiB blocks.
    "dram-index": Case({"dram": "256MiB", "extraMemory": "508MiB"}, 256, 512, 2 * GIB),
    "disk": Case(_DISK | _COMPRESS, 2 * MIB, 64, 4 * GIB),
    # The blocks are far smaller than the values say, so the index fills before the disk does.
    "disk-index": Case(_INDEX | {"disk": {"size": "128GiB"}}, 4 * KIB, 512, 5 * GIB),
    # The restart finds a disk tier that is much larger than the new limit allows for.
    "disk-index-compressed": Case(
        _INDEX | _COMPRESS | {"disk": {"size": "2GiB", "blockSize": "8KiB"}},
        8 * KIB,
        512,
        5 * GIB,
        is_constant=True,
        upgrade={"disk": {"size": "256MiB"}},
    ),
    "valkey": Case(_POOL | _COMPRESS, 2 * MIB, 64, 5 * GIB, "valkey"),
    "valkey-small-blocks": Case(_POOL, 32 * KIB, 512, 5 * GIB, "valkey"),
    # A hybrid model's recurrent state makes blocks as large as this.
    "valkey-huge-blocks": Case(_POOL, 64 * MIB, 4, 5 * GIB, "valkey"),
    "s3": Case(_POOL, 9 * MIB, 16, 4 * GIB, "s3"),
    "s3-small-blocks": Case({"dram": "512MiB"} | _COMPRESS, 32 * KIB, 512, GIB, "s3"),
    "folder": Case(_POOL | _FOLDER, 9 * MIB, 32, 12 * GIB),
    "folder-small-blocks": Case(_POOL | _FOLDER, 32 * KIB, 512, 5 * GIB),
    "folder-huge-blocks": Case(_POOL | _FOLDER, 64 * MIB, 4, 8 * GIB),
    "all-tiers": Case(_DISK | _POOL | _FOLDER | _COMPRESS, 256 * KIB, 256, 4 * GIB),
}
