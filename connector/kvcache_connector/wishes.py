"""What a request asks for in its `kv_transfer_params`."""

from typing import Any, NamedTuple

from kvcache_connector.log import warn_once
from kvcache_connector.settings import PHASES

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


class Wishes(NamedTuple):
    store: bool = True
    phase: str = PHASES[0]

    @classmethod
    def of(cls, params: Any, engine_phase: str) -> "Wishes":
        """A bad value must not stop the engine, and no warning repeats it."""
        if not isinstance(params, dict):
            return cls(phase=engine_phase)
        store = _SWITCHES.get(str(params.get("kvcache_store", True)).lower())
        if store is None:
            warn_once("kvcache_store must be true or false; a request with another is not stored")
        # So that a client written for LMCache keeps its prompts out of the cache.
        is_skipped = _SWITCHES.get(str(params.get("lmcache.skip_save")).lower(), False)
        if (phase := str(params.get("kvcache_phase", engine_phase)).lower()) not in PHASES:
            warn_once(f"kvcache_phase must be one of {', '.join(PHASES)}; another is ignored")
            phase = engine_phase
        return cls(bool(store) and not is_skipped, phase)
