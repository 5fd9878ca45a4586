"""Runs SGLang on a CPU. `make test-sglang` installs it in `.sglang/`."""
