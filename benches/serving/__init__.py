"""Benchmarks of whole requests to a real vLLM on a CPU."""
