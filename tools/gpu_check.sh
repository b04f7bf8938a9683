#!/usr/bin/env bash
# Builds Bevel, checks every kernel on every device, and benchmarks. It installs nothing, so the
# Python that it is given needs torch, torchvision, ml_dtypes, pytest, Hypothesis and
# scikit-build-core.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 package=$PWD/build/gpu-check
export PYTHONUNBUFFERED=1 BEVEL_CACHE_DIR=$PWD/build/gpu-check-kernels

# The machine's only NVRTC may be torch's, and some of these processes never import torch.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
for compiler in "$packages"/nvidia/*/lib/libnvrtc.so.*; do
    [ ! -e "$compiler" ] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${compiler%/*}
done

# Time on a GPU is scarce, so a step that fails or hangs does not cost the later ones.
failed=()
step() {
    echo "== at $SECONDS s: $*"
    timeout --foreground --kill-after 10 240 "$@" || failed+=("$* (status $?)")
}

cmake --preset release --log-level WARNING
cmake --build build --target bevel_cli | tail -n 40
build/bevel info
mapfile -t devices < <(build/bevel info | grep -Eo '^ +(cuda|hip|opencl):[0-9]+' | tr -d ' ')
[ ${#devices[@]} -gt 0 ] || { echo "No device was found." >&2; exit 1; }

step stdbuf -oL build/bevel check --device "${devices[0]}"
PATH=$(dirname "$(command -v "$python")"):$PATH step "$python" -m pip install --quiet --upgrade \
    --no-index --no-deps --no-build-isolation --config-settings build-dir=build-python \
    --target "$package" .
export PYTHONPATH=$package BEVEL_TEST_DEVICE=${devices[0]}
# After a kernel's fault, CUDA refuses every later call of that process.
for file in tests/python/test_gpu*.py; do
    step "$python" -m pytest -q --tb=short -m "not doubles" "$file"
done
step "$python" -m bench.gpu
for device in "${devices[@]:1}"; do
    step stdbuf -oL build/bevel check --device "$device"
done

echo "== at $SECONDS s: ${#failed[@]} steps failed"
[ ${#failed[@]} = 0 ] || { printf '%s\n' "${failed[@]}"; exit 1; }
