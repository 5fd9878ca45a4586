"""The settings that every engine's connector has, and the timeouts that are fixed."""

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


class Given:
    """A user's settings. A bad one raises ValueError, since that is better than ignoring it."""

    def __init__(self, values: Mapping[str, Any], where: str, kind: "type[Settings]") -> None:
        """`where` names the engine's option that holds them, and `kind` has a field for each."""
        self._values, self._where = values, f"kvcache: {where}"
        known = [field.name for field in fields(kind)]
        for name in values.keys() - known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise ValueError(f"{self._where} has the unknown setting {name!r}: {hint}")

    def common(self) -> dict[str, Any]:
        """The fields of `Settings`."""
        return {
            "socket": Path(self.text("socket") or _native.default_socket()).expanduser(),
            "lookup_timeout_ms": self.number("lookup_timeout_ms", 60_000) or DEFAULT_TIMEOUT_MS,
            "copy_threads": self.number("copy_threads", 256),
            "weights_id": self.text("weights_id"),
            "gpu_copies": self.choice("gpu_copies", ("auto", "dma", "kernel", "plain")),
        }

    def text(self, name: str) -> str | None:
        if (value := self._values.get(name)) is None:
            return None
        if not isinstance(value, str | os.PathLike) or not value:
            raise self._error(name, "a string that is not empty")
        return str(value)

    def choice(self, name: str, known: tuple[str, ...]) -> str:
        """The first of `known` is the default."""
        value = self._values.get(name)
        if (text := known[0] if value is None else str(value).lower()) not in known:
            raise self._error(name, f"one of {', '.join(known)}")
        return text

    def switch(self, name: str, default: bool) -> bool:
        if (value := self._values.get(name)) is None:
            return default
        if (text := str(value).lower()) not in ("true", "false"):
            raise self._error(name, "true or false")
        return text == "true"

    def number(self, name: str, most: int) -> int | None:
        if (value := self._values.get(name)) is None:
            return None
        # Parsing it as text accepts "4" and 4, but neither 4.5 nor true.
        with contextlib.suppress(ValueError):
            if 1 <= (number := int(str(value))) <= most:
                return number
        raise self._error(name, f"a whole number from 1 to {most}")

    def _error(self, name: str, wanted: str) -> ValueError:
        return ValueError(f"{self._where}: {name} must be {wanted}, not {self._values[name]!r}")


@dataclass(frozen=True)
class Settings:
    socket: Path
    lookup_timeout_ms: int
    copy_threads: int | None
    weights_id: str | None
    gpu_copies: str = "auto"

    def __str__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return ", ".join(
            f"{name} {'auto' if value is None else value}" for name, value in values.items()
        )
