#!/bin/sh
# Installs the pinned LMCache and Mooncake into .peers/, leaving .venv as it is.
# With the argument `lmcache`, Mooncake's system libraries need not be there.
set -eu
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/uv ]; then
    echo "install_peers: .venv/bin/uv is missing; run 'make setup' first" >&2
    exit 1
fi

for bundle in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt; do
    if [ -z "${SSL_CERT_FILE:-}" ] && [ -f "$bundle" ]; then export SSL_CERT_FILE="$bundle"; fi
done
.venv/bin/uv pip install --python .venv/bin/python --target .peers --no-deps \
    --requirement benches/peer-requirements.txt
chmod +x .peers/mooncake/mooncake_master
[ "${1:-}" != lmcache ] || exit 0

missing=$(LD_LIBRARY_PATH="$PWD/.peers/nvidia/cuda_runtime/lib" \
    ldd .peers/mooncake/store.so .peers/mooncake/mooncake_master |
    awk '/not found/ { print $1 }' | sort -u | xargs)
if [ -n "$missing" ]; then
    echo "install_peers: Mooncake needs $missing. On Debian or Ubuntu:" >&2
    echo "    sudo apt-get install libibverbs1 libnl-3-200 libnl-route-3-200 libnuma1 libcurl4" >&2
    exit 1
fi
echo "LMCache and Mooncake are in .peers/"
