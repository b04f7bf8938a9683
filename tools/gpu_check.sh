#!/usr/bin/env bash
# Gets the most from one short visit to a machine with a GPU and no network. It installs nothing, so
# the Python that it is given needs torch, torchvision, ml_dtypes, pytest, Hypothesis and
# scikit-build-core. All ends within GPU_CHECK_SECONDS, and goes to GPU_CHECK_RESULTS as it comes.
set -uo pipefail
cd "$(dirname "$0")/.."
python=$1 deadline=${GPU_CHECK_SECONDS:-480} results=${GPU_CHECK_RESULTS:-build/gpu-check.txt}
work=$PWD/build/gpu-check
bevel=$work/build/bevel verdicts=$work/verdicts running=$work/running
rm -rf "$running"
mkdir -p "$running" "$(dirname "$results")" && : >"$verdicts" && exec > >(tee "$results") 2>&1 || exit
export PYTHONUNBUFFERED=1 PYTHONPATH=$work/package BEVEL_CACHE_DIR=$work/kernels
PATH=$(dirname "$(command -v "$python")"):$PATH
cores=$(nproc)

# The machine's only NVRTC may be torch's, and some of these processes never import torch.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
for compiler in "$packages"/nvidia/*/lib/libnvrtc.so.*; do
    [ ! -e "$compiler" ] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${compiler%/*}
done

# A phase's steps end by that percentage of the deadline, so one that hangs costs no later phase.
phase() {
    wait_for_steps
    printf '\n== %s, at %d s\n' "$2" $SECONDS
    phase_end=$((deadline * $1 / 100 - 2))
}

# Each step is a process, since after a kernel's fault CUDA refuses all that follows.
step() {
    local name=$1 seconds=$((phase_end - SECONDS)) verdict=passed
    shift
    [ "$seconds" -le "${most:-$seconds}" ] || seconds=$most
    if [ "$seconds" -le 0 ]; then
        verdict="had no time"
    else
        timeout --kill-after 2 "$seconds" "$@" &
        : >"$running/$!"
        wait $!
        case $? in 0) ;; 124 | 137) verdict="ran out of time" ;; *) verdict=FAILED ;; esac
        rm "$running/$!"
    fi
    echo "$verdict: $name" >>"$verdicts"
    [ "$verdict" = passed ]
}

steps=()
beside() {
    while [ "$(jobs -pr | wc -l)" -ge $((cores < 12 ? cores : 12)) ]; do sleep 0.1; done
    step "$@" 2>&1 | sed -u "s|^|[$1] |" &
    steps+=($!)
}

wait_for_steps() {
    [ ${#steps[@]} = 0 ] || wait "${steps[@]}"
    steps=()
}

# timeout puts its command in a group of its own, which an interrupt would miss.
trap 'ls "$running" | xargs -r kill; exit 130' INT TERM

finish() {
    wait_for_steps
    printf '\n== %d steps passed, in %d s\n' "$(grep -c ^passed "$verdicts")" $SECONDS
    grep -v ^passed "$verdicts"
    ! grep -v ^passed "$verdicts" | grep -qv '^\(had no\|ran out of\) time: extra\|^skipped'
    exit
}

phase 40 "Build"
if command -v nvcc >/dev/null && command -v nvidia-smi >/dev/null; then
    nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader
    beside CUB nvcc -O3 -arch=native -shared -Xcompiler -fPIC bench/gpu_cub.cu -o "$work/cub.so"
fi
step build "$python" -m pip install --quiet --upgrade --no-index --no-deps --no-build-isolation \
    --config-settings build-dir="$work/build" --target "$work/package" . || finish
most=60 step info "$bevel" info >"$work/info"
cat "$work/info"
mapfile -t devices < <(grep -Eo '^ +(cuda|hip|opencl):[0-9]+' "$work/info" | tr -d ' ')
[ ${#devices[@]} -gt 0 ] || { echo "FAILED: no device was found" >>"$verdicts"; finish; }
device=${devices[0]}
export BEVEL_TEST_DEVICE=$device

phase 50 "Checks on $device"
mapfile -t cases < <("$bevel" check --device "$device" --list)
for case in "${cases[@]}"; do
    others=$(printf '%s\n' "${cases[@]}" | grep -vx "$case" | paste -sd,)
    most=$((deadline / 5)) beside "$case" "$bevel" check --device "$device" --only "$case" --skip "$others"
done
pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider -m "not doubles")
for file in tests/python/test_gpu*.py; do
    # What these two leave out needs build/bevel, or is run in full below.
    [ "$file" = tests/python/test_gpu_graphs.py ] ||
        beside "${file##*/}" "${pytest[@]}" -k "not without_drivers and not benchmark" "$file"
done

phase 75 "Headline benchmarks"
sections=(deform segments bags steps draws deform_training)
bench=("$python" -m bench.gpu)
[ ! -e "$work/cub.so" ] || bench+=(--cub "$work/cub.so")
[[ $device != opencl* ]] || bench+=(--rehearse "$device") # torch has no peer there
for section in "${sections[@]}"; do
    most=$((deadline / 10)) step "benchmark $section" "${bench[@]}" --brief "$section"
done

phase 92 "Graphs and compute-sanitizer"
beside graphs "${pytest[@]}" tests/python/test_gpu_graphs.py
for tool in memcheck racecheck synccheck; do
    if [[ $device == cuda* ]] && command -v compute-sanitizer >/dev/null; then
        beside $tool stdbuf -oL compute-sanitizer --tool $tool --error-exitcode 1 --print-limit 10 \
            --report-api-errors no "$bevel" check --device "$device" --small
    else
        echo "skipped: $tool, for want of CUDA or compute-sanitizer" >>"$verdicts"
    fi
done

phase 100 "Extras, while time is left"
for section in bags deform deform_training; do
    step "extra benchmark $section" "${bench[@]}" "$section"
done
for other in "${devices[@]:1}"; do
    step "extra checks on $other" stdbuf -oL "$bevel" check --device "$other"
done
finish
