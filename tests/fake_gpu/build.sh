#!/bin/sh
# Builds the fake driver of vendor $1, CUDA or HIP, as the library $2.
exec c++ -std=c++17 -O1 -Wall -shared -fPIC -pthread -fvisibility=hidden -fno-strict-aliasing \
    "-D$1" "$(dirname "$0")/driver.cpp" -o "$2" -ldl
