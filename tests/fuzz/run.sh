#!/usr/bin/env bash
# Fuzzes under ASan and UBSan: run.sh [SECONDS [reader|model]]
# The first target reads safetensors files, and the second models and batches.
set -euo pipefail
cd "$(dirname "$0")/../.."
target=${2:-reader}
corpus=build/fuzz/$target-corpus
cmake --preset asan --log-level WARNING
cmake --build --preset asan --target bevel_static
mkdir -p "$corpus"
printf '%s' '{"__metadata__":{"k\u00e9\n":"\ud83d\ude00é"},"a":{"dtype":"F32","shape":[1,2],' \
    '"data_offsets":[0,8]},"b":{"x":[{"y":-1.5e+3},null],"dtype":"U8","shape":[8],' \
    '"data_offsets":[8,16]}}' >"$corpus/sample"
# The readers are compiled again, for coverage, and take the place of the library's copies.
clang -O1 -g -D_GNU_SOURCE -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    -Iinclude -Isrc -Ibuild/asan/generated "tests/fuzz/$target.c" src/io/{format,header,json,open}.c \
    src/embedding/{files,plan,table}.c src/model/{entries,format,gather,open,parts,request,score}.c \
    build/asan/libbevel.a -lm -o "build/fuzz/$target"
cd "$corpus"
"../$target" -max_total_time="${1:-60}" -timeout=5 -artifact_prefix=../ .
