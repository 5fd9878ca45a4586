"""The error that turns caching off for a model or a request. The engine goes on serving."""


class NotCacheable(Exception):
    """Its message gives the reason, worded so that it can follow "not cached: "."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        """`remedy` says which flag would have it cached, if one would."""
        super().__init__(reason)
        self.remedy = remedy
