#!/bin/sh
# Leaves the wheel, the sdist and the plain binary in dist/. It needs no .venv, and so no vLLM.
set -eu
cd "$(dirname "$0")/.."

# zig links against this glibc whatever the host has. It is RHEL 8's, older than any vLLM image's.
GLIBC=2.28
ARCH=$(uname -m)
TRIPLE=$ARCH-unknown-linux-gnu
BUILD=${CARGO_TARGET_DIR:-$PWD/target}
TOOLS=$BUILD/dist-tools

[ -x "$TOOLS/bin/pip" ] || "${PYTHON:-python3}" -m venv "$TOOLS"
"$TOOLS/bin/pip" install --quiet --disable-pip-version-check \
    maturin==1.16.0 ziglang==0.15.2 cargo-zigbuild==0.24.1
PATH=$(cd "$TOOLS/bin" && pwd):$PATH

rm -f dist/kvcache[-_]* dist/SHA256SUMS
maturin sdist --out dist
maturin build --release --strip --zig --target "$TRIPLE" --out dist \
    --compatibility "manylinux_$(echo $GLIBC | tr . _)" --auditwheel check
# This build has its own target folder: maturin names zig by another path, so in a shared folder
# each build would invalidate the other.
cargo-zigbuild zigbuild --locked --release --target "$TRIPLE.$GLIBC" --target-dir "$BUILD/binary" \
    --package kvcache-sidecar
install -s "$BUILD/binary/$TRIPLE/release/kvcache" "dist/kvcache-$ARCH-linux"
cd dist
sha256sum kvcache[-_]* | tee SHA256SUMS
