#!/usr/bin/env bash
# Runs and compiles the GPU kernels without a GPU. Needs build/bevel. The arguments go to
# `bevel check`, as in `--only deform`; STAGES picks from: pocl oclgrind doubles compilers drivers.
set -euo pipefail
cd "$(dirname "$0")/../.."
export BEVEL_CACHE_DIR= POCL_CACHE_DIR=$PWD/build/pocl
programs=$PWD/build/doubles/programs

wanted() { [[ ${STAGES:-$1} == *$1* ]]; }

if wanted pocl; then
    # Optimising takes longer than these trials run, and Oclgrind checks optimised code.
    export OCL_ICD_VENDORS=/etc/OpenCL/vendors/pocl.icd
    export POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable POCL_WORK_GROUP_METHOD=loops
    for limits in "" "POCL_MAX_WORK_GROUP_SIZE=256 BEVEL_GPU_EMULATE_TENSOR_CORES=1" \
        "POCL_MAX_WORK_GROUP_SIZE=64 BEVEL_GPU_MAX_GROUPS=2"; do
        echo "== PoCL $limits"
        env $limits build/bevel check --device opencl "$@"
    done
fi

# Oclgrind reports to its log, and leaves the exit status alone.
grind() {
    rm -f build/oclgrind.log
    oclgrind --data-races --check-api --max-errors 5 --log build/oclgrind.log "$@"
    [ -e build/oclgrind.log ] && ! grep . build/oclgrind.log || exit 1
}

if wanted oclgrind; then
    echo "== Oclgrind"
    grind build/bevel check --device opencl --small "$@"
    BEVEL_GPU_EMULATE_TENSOR_CORES=1 grind --local-mem-size 65536 \
        build/bevel check --device opencl --small --only deform_tensor_cores
fi

if wanted doubles; then
    tests/gpu/build_doubles.sh
    rm -rf "$programs"
    for vendor in cuda hip; do
        echo "== the double of $vendor"
        mkdir -p "$programs/$vendor"
        DOUBLE_PROGRAMS=$programs/$vendor LD_LIBRARY_PATH=build/doubles/lib \
            build/bevel check --device $vendor "$@"
    done
fi

if wanted compilers; then
    echo "== NVRTC, hipcc and hipRTC"
    python3 tests/gpu/compile.py "$programs" "$(readlink build/doubles/cuda_root)"
fi

# DRIVER_BUILDS names the builds whose host code is tested, such as a sanitizer's.
if wanted drivers && [ $# = 0 ]; then
    tests/gpu/build_doubles.sh
    for vendor in cuda hip; do
        mkdir -p "$programs/probes_$vendor"
        for build in ${DRIVER_BUILDS:-build}; do
            echo "== $build against the double of $vendor"
            DOUBLE_PROGRAMS=$programs/probes_$vendor LD_LIBRARY_PATH=build/doubles/lib \
                "$build/tests/gpu/test_drivers" $vendor
        done
    done
fi
