#!/usr/bin/env bash
# Fuzzes under ASan and UBSan: run.sh [SECONDS [TARGET...]]
# `calls` tries the entry points, `reader` safetensors files, `model` models and batches, `delta`
# deltas, and `onnx` ONNX files and the networks in them. That one needs the Python package and
# onnx for its seeds.
# A finding is saved in build/fuzz. To run it again: build/fuzz/tests/fuzz/fuzz_TARGET FILE
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=${1:-60}
targets=("${@:2}")
((${#targets[@]})) || targets=(calls reader model delta onnx)
cmake --preset asan -B build/fuzz -DBEVEL_SANITIZE=address,undefined,fuzzer-no-link --log-level WARNING
cmake --build build/fuzz --target "${targets[@]/#/fuzz_}"

cd build/fuzz
mkdir -p corpus/{calls,reader,model,delta,onnx}
printf '%s' '{"__metadata__":{"k\u00e9\n":"\ud83d\ude00é"},"a":{"dtype":"F32","shape":[1,2],' \
    '"data_offsets":[0,8]},"b":{"x":[{"y":-1.5e+3},null],"dtype":"U8","shape":[8],' \
    '"data_offsets":[8,16]}}' >corpus/reader/sample
# Any bytes make a call, which takes a few hundred choices.
head -c $((1000 * 5000)) /dev/urandom | split -b 1000 -a 3 - corpus/calls/random-
for target in "${targets[@]}"; do
    [[ $target != onnx ]] || python ../../tests/python/onnx_mutants.py corpus/onnx
    [[ $target == calls ]] && lengths=(-len_control=0 -max_len=1000) || lengths=()
    env -C "corpus/$target" "$PWD/tests/fuzz/fuzz_$target" "${lengths[@]}" -timeout=10 \
        -max_total_time="$seconds" -artifact_prefix="$PWD/$target-" .
done
