"""Identifies weights in a bucket by the store's listing, since reading them again takes long."""

import contextlib
import hashlib
import json
import math
from pathlib import Path
from typing import NamedTuple

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.vllm.identity import listings

_WEIGHTS = ".safetensors"
_COMPANIONS = (".json", ".py")
_CLOCK_ERROR_S = 10


class BucketModel(NamedTuple):
    url: str
    pulled: Path
    """The folder into which vLLM has copied the config and the code."""
    is_sharded: bool
    """The loader of sharded weights also looks in subfolders."""

    def digest(self, started_ns: int, memo_folder: Path) -> str:
        """Raises NotCacheable unless the listing held all the time since `started_ns`."""
        companions = self._hash_companions()
        listed = listings.list_folder(self.url, recursive=self.is_sharded)
        entries = sorted(e for e in listed if e.location.endswith((_WEIGHTS, *_COMPANIONS)))
        if not any(entry.location.endswith(_WEIGHTS) for entry in entries):
            raise NotCacheable(f"there are no weight files in {self.url!r}")
        # The location counts, since two objects with equal ETags may differ in content.
        listing = _hash([(entry.location, entry.size, entry.version) for entry in entries])
        by_times_s = max(entry.visible_by_s for entry in entries)
        unchanged_since_s = min(by_times_s, _first_seen_s(memo_folder / f"listing-{listing}"))
        if unchanged_since_s + _CLOCK_ERROR_S >= started_ns / 1e9:
            raise NotCacheable(
                f"the objects in {self.url!r} are so new that they may have changed since vLLM"
                " started, which a restart with the same VLLM_CACHE_ROOT rules out"
            )
        return _hash([listing, companions])

    def _hash_companions(self) -> dict[str, str]:
        """vLLM reads these copies, which can be older than the objects or outlast them."""
        try:
            paths = [path for path in self.pulled.iterdir() if path.suffix in _COMPANIONS]
            return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
        except OSError as error:
            raise NotCacheable(f"cannot read the model's files: {error}") from error


def _first_seen_s(memo: Path) -> float:
    """When an engine first saw this listing. No upload that it shows can have ended later."""
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.touch(exist_ok=False)
    with contextlib.suppress(OSError):
        return memo.stat().st_ctime
    return math.inf


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
