"""What a request asks for in its `kv_transfer_params`."""

import re
from typing import Any, NamedTuple

from kvcache_connector.log import warn_once
from kvcache_connector.settings import PHASES

_KEYS = ("kvcache_store", "kvcache_phase", "kvcache_report")
_KEY_CHARACTERS_SHOWN = 40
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
        for key in map(str, params):
            # It may be a misspelling of the one that keeps a prompt out of the cache.
            if key not in _KEYS and re.match(r"\s*kvcache", key, re.IGNORECASE):
                shown = key[:_KEY_CHARACTERS_SHOWN]
                warn_once(f"a request is not stored: its key {shown!r} is not one of {_KEYS}")
                store = False
        # So that a client written for LMCache keeps its prompts out of the cache.
        is_skipped = _SWITCHES.get(str(params.get("lmcache.skip_save")).lower(), False)
        if (phase := str(params.get("kvcache_phase", engine_phase)).lower()) not in PHASES:
            warn_once(f"kvcache_phase must be one of {', '.join(PHASES)}; another is ignored")
            phase = engine_phase
        return cls(bool(store) and not is_skipped, phase)


def is_prefilled_elsewhere(params: Any) -> bool:
    """Whether another connector, such as NIXL's, is to fetch the whole prompt from a prefiller."""
    return isinstance(params, dict) and bool(params.get("do_remote_prefill"))
