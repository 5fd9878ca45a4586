"""The error that turns caching off for a model or a request. The engine goes on serving."""


class NotCacheable(Exception):
    """Its message gives the reason, worded so that it can follow "not cached: "."""
