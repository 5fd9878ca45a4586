# `make demo` and `make test` set up all that they need. README.md lists the prerequisites.

BIN := .venv/bin
BLOWUP := $(BIN)/python -m benches.blowup

.PHONY: setup demo test lint test-rust test-python bench blowup blowup-full format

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

# docs/blowup.md. Within an hour on two cores, or five minutes with ARGS=--quick.
blowup: setup
	@sh benches/install_peers.sh lmcache
	$(BLOWUP) $(ARGS)

# All but a trace replay, on both models. It takes a day or more on two cores, and can resume.
FULL := $(BLOWUP) --out results/blowup-full
OVERFLOW := --only overflow --overflow 0.5,1,2,4,8 --overflow-passes 6 --past-dram
blowup-full: setup
	@sh benches/install_peers.sh lmcache
	$(FULL) --model thin --only components,published,controlled,interference,load $(ARGS)
	$(FULL) --model thin $(OVERFLOW) --pool-prompts 4 $(ARGS)
	$(FULL) --model wide --only published,controlled,interference,load $(ARGS)
	$(FULL) --model wide $(OVERFLOW) $(ARGS)

format: setup
	cargo fmt --all
	$(BIN)/ruff format
