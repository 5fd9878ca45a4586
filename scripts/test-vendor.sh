#!/bin/sh
# Checks the GPU bindings and kernels against NVIDIA's and AMD's own packages. It needs no GPU.
set -eu
cd "$(dirname "$0")/.."

skip() {
    echo "test-vendor: skipped, since $1" >&2
    [ -z "${REQUIRE_VENDOR:-}" ]
    exit
}

[ "$(uname -m)" = x86_64 ] || skip "the vendors' packages are for x86-64"
if [ ! -e .vendor/installed ]; then
    command -v micromamba > /dev/null || skip "micromamba is needed to install their packages"
    rm -rf .vendor
    micromamba create --yes --quiet --prefix "$PWD/.vendor" --override-channels \
        --channel conda-forge cuda-cudart-dev=12.9.79 cuda-driver-dev=12.9.79 cuda-nvrtc=12.9.86 \
        cuda-nvcc-tools=12.9.86 hip-runtime-amd=6.3.3
    touch .vendor/installed
fi
triton=$(.venv/bin/python -c 'from importlib.metadata import distribution as d
print(d("triton").locate_file("triton"))') || skip "HIP 7's headers come with Triton"

HIP_HEADERS=$triton/backends/amd/include \
    cargo test --locked --workspace --exclude kvcache-native --lib -- --ignored vendor_tests
