#!/bin/sh
# Runs all that needs a GPU, from the bundle in dist/gpu. It needs torch, and no network or vLLM.
# Every part runs even if one fails. Results go to $OUT.
set -u
cd "$(dirname "$0")/.."

BUNDLE=$PWD/dist/gpu
OUT=${OUT:-$PWD/results/gpu}
case $OUT in /*) ;; *) OUT=$PWD/$OUT ;; esac
if [ ! -x "$BUNDLE/kvcache" ]; then
    echo "gpu-test: $BUNDLE is missing: run 'make gpu-bundle' on a host with Rust" >&2
    exit 1
fi
mkdir -p "$OUT"
export PYTHONPATH="$BUNDLE:$PWD"
failed=""

part() {
    name=$1
    shift
    "$@" > "$OUT/$name.txt" || failed="$failed $name"
    cat "$OUT/$name.txt"
}

# With no PATH, since the version of any vLLM here is beside the point.
part doctor env PATH=/nonexistent "$BUNDLE/kvcache" doctor --gpu
part worker "${PYTHON:-python3}" -m benches.gpu_worker
part faults "${PYTHON:-python3}" -m benches.gpu_faults
# Classic CUDA IPC cannot share such memory, and kvcache must not need to.
part expandable env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True \
    "${PYTHON:-python3}" -m benches.gpu_faults --only order memory --races 50
part bandwidth "$BUNDLE/kvcache" bench bandwidth --gpu --working-set 256MiB --samples 10 \
    --plot "$OUT/bandwidth.svg"

if [ -n "$failed" ]; then
    echo "gpu-test: failed:$failed" >&2
    exit 1
fi
