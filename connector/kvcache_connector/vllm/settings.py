"""The settings in `kv_connector_extra_config`, and the timeouts that are fixed."""

import contextlib
import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kvcache_connector import _native

DEFAULT_TIMEOUT_MS = 70
FIRST_ATTACH_TIMEOUT_S = 1.0
ROLES = ("both", "prefill", "decode")
"""The values of `phase`: what an engine does when prefill and decode are disaggregated."""
_WHERE = "kvcache: kv_connector_extra_config"


@dataclass(frozen=True)
class Settings:
    socket: Path
    lookup_timeout_ms: int
    copy_threads: int | None
    weights_id: str | None
    hold_followers: bool = False
    gpu_copies: str = "auto"
    phase: str = ROLES[0]
    prefill_wait_ms: int = 2000
    storage_medium: str = "auto"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        """Raises ValueError, which stops vLLM. That is better than ignoring a misspelt setting."""
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise ValueError(f"{_WHERE} has the unknown setting {name!r}: {hint}")
        socket = _text(given, "socket") or _native.default_socket()
        return cls(
            socket=Path(socket).expanduser(),
            lookup_timeout_ms=_number(given, "lookup_timeout_ms", most=60_000)
            or DEFAULT_TIMEOUT_MS,
            copy_threads=_number(given, "copy_threads", most=256),
            weights_id=_text(given, "weights_id"),
            hold_followers=_switch(given, "hold_followers", default=cls.hold_followers),
            gpu_copies=_choice(given, "gpu_copies", ("auto", "dma", "kernel", "plain")),
            phase=_choice(given, "phase", ROLES),
            prefill_wait_ms=_number(given, "prefill_wait_ms", most=600_000) or cls.prefill_wait_ms,
            storage_medium=_choice(given, "storage_medium", ("auto", "cpu", "storage")),
        )

    def __str__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return ", ".join(
            f"{name} {'auto' if value is None else value}" for name, value in values.items()
        )


def _text(given: Mapping[str, Any], name: str) -> str | None:
    value = given.get(name)
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not value:
        raise ValueError(f"{_WHERE}: {name} must be a string that is not empty, not {value!r}")
    return str(value)


def _choice(given: Mapping[str, Any], name: str, known: tuple[str, ...]) -> str:
    """The first of `known` is the default."""
    value = given.get(name)
    if (text := known[0] if value is None else str(value).lower()) not in known:
        raise ValueError(f"{_WHERE}: {name} must be one of {', '.join(known)}, not {value!r}")
    return text


def _switch(given: Mapping[str, Any], name: str, default: bool) -> bool:
    value = given.get(name)
    if value is None:
        return default
    if (text := str(value).lower()) not in ("true", "false"):
        raise ValueError(f"{_WHERE}: {name} must be true or false, not {value!r}")
    return text == "true"


def _number(given: Mapping[str, Any], name: str, most: int) -> int | None:
    value = given.get(name)
    if value is None:
        return None
    # Parsing it as text accepts "4" and 4, but neither 4.5 nor true.
    with contextlib.suppress(ValueError):
        if 1 <= (number := int(str(value))) <= most:
            return number
    raise ValueError(f"{_WHERE}: {name} must be a whole number from 1 to {most}, not {value!r}")
