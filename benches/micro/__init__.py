"""Benchmarks of one operation, with no engine in the timings: a lookup, or a tier's reads."""
