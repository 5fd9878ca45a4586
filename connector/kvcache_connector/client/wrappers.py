"""Finds an engine's objects and wraps their methods, for what its interface does not tell."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


class MethodWrappers:
    """Wrapped methods of an engine's objects. Their classes are left alone."""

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
