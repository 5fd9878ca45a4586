"""The error that ends a benchmark with a message rather than a traceback."""


class BenchError(RuntimeError):
    """The benchmark cannot run here, or a sample did not measure what it should have."""
