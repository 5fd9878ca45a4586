"""The checks and benchmarks that `make gpu-test` runs on a GPU."""
