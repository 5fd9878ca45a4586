"""Reaches the parts of vLLM that its connector interface leaves out.

vLLM tells a connector nothing of cache resets or weight updates, and passes on the handshake of
only one connector. So the connector finds the engine's core, and wraps a few of its methods.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from kvcache_connector.client.errors import NotCacheable


@contextlib.contextmanager
def refusing_changed_internals() -> Iterator[None]:
    """Turns a missing piece of vLLM into NotCacheable. Use it around code that runs at start."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise NotCacheable(f"this vLLM lacks something that kvcache needs: {error}") from error


def find() -> Any:
    """The `EngineCore` that is calling this connector."""
    for frame in _callers():
        owner = frame.f_locals.get("self")
        if hasattr(owner, "scheduler") and hasattr(owner, "model_executor"):
            return owner
    raise NotCacheable("this vLLM does not start its connector from its engine core")


def is_asked_by_multi_connector() -> bool:
    """A class method cannot tell from its config, which names only this connector."""
    return any(f.f_globals.get("__name__", "").endswith(".multi_connector") for f in _callers())


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


class MethodWrappers:
    """Methods of vLLM's objects that the connector has wrapped. Their classes are left alone."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Callable[..., Any]]] = []

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is called with the original method, followed by that method's arguments."""
        method = getattr(owner, name)
        self._originals.append((owner, name, method))

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(method, *args, **kwargs)

        setattr(owner, name, wrapped)

    def before(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        def wrapper(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            action()
            return method(*args, **kwargs)

        self.around(owner, name, wrapper)

    def remove(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())
