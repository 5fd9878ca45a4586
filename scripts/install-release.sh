#!/bin/sh
# Builds the release that users upgrade from, and installs its wheel in .upgrade/release.
# It builds once for each commit. Run `make setup` first.
set -eu
cd "$(dirname "$0")/.."

COMMIT=64b1d5d05aa7437bc9c1db39598bd4e21776d69d
FOLDER=$PWD/.upgrade
BIN=$PWD/.venv/bin

fail() { echo "install-release: $*" >&2; exit 1; }

[ "$(cat "$FOLDER/release/commit" 2> /dev/null)" != $COMMIT ] || exit 0
git cat-file -e $COMMIT 2> /dev/null ||
    fail "this checkout lacks commit $COMMIT; in a shallow clone, run 'git fetch --unshallow'"

echo "install-release: building $COMMIT" >&2
rm -rf "$FOLDER/source" "$FOLDER/wheel" "$FOLDER/release"
mkdir -p "$FOLDER/source"
# Cargo tells versions of a file apart by their times alone. So the files get the present time,
# and the build stays out of the checkout's target folder, where it would pass for today's code.
git archive $COMMIT | tar --extract --touch --directory "$FOLDER/source"
(cd "$FOLDER/source" && CARGO_TARGET_DIR=$FOLDER/target \
    "$BIN/maturin" build --release --interpreter "$BIN/python" --out "$FOLDER/wheel")
"$BIN/uv" pip install --quiet --python "$BIN/python" --target "$FOLDER/release" "$FOLDER"/wheel/*.whl
echo $COMMIT > "$FOLDER/release/commit"
