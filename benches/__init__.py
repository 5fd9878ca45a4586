"""The demo, the benchmarks and the soak test. benches/tests has their own tests.

An "arm" is one of the systems or settings that a benchmark compares. In a "round" each arm is
measured once, and figures compare arms within the same round.
"""
