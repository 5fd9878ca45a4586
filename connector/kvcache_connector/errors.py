"""The error that turns caching off for a model or a request, and leaves serving alone."""


class NotCacheable(Exception):
    """Its message says why, in a form that follows "not cached: "."""
