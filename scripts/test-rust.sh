#!/bin/sh
# Runs the Rust tests. Those that need a privilege are marked as ignored, since they fail without
# it. They run in a second pass, where this host has the privilege. The arguments are cargo test's.
set -eu
cd "$(dirname "$0")/.."

skips=""
# needs PREFIX WHAT PROBE...: skips the tests whose names have PREFIX, unless the probe succeeds.
needs() {
    prefix=$1 what=$2
    shift 2
    "$@" > /dev/null 2>&1 && return
    echo "test-rust: SKIPPED the tests named $prefix*, since they need $what" >&2
    skips="$skips --skip $prefix"
}

cargo test "$@"
needs as_root_ root setpriv --reuid=54321 --groups=54322 true
needs in_namespaces_ "user namespaces" \
    unshare --map-root-user --mount --ipc --net --pid --kill-child mount -t tmpfs none /dev/shm
cargo test "$@" --test it -- --ignored $skips
# The contract tests of the network tiers are marked as ignored too, since they need servers.
.venv/bin/python -m harness.with_stores cargo test "$@" --test contract -- --ignored
