#!/bin/sh
# Leaves the wheel, the sdist and the plain binary in dist/. It needs no .venv, and so no vLLM.
set -eu
cd "$(dirname "$0")/.."

# zig links against this glibc whatever the host has. It is RHEL 8's, older than any vLLM image's.
GLIBC=2.28
ARCH=$(uname -m)
TRIPLE=$ARCH-unknown-linux-gnu
BUILD=${CARGO_TARGET_DIR:-$PWD/target}

"${PYTHON:-python3}" -m venv "$BUILD/dist-tools"
TOOLS=$(cd "$BUILD/dist-tools/bin" && pwd)
"$TOOLS/pip" install --quiet --disable-pip-version-check \
    maturin==1.16.0 ziglang==0.15.2 cargo-zigbuild==0.24.1
PATH=$TOOLS:$PATH

# Left to themselves, maturin and cargo-zigbuild each name zig by a path of their own, and cargo
# would compile every dependency twice.
ZIG_CC=$TOOLS/zig-cc-$GLIBC
cat > "$ZIG_CC" <<EOF
#!/bin/sh
exec cargo-zigbuild zig cc -- -fno-sanitize=all -target $ARCH-linux-gnu.$GLIBC "\$@"
EOF
chmod +x "$ZIG_CC"
export "CC_$(echo "$TRIPLE" | tr - _)=$ZIG_CC"
export "CARGO_TARGET_$(echo "$TRIPLE" | tr a-z- A-Z_)_LINKER=$ZIG_CC"
export CARGO_PROFILE_RELEASE_STRIP=symbols

rm -f dist/kvcache[-_]* dist/SHA256SUMS
maturin sdist --out dist
maturin build --release --target "$TRIPLE" --out dist \
    --compatibility "manylinux_$(echo $GLIBC | tr . _)" --auditwheel check
cargo build --locked --release --target "$TRIPLE" --package kvcache-sidecar
install "$BUILD/$TRIPLE/release/kvcache" "dist/kvcache-$ARCH-linux"
cd dist
sha256sum kvcache[-_]* | tee SHA256SUMS
