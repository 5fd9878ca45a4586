"""What an arm adds to a plain vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.process import Process

POOL_GIB = 2
"""Every cache gets the same amount of DRAM."""


@dataclass(frozen=True)
class Backend:
    """A running cache server, and the settings that attach an engine to it."""

    server: Process | None = None
    connector: dict[str, Any] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
