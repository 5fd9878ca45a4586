# `make demo` and `make test` set up all that they need. README.md lists the prerequisites.

BIN := .venv/bin
RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
NIXL := nixl==1.5.2 nixl-cu12==1.5.2 nixl-cu13==1.5.2
BLOWUP := $(BIN)/python -m benches.blowup
SGLANG := .sglang/bin/python -m harness.isolated -m
# Every Rust test run has these arguments. Others would change features and recompile dependencies.
RUST_TESTS := --locked --workspace --exclude kvcache-native

.PHONY: setup demo test lint test-rust test-vendor test-python ptx gpu-bundle gpu-test
.PHONY: test-models compat soak bench bench-tiers bench-foyer blowup blowup-full gpu-mem-sweep format
.PHONY: compile-ahead gpu-rehearsal dist test-benches test-deploy test-install
.PHONY: clippy mypy test-upgrade plan-accuracy test-routers bench-fleet test-sglang bench-sglang
.PHONY: test-images bench-memory

setup:
	@sh scripts/setup.sh

demo: setup
	@$(BIN)/python -m benches.demo

# The quickest checks come first. pytest leaves a core idle, on which the Rust tests are compiled.
test: lint
	@$(MAKE) --no-print-directory setup
	@$(MAKE) --no-print-directory --old-file=setup --jobs=2 test-python compile-ahead
	@$(MAKE) --no-print-directory --old-file=setup test-rust test-vendor

# This is quiet, since test-rust reports any failure. MAKEFLAGS would limit cargo to make's jobs.
compile-ahead:
	@MAKEFLAGS= nice -n 19 cargo test $(RUST_TESTS) --no-run > /dev/null 2>&1 || true

# No check waits for the release build. clippy runs while the Python packages are downloaded.
lint:
	@sh scripts/setup.sh ruff
	cargo fmt --all --check
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	@$(MAKE) --no-print-directory --jobs=2 clippy mypy

clippy:
	MAKEFLAGS= cargo clippy --locked --workspace --all-targets -- --deny warnings

mypy:
	@sh scripts/setup.sh packages
	$(BIN)/mypy

test-rust: setup
	sh scripts/test-rust.sh $(RUST_TESTS)

test-vendor: setup
	sh scripts/test-vendor.sh

test-python: setup
	$(BIN)/pytest

# The tests of the benchmarks and of the demo. Some start real engines.
test-benches: setup
	$(BIN)/pytest benches/tests

# What the last release stored must hit today, and its daemon must hand over to today's.
# The first run builds that release from git, in .upgrade/.
test-upgrade: setup
	sh scripts/install-release.sh
	$(BIN)/pytest tests/upgrade

# docs/guides/routers.md. Dynamo's own programs, and a model of llm-d, read the connector's events.
test-routers: setup
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .routers -r tests/routers/requirements.txt
	$(BIN)/python -m tests.routers

# docs/reference/compatibility.md. Each kind of model and feature, on real engines.
test-models: setup
	$(BIN)/python -m pip install --quiet --no-deps $(NIXL)
	$(BIN)/python -m pip install --quiet 'runai-model-streamer[azure,gcs,s3]==0.17.0'
	$(BIN)/pytest tests/models

# docs/reference/compatibility.md. SGLang's real engines, radix cache and pools, in .sglang/.
test-sglang: setup
	sh scripts/install-sglang.sh
	$(SGLANG) pytest tests/sglang $(ARGS)

# docs/reference/compatibility.md. One wheel on each vLLM release, or on those that RELEASES names.
compat: setup
	sh scripts/compat.sh $(RELEASES)

# docs/benchmarks.md. A million simulated steps, then real vLLM under faults for MINUTES.
MINUTES := 20
soak: setup
	cargo test --locked --release -p kvcache-core --test simulation -- --ignored --nocapture
	$(BIN)/python -m benches.soak --minutes $(MINUTES) $(ARGS)

# docs/guides/deploy.md. The wheel, the sdist and the plain binary.
dist:
	@sh scripts/dist.sh

# docs/guides/deploy.md. All of deploy/, with the real tools. Running the chart's commands needs root.
test-deploy: setup
	$(BIN)/pytest tests/deploy --ignore tests/deploy/test_install.py

# docs/guides/deploy.md. Builds the images with podman, and runs them. It needs root.
test-images: setup
	$(BIN)/pytest tests/images $(ARGS)

# docs/guides/kubernetes.md. The daemon's memory with each tier full, under the chart's limit. It needs root.
bench-memory: setup
	$(BIN)/python -m benches.memory $(ARGS)

# Each way to install, used outside the checkout. Those from git take the last commit.
test-install: setup dist
	$(BIN)/pytest tests/deploy/test_install.py

# After a change to kernels.cu.
ptx: setup
	WRITE_PTX=1 REQUIRE_VENDOR=1 sh scripts/test-vendor.sh

# All that gpu-test needs beside this checkout and torch.
gpu-bundle:
	PYO3_BUILD_EXTENSION_MODULE=1 cargo build --locked --release -p kvcache-sidecar -p kvcache-native
	rm -rf dist/gpu && mkdir -p dist/gpu
	cd connector && find kvcache_connector -name '*.py' -exec cp --parents -t ../dist/gpu {} +
	install -s $(RELEASE)/lib_native.so dist/gpu/kvcache_connector/_native.abi3.so
	install -s $(RELEASE)/kvcache dist/gpu/

# docs/guides/gpu.md. It builds the bundle if there is none. PARTS names some of the parts.
gpu-test: $(if $(wildcard dist/gpu/kvcache),,gpu-bundle)
	@sh scripts/gpu-test.sh $(PARTS)

# The parts of gpu-test that can run on the CPU, from a new bundle.
gpu-rehearsal: setup gpu-bundle
	@DEVICE=cpu PYTHON=$(BIN)/python sh scripts/gpu-test.sh $(PARTS)

# docs/benchmarks.md, up to the lower tiers. Takes over an hour, and needs the host to itself.
bench: setup
	$(BIN)/kvcache bench bandwidth --samples 100
	$(BIN)/kvcache bench lookup
	$(BIN)/kvcache bench stalls
	$(BIN)/kvcache bench ranks
	$(BIN)/kvcache bench ranks --nice 19
	$(BIN)/python -m benches.micro.explain
	$(BIN)/python -m benches.serving.capacity
	$(BIN)/python -m benches.serving.overhead
	sh benches/install_peers.sh
	$(BIN)/python -m benches.side_by_side --json results/side-by-side.json
	$(BIN)/python -m benches.outage --json results/outage.json

# docs/benchmarks.md. About ten minutes, and needs the host to itself.
bench-tiers: setup
	$(BIN)/python -m benches.micro.tiers $(ARGS)

# docs/benchmarks.md. Four engines that share a store, against one with a pool of that size.
bench-fleet: setup
	$(BIN)/python -m benches.serving.fleet $(ARGS)

# docs/benchmarks.md. About four minutes, and needs the host to itself.
bench-sglang: setup
	sh scripts/install-sglang.sh
	sh benches/install_peers.sh
	$(SGLANG) benches.sglang_reload $(ARGS)

# The same disk reads with the foyer crate beside them.
bench-foyer: setup
	cargo build --locked --release --manifest-path benches/micro/foyer/Cargo.toml --target-dir benches/micro/foyer/target
	$(BIN)/python -m benches.micro.tiers --only disk --foyer benches/micro/foyer/target/release/foyer-reads $(ARGS)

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

# docs/benchmarks.md. About half an hour on two cores, which it needs to itself.
gpu-mem-sweep: setup
	$(BIN)/python -m benches.serving.sweep $(ARGS)

# docs/benchmarks.md. About ten minutes on two cores, which it needs to itself.
plan-accuracy: setup
	$(BIN)/python -m benches.serving.plan_accuracy $(ARGS)

format: setup
	cargo fmt --all
	$(BIN)/ruff format
