"""The error that turns caching off for a model or a request, and leaves serving alone."""

import contextlib
from collections.abc import Iterator


class NotCacheable(Exception):
    """Its message says why, in a form that follows "not cached: "."""


@contextlib.contextmanager
def refusing_changed_internals() -> Iterator[None]:
    """For code that reads vLLM's internals at start, where any of them may be gone."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise NotCacheable(f"this vLLM lacks something that kvcache needs: {error}") from error
