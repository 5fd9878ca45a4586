"""What the benchmarks share: the systems compared, sampling, statistics and reports."""
