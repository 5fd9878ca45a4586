"""Reaches the parts of vLLM that its connector interface leaves out.

vLLM tells a connector nothing of cache resets or weight updates, and passes on the handshake of
only one connector. So the connector finds the engine's core, and wraps a few of its methods.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.wrappers import callers


@contextlib.contextmanager
def refusing_changed_internals() -> Iterator[None]:
    """Turns a missing piece of vLLM into NotCacheable. Use it around code that runs at start."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise NotCacheable(f"this vLLM lacks something that kvcache needs: {error}") from error


def find() -> Any:
    """The `EngineCore` that is calling this connector."""
    for frame in callers():
        owner = frame.f_locals.get("self")
        if hasattr(owner, "scheduler") and hasattr(owner, "model_executor"):
            return owner
    raise NotCacheable("this vLLM does not start its connector from its engine core")


def is_asked_by_multi_connector() -> bool:
    """A class method cannot tell from its config, which names only this connector."""
    return any(f.f_globals.get("__name__", "").endswith(".multi_connector") for f in callers())
