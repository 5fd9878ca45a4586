#!/bin/sh
# Leaves .sglang/bin/ with python, sglang and kvcache, to run SGLang on a CPU. Run `make setup` first.
# SGLang has no wheel for a CPU, so its own goes in without its GPU packages, on top of .venv's torch.
set -eu
cd "$(dirname "$0")/.."

ENV=.sglang
UV=.venv/bin/uv
fail() { echo "install-sglang: $*" >&2; exit 1; }

[ -x "$UV" ] || fail "$UV is missing; run 'make setup' first"
echo '#include <openssl/sha.h>' | c++ -x c++ -fsyntax-only - 2> /dev/null ||
    fail "SGLang compiles an extension, which needs a C++ compiler and OpenSSL's headers (libssl-dev)"
for bundle in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt; do
    if [ -f "$bundle" ]; then export SSL_CERT_FILE="${SSL_CERT_FILE:-$bundle}"; fi
done
packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$UV" venv --quiet --allow-existing --python .venv/bin/python $ENV
"$UV" pip install --quiet --python $ENV --no-deps sglang==1.0.1 gguf==0.19.0 soundfile==0.14.0
"$UV" pip install --quiet --python $ENV distro==1.9.0 easydict==1.15 ipython==9.19.1 \
    meteorjson==3.13.0 nvidia-ml-py==13.620.70 orjson==3.13.0 xxhash==4.1.0 zstandard==0.26.0
$ENV/bin/python - "$(packages_of .venv)" "$PWD/harness/sglang/stand_ins" > "$(packages_of $ENV)/checkout.pth" <<'PY'
import sys

for folder in sys.argv[1:]:
    print(f"import site; site.addsitedir({folder!r})")
PY
for program in kvcache ninja vllm; do ln -sf "../../.venv/bin/$program" $ENV/bin/; done
