"""What the tests and the benchmarks share: small models, and real engines, daemons and stores."""
