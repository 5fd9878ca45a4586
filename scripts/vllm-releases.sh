#!/bin/sh
# Prints the last patch of each vLLM release from 0.30 to the newest on PyPI, one on each line.
set -eu
listing=$("${PYTHON:-python3}" -m pip index versions vllm)
echo "$listing" | sed -n 's/^Available versions: //p' | tr -s ', ' '\n' | sort -V -r |
    awk -F. '($1 > 0 || $2 >= 30) && !seen[$1, $2]++' | sort -V | grep .
