"""Real vLLM under every fault at once, checked for wrong output, hangs and leaks."""
