#!/usr/bin/env bash
# Installs the Debian packages of the groups named, where they are missing.
set -euo pipefail

declare -A groups=(
    [build]="cmake ninja-build gcc libc6-dev"
    [python]="python3-venv python3-dev gcc libc6-dev g++"
    [test]="clang libclang-rt-dev libcmocka-dev libdlpack-dev librandom123-dev pkg-config ccache"
    [emulate]="qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
               bochs bochs-term vgabios binutils cpio lz4"
    [gpu]="pocl-opencl-icd ocl-icd-libopencl1 opencl-c-headers oclgrind hipcc libamdhip64-dev g++ python3"
    [cross]="musl-tools gcc-mingw-w64-x86-64-win32"
    [ports]="clang lld llvm wine wine64 xz-utils libdlpack-dev librandom123-dev"
    [wheels]="musl-tools qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross pkg-config binutils"
    [lint]="clang-format clang-tidy"
)

wanted=()
for group in "$@"; do
    wanted+=(${groups[$group]})
done
if ! command -v apt-get >/dev/null; then
    echo "No apt-get here. If a step fails, install the equivalents of: ${wanted[*]}" >&2
    exit 0
fi

missing=()
for package in "${wanted[@]}"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
        missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

echo "Installing ${missing[*]}" >&2
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
