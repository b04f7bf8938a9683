#!/usr/bin/env bash
# Keeps the ports from rotting, in seconds. What depends on the system is compiled and linked for
# Windows and musl. The rest is checked against their headers. It needs build/ configured.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p build/quick
flags=(-std=c11 -D_GNU_SOURCE -Wall -Wextra -Wshadow -Werror -Wno-unused-parameter
    -Wno-missing-field-initializers -Iinclude -Isrc -Ibuild/generated -Icases/harness -Icases/system -Icli)
mapfile -t command < <(find cli -name '*.c')
mapfile -t portable < <(grep -o 'BV_TIER=scalar .* -c [^"]*' build/compile_commands.json |
    grep -Ev '/(src/os|gpu_sources)/' | sed 's/.* -c //')

musl-gcc "${flags[@]}" -shared -fPIC -Wl,--no-undefined -o build/quick/system.so \
    src/os/*.c src/os/{posix,linux}/*.c cases/system/posix.c python/extension/host.c
musl-gcc "${flags[@]}" -fsyntax-only "${command[@]}"

# GCC starts in half the time of Clang, and no vector code is made here.
windows=(x86_64-w64-mingw32-gcc "${flags[@]}" -D_UCRT -D__MSVCRT_VERSION__=0xE00
    -D__USE_MINGW_ANSI_STDIO -D_FILE_OFFSET_BITS=64)
x86_64-w64-mingw32-windres -Icases/system cases/system/windows.rc build/quick/manifest.o
"${windows[@]}" -shared -o build/quick/system.dll src/os/*.c src/os/{windows,absent}/*.c cases/system/windows.c \
    python/extension/host.c build/quick/manifest.o -lucrt
# This GCC takes `format(printf)` to mean the formats of the old msvcrt.dll.
"${windows[@]}" -Wno-format -fsyntax-only -DBV_TIER=scalar -DBV_BUILT_TIERS=1 "${portable[@]}" "${command[@]}" \
    cases/*.c cases/harness/*.c
