#!/usr/bin/env bash
# Builds the drivers' doubles in build/doubles. CUDA's headers and NVRTC are those that torch brought
# to .venv, or else the toolkit's.
set -euo pipefail
cd "$(dirname "$0")/../.."
for root in "$PWD"/.venv/lib/*/site-packages/nvidia/cu13 "${CUDA_HOME:-/usr/local/cuda}"; do
    [ ! -e "$root/include/nvrtc.h" ] || break
done
cmake -S tests/gpu/double -B build/doubles -G Ninja -DCUDA_ROOT="$root" --log-level WARNING >/dev/null
cmake --build build/doubles -- --quiet
ln -sfn "$root" build/doubles/cuda_root
