#!/usr/bin/env bash
# Builds Bevel, checks every kernel on every device, and benchmarks. It installs nothing, so the
# Python that it is given needs torch, torchvision, pytest, Hypothesis and scikit-build-core.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 package=$PWD/build/gpu-check

cmake --preset release --log-level WARNING
cmake --build build --target bevel_cli
build/bevel info
devices=$(build/bevel info | grep -Eo '^ +(cuda|hip|opencl):[0-9]+' | tr -d ' ') ||
    { echo "No device was found." >&2; exit 1; }

# Each step runs even if one before it failed, since time on a GPU is scarce.
status=0
for device in $devices; do
    build/bevel check --device "$device" || status=1
done
PATH=$(dirname "$(command -v "$python")"):$PATH "$python" -m pip install --quiet --upgrade --no-index \
    --no-deps --no-build-isolation --config-settings build-dir=build-python --target "$package" .
export PYTHONPATH=$package BEVEL_TEST_DEVICE=${devices%%$'\n'*}
"$python" -m pytest -q -m "not doubles" tests/python/test_gpu*.py || status=1
"$python" -m bench.gpu || status=1
exit $status
