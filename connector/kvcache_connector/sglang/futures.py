"""The futures that SGLang is given for lookups and loads."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


class Polled(Future[_Result]):
    """Its work is checked whenever SGLang asks if it is done, so no thread need wait for the GIL.

    It cannot be cancelled, so SGLang keeps a load's pages until the copy has really stopped.
    """

    def __init__(self, poll: Callable[[], _Result | None]) -> None:
        """`poll` returns None until there is a result."""
        super().__init__()
        self._poll = poll
        self.set_running_or_notify_cancel()

    def done(self) -> bool:
        if not super().done() and (result := self._poll()) is not None:
            self.set_result(result)
        return super().done()
