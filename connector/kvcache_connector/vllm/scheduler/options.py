"""The options that a request gives in its `kv_transfer_params`."""

import re
from typing import Any, NamedTuple

from kvcache_connector import _native
from kvcache_connector.client.log import warn_once
from kvcache_connector.vllm.settings import ROLES

_KEYS = ("kvcache_store", "kvcache_phase", "kvcache_report", "kvcache_retain")
_KEY_CHARACTERS_SHOWN = 40
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


class RequestOptions(NamedTuple):
    store: bool = True
    role: str = ROLES[0]
    """Its `kvcache_phase`, or else the engine's `phase` setting."""
    retain_s: float | None = None
    """How soon its context will come back. Zero says that it is finished."""
    is_prefilled_elsewhere: bool = False
    """As `awaits_other_connector` gave it at the request's arrival."""

    @classmethod
    def parse(cls, params: Any, engine_role: str, has_other_connectors: bool) -> "RequestOptions":
        """A bad value only causes a warning. It is the client's data, so it is never logged."""
        if not isinstance(params, dict):
            return cls(role=engine_role)
        store = _SWITCHES.get(str(params.get("kvcache_store", True)).lower())
        if store is None:
            warn_once("kvcache_store must be true or false; a request with another is not stored")
        for key in map(str, params):
            # An unknown key may be a misspelt `kvcache_store`, meant to keep the prompt private.
            if key not in _KEYS and re.match(r"\s*kvcache", key, re.IGNORECASE):
                shown = key[:_KEY_CHARACTERS_SHOWN]
                warn_once(f"a request is not stored: its key {shown!r} is not one of {_KEYS}")
                store = False
        # A client that was written for LMCache can still keep its prompts out of the cache.
        is_skipped = _SWITCHES.get(str(params.get("lmcache.skip_save")).lower(), False)
        if (role := str(params.get("kvcache_phase", engine_role)).lower()) not in ROLES:
            warn_once(f"kvcache_phase must be one of {', '.join(ROLES)}; another is ignored")
            role = engine_role
        is_fetched = has_other_connectors and awaits_other_connector(params)
        retain_s = _seconds(params.get("kvcache_retain"))
        return cls(bool(store) and not is_skipped, role, retain_s, is_fetched)


def awaits_other_connector(params: Any) -> bool:
    """Whether one such as NIXL's has yet to try to fetch the whole prompt from a prefiller."""
    return isinstance(params, dict) and bool(params.get("do_remote_prefill"))


def _seconds(value: Any) -> float | None:
    if value is None:
        return None
    try:
        return _native.parse_duration(str(value))
    except ValueError:
        warn_once('kvcache_retain must be a time such as "10m" or "0s"; another is ignored')
        return None
