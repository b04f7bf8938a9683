#!/usr/bin/env bash
# Cross-builds and audits the Linux wheels, or those of the tags named, into wheelhouse/.
# `make wheels` gives it the tools of requirements-ports.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- manylinux_2_28_x86_64 manylinux_2_28_aarch64 musllinux_1_2_x86_64

# The stable ABI is the same on all three, so this Python's headers serve. Debian's pyconfig.h only
# includes that of the processor.
python - <<'END'
import shutil, sysconfig
from pathlib import Path

headers = Path(sysconfig.get_path("include"))
shutil.copytree(headers, "build/python-headers", dirs_exist_ok=True)
own = headers.parent / (sysconfig.get_config_var("MULTIARCH") or "") / headers.name / "pyconfig.h"
if own.exists():
    shutil.copy2(own, "build/python-headers")
END

mkdir -p wheelhouse
for tag in "$@"; do
    folder=build/$tag processor=${tag#*linux_*_*_} toolchain=manylinux options=()
    rm -rf "$folder"/{dist,unpacked,audited} wheelhouse/*"$tag".whl
    if [[ $tag == musl* ]]; then
        # Debian's musl has no SONAME, and a wheel must ask for it by Alpine's.
        mkdir -p "$folder/libc"
        patchelf --set-soname "libc.musl-$processor.so.1" --output "$folder/libc/libc.so" \
            "/usr/lib/$processor-linux-musl/libc.so"
        toolchain=musl options=(-C "cmake.define.CMAKE_C_STANDARD_LIBRARIES=-L$PWD/$folder/libc")
    fi
    BEVEL_PROCESSOR=$processor _PYTHON_HOST_PLATFORM=linux-$processor \
        python -m build --wheel --no-isolation --outdir "$folder/dist" -C build-dir="$folder" \
        -C cmake.define.CMAKE_TOOLCHAIN_FILE="$PWD/cmake/toolchains/$toolchain.cmake" \
        -C cmake.define.Python_INCLUDE_DIR="$PWD/build/python-headers" \
        -C cmake.define.BEVEL_WERROR=ON -C build.tool-args=--quiet "${options[@]}"

    # zig gives a program a RUNPATH whatever it is told, and cmake/Wheel.cmake asks for an RPATH.
    if [ $toolchain = manylinux ]; then
        wheel unpack --dest "$folder/unpacked" "$folder"/dist/*.whl
        patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$folder"/unpacked/*/bevel/bin/bevel
        wheel pack --dest-dir "$folder/dist" "$folder"/unpacked/*
    fi

    # auditwheel's --plat takes only this machine's tags. Without it, it finds the oldest that fits.
    auditwheel repair --wheel-dir "$folder/audited" "$folder"/dist/*.whl
    audited=$(echo "$folder"/audited/*.whl)
    [[ $audited =~ -(manylinux_2_(1[0-9]|2[0-8])|manylinux2014|musllinux_1_2)_ ]] ||
        { echo "$audited needs a later system than $tag" >&2; exit 1; }
    mv "$folder/audited/$(wheel tags --platform-tag "$tag" "$audited")" wheelhouse
done
