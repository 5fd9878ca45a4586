"""The demo, the benchmarks and the soak. Their own tests are in tests/, under this folder."""
