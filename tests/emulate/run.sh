#!/usr/bin/env bash
# Runs `bevel check` on processors that this machine is not, and holds each to the tier that it
# must choose. Needs the bevel_standalone target in build/ and in build/aarch64/.
set -euo pipefail
cd "$(dirname "$0")/../.."
export BEVEL_GPU=none # a static program cannot load a driver
x86=build/cli/bevel_standalone
arm=build/aarch64/cli/bevel_standalone

# expect_tier TIER COMMAND...
expect_tier() {
    local tier=$1 info
    shift
    echo "== $*"
    info=$("$@" info 2>/dev/null)
    grep -Eq "^tier: +$tier\$" <<<"$info" || { echo "expected the tier $tier, got: $info"; return 1; }
}

# check_tier TIER COMMAND...
check_tier() {
    expect_tier "$@"
    "${@:2}" check --isa "$1" --threads 2
}

check_tier neon qemu-aarch64 -cpu cortex-a72 $arm
check_tier neon_dot qemu-aarch64 -cpu neoverse-n1 $arm
check_tier neon_i8mm qemu-aarch64 -cpu max $arm

# qemu reports the page size that it is given, and ignores the advice to populate.
aarch64-linux-gnu-gcc -std=c11 -O1 -Wall -Wextra -Werror -static -Iinclude tests/emulate/pages.c \
    build/aarch64/libbevel.a -pthread -lm -o build/aarch64/pages
for size in 4096 16384 65536; do
    qemu-aarch64 -p $size build/aarch64/pages $size build/aarch64/pages.safetensors
done

[ "$(uname -m)" = x86_64 ] || { echo "tiers not run: those of x86"; exit 0; }
check_tier scalar qemu-x86_64 -cpu Nehalem $x86
expect_tier avx2 qemu-x86_64 -cpu Haswell $x86
# CPUID still advertises AVX2 on these.
expect_tier scalar qemu-x86_64 -cpu Haswell,-xsave $x86
expect_tier scalar qemu-x86_64 -cpu Haswell,-fma $x86
expect_tier scalar qemu-x86_64 -cpu Haswell,-f16c $x86

# qemu has no AVX-512. Skylake has no VNNI either, so an instruction that leaked would fault there.
on_bochs() {
    local output status=0 skip=()
    # Bochs 2.7 rounds the ties of vcvtps2ph away from zero, where processors round them to even,
    # and its vcvtudq2ps ignores the lowest bit of a word from 2^31 on.
    [ -n "${BOCHS:-}" ] || skip=(--skip float16,random_uniform,random_normal,table_initialize)
    output=$(tests/emulate/bochs.sh "$1" $x86 check --small --isa "${@:2}" "${skip[@]}" 2>&1) || status=$?
    printf '== bochs %s\n%s\n' "$1" "$output"
    return $status
}
on_bochs corei7_skylake_x avx512 &
on_bochs tigerlake avx512_vnni
on_bochs tigerlake avx512_vbmi --only quantized_lookup
wait $!
if [ -n "${BOCHS:-}" ]; then
    on_bochs arrow_lake avx_vnni &
    on_bochs sapphire_rapids avx512_bf16
    wait $!
else
    echo "tiers not run: avx_vnni avx512_bf16 (set BOCHS to Bochs 3.0 or later)"
fi
