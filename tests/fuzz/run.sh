#!/usr/bin/env bash
# Fuzzes the safetensors reader under ASan and UBSan: run.sh [SECONDS]
set -euo pipefail
cd "$(dirname "$0")/../.."
cmake --preset asan --log-level WARNING
cmake --build --preset asan --target bevel_static
mkdir -p build/fuzz/corpus
printf '%s' '{"__metadata__":{"k\u00e9\n":"\ud83d\ude00é"},"a":{"dtype":"F32","shape":[1,2],' \
    '"data_offsets":[0,8]},"b":{"x":[{"y":-1.5e+3},null],"dtype":"U8","shape":[8],' \
    '"data_offsets":[8,16]}}' >build/fuzz/corpus/sample
# The reader is compiled again, for coverage, and takes the place of the library's copy.
clang -O1 -g -D_GNU_SOURCE -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    -Iinclude -Isrc tests/fuzz/reader.c src/io/{format,header,json,open}.c build/asan/libbevel.a \
    -lm -o build/fuzz/reader
build/fuzz/reader -max_total_time="${1:-60}" -timeout=5 -artifact_prefix=build/fuzz/ build/fuzz/corpus
