# `make demo` and `make test` set up all that they need. README.md lists the prerequisites.

BIN := .venv/bin

.PHONY: setup demo test lint test-rust test-python bench format

setup:
	@sh scripts/setup.sh

demo: setup
	@$(BIN)/python -m benches.demo

test: lint test-rust test-python

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

test-rust:
	cargo test --locked --workspace --exclude kvcache-native

test-python: setup
	$(BIN)/pytest

# Every figure in docs/benchmarks.md. Takes about half an hour, and needs the host to itself.
bench: setup
	$(BIN)/kvcache bench bandwidth --samples 100
	$(BIN)/kvcache bench lookup
	sh benches/install_peers.sh
	$(BIN)/python -m benches.side_by_side --json results/side-by-side.json

format: setup
	cargo fmt --all
	$(BIN)/ruff format
