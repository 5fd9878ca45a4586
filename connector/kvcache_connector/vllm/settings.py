"""The settings in `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvcache_connector.client import settings

ROLES = ("both", "prefill", "decode")
"""The values of `phase`: what an engine does when prefill and decode are disaggregated."""


@dataclass(frozen=True)
class Settings(settings.Settings):
    hold_followers: bool = False
    phase: str = ROLES[0]
    prefill_wait_ms: int = 2000
    storage_medium: str = "auto"

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        """Raises ValueError, which stops vLLM."""
        given = settings.Given(values, "kv_connector_extra_config", cls)
        return cls(
            **given.common(),
            hold_followers=given.switch("hold_followers", cls.hold_followers),
            phase=given.choice("phase", ROLES),
            prefill_wait_ms=given.number("prefill_wait_ms", 600_000) or cls.prefill_wait_ms,
            storage_medium=given.choice("storage_medium", ("auto", "cpu", "storage")),
        )
