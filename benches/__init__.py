"""Benchmarks that drive a real vLLM, and the harness that the tests and the demo share."""
