"""Hashes an engine's settings for its namespaces, and lists them by name for the daemon."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

# These say where a model's config came from, which does not change KV.
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")
# These are the daemon's limits.
_SETTINGS_MAX = 256
_BYTES_MAX = 64


def digest(value: Any) -> bytes:
    """It is the same in every process, whatever Python's hash seed."""
    return hashlib.sha256(json.dumps(_canonical(value), sort_keys=True).encode()).digest()


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    # An array's repr leaves out its middle, so it is listed in full. Any other repr is safe: one
    # that holds an address can only cause misses.
    return _canonical(value.tolist()) if hasattr(value, "tolist") else repr(value)


def without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(k): without_provenance(v) for k, v in value.items() if k not in _PROVENANCE}


def summarize(settings: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """As many of the settings as the daemon takes, so that it can say how two engines differ."""
    short = ((name, value) for name, value in settings if len(name.encode()) <= _BYTES_MAX)
    return {name: _text(value) for name, value in itertools.islice(short, _SETTINGS_MAX)}


def _text(value: Any) -> str:
    """A collection is given as a hash, since a loader's can hold credentials."""
    text = ascii(str(value))[1:-1]
    is_shown = len(text) <= _BYTES_MAX and not isinstance(value, Mapping | list | tuple | set)
    return text if is_shown else f"hash {digest(value).hex()[:12]}"
