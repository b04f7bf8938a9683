#!/usr/bin/env bash
# Runs a static x86-64 Linux program on a CPU emulated by Bochs, which executes
# AVX-512 on any x86-64 host.
#
#   tests/emulate/bochs.sh CPU_MODEL STATIC_X86_64_BINARY [ARGS...]
#
# `bochs --help cpu` lists the models. The guest has one CPU, 1 GiB of memory,
# /proc, /sys, /dev and /tmp, an empty stdin, and none of the host's files or
# environment. The exit status is the program's, or 128+N after signal N, 124
# after a timeout, and 125 when the guest crashes or cannot be set up.
#
#   BOCHS          the emulator to run (default: bochs)
#   BOCHS_TIMEOUT  limit in seconds, boot included (default: 600)
#
# Debian 12 packages: bochs bochs-term vgabios binutils cpio gcc libc6-dev lz4
# The first run downloads Debian's cloud kernel into build/emulate/, so apt's
# package lists must be current. Delete that folder to get a newer kernel.
#
# Bochs 2.7's tigerlake has AVX-512 with VNNI and VBMI, but its vgf2p8affineqb
# gives wrong results. Bochs 3.0 fixes that, and its sapphire_rapids adds
# AVX-VNNI, AVX512-BF16 and AVX512-FP16.
set -Eeuo pipefail
export LC_ALL=C

die() {
    echo "bochs.sh: $*" >&2
    exit 125
}
trap 'die "setup failed at line $LINENO"' ERR

(($# >= 2)) || die "usage: bochs.sh CPU_MODEL STATIC_X86_64_BINARY [ARGS...]"
model=$1 program=$2
shift 2
limit=${BOCHS_TIMEOUT:-600}
here=$(dirname "$(realpath "$0")")
cache=$(realpath -m "$here/../../build/emulate")

for tool in "${BOCHS:-bochs}" cpio gcc lz4 objcopy readelf; do
    command -v "$tool" >/dev/null || die "$tool not found; the top of $0 lists the packages"
done
bochs=$(realpath -s "$(command -v "${BOCHS:-bochs}")")
[[ $limit =~ ^[1-9][0-9]*$ ]] || die "BOCHS_TIMEOUT must be a positive number of seconds"
models=$("$bochs" --help cpu 2>&1 </dev/null) || true
grep -qxF -- "${model:-?}" <<<"$models" || die "no CPU model '$model' in \`$bochs --help cpu\`"
headers=$(readelf -hlW -- "$program" 2>/dev/null) || die "$program is not a readable ELF file"
[[ $headers == *X86-64* && $headers != *INTERP* ]] || die "$program is not a static x86-64 program"

mkdir -p "$cache"
work=$(mktemp -d "$cache/run.XXXXXX")
emulator=
# Bochs survives SIGTERM, so kill the process group that timeout(1) made for it.
trap '[[ -z $emulator ]] || kill -KILL -- "-$emulator" "$emulator" 2>/dev/null || true; rm -rf "$work"' EXIT
mkdir -p "$work"/root/{dev,proc,sys,tmp}
install -m 755 -- "$program" "$work/root/prog"
printf '%s\0' "$program" "$@" >"$work/root/args"
cd "$work"

# Decompress the kernel on the host, where it costs no emulated instructions.
fetch_kernel() {
    local package setup_sectors offset length
    package=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }') || true
    [[ -n $package ]] || die "apt does not know linux-image-cloud-amd64; run apt-get update"
    apt-get download "$package" >apt.log 2>&1 || die "cannot download $package: $(cat apt.log)"
    dpkg-deb --fsys-tarfile ./*.deb | tar -xO --wildcards './boot/vmlinuz-*' >vmlinuz
    # Fields of the x86 boot header. The payload's last 4 bytes are not LZ4 data.
    setup_sectors=$(od -An -tu1 -j $((0x1f1)) -N 1 vmlinuz)
    read -r offset length < <(od -An -tu4 -j $((0x248)) -N 8 vmlinuz)
    dd if=vmlinuz bs=1M iflag=skip_bytes,count_bytes status=none \
        skip=$(((setup_sectors + 1) * 512 + offset)) count=$((length - 4)) | lz4 -dc >vmlinux
    mv vmlinux "$cache/vmlinux" # atomic, so parallel runs can share the cache
}
[[ -f $cache/vmlinux ]] || fetch_kernel

# One memory image: the kernel at its link address, then the initramfs.
base=$(readelf -lW "$cache/vmlinux" | awk '$1 == "LOAD" && !seen++ { print $4 }')
entry=$(readelf -nW "$cache/vmlinux" | awk '/Xen.*0x00000012/ { sub(/.*data: /, ""); print "0x" $4 $3 $2 $1 }')
[[ -n $entry ]] || die "$cache/vmlinux has no PVH entry point"
initrd=$((128 << 20))
gcc -O2 -static -s -o root/init "$here/init.c"
(cd root && find . | cpio -o -H newc -R 0:0 --quiet) >initrd
objcopy -O binary "$cache/vmlinux" memory
truncate -s $((initrd - base)) memory
cat initrd >>memory

# A panic or a reboot ends in a triple fault, which stops Bochs.
cmdline="console=ttyS0,115200 quiet panic=-1 oops=panic reboot=t"
# There are no firmware tables, and the TSC counts instructions (ips, below).
cmdline+=" acpi=off nolapic pci=off idle=halt tsc_early_khz=100000"
# Bochs 2.7 misreports XSAVE sizes, which makes Linux turn AVX off.
cmdline+=" clearcpuid=pku,xsaves,xsavec"
# Linux drops ERMS here, and its memmove breaks on FSRM without ERMS.
cmdline+=",fsrm"
# Skip the slowest parts of the boot.
cmdline+=" mitigations=off cryptomgr.notests lsm=capability rodata=off"
cmdline+=" initcall_blacklist=trace_eval_init,tracer_init_tracefs,cubictcp_register,i8042_init"
cmdline+=",load_system_certificate_list,slab_sysfs_init,init_kprobe_trace"

# This ROM stands in for a BIOS and a boot loader: it enters the kernel through
# the PVH protocol, in 32-bit mode with %ebx pointing at an hvm_start_info.
as -o rom.o <<EOF
    .code16
start:
    lgdtl %cs:gdtr - start
    mov \$1, %eax
    mov %eax, %cr0
    ljmpl \$8, \$flat
    .code32
flat:
    mov \$16, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    # Bochs loads the image into consecutive host blocks, but assigns blocks to
    # guest addresses on first use. Reading it in order makes the two agree.
    mov \$$base, %esi
1:  mov (%esi), %eax
    add \$4096, %esi
    cmp \$$initrd + $(stat -c %s initrd), %esi
    jb 1b
    mov \$start_info, %ebx
    mov \$$entry, %eax
    jmp *%eax
    .balign 8
gdt:    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
gdtr:   .word 23
        .long gdt
    .balign 8
start_info:
    .long 0x336ec578, 1, 0, 1           # magic, version, flags, module count
    .quad module, cmdline, 0, memmap, 2 # no ACPI tables, two RAM ranges
module:  .quad $initrd, $(stat -c %s initrd), 0, 0
memmap:  .quad 0, 0x9f000, 1, 1 << 20, 1023 << 20, 1
cmdline: .asciz "$cmdline"
    .org 0xfff0 # reset vector
    .code16
    ljmp \$0xf000, \$0
    .org 0x10000
EOF
ld -Ttext 0xf0000 -e 0xf0000 --oformat binary -o rom rom.o

# Debian has no display-less build, but the terminal display runs unattended.
cat >bochsrc <<EOF
cpu: model=$model, ips=100000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
romimage: file=rom
vgaromimage: file=/usr/share/vgabios/vgabios.bin
optramimage1: file=memory, address=$base
clock: sync=none, time0=utc
display_library: term
plugin_ctrl: speaker=0
sound: driver=dummy
com1: enabled=1, mode=file, dev=console
parport1: enabled=1, file=stdout
parport2: enabled=1, file=stderr
log: bochs.log
panic: action=fatal
error: action=ignore
info: action=ignore
EOF
# Bochs 2.7 starts in its debugger.
printf 'continue\nquit\n' >debugger
options=(-q -f bochsrc)
[[ $models != *"Emulator 2."* ]] || options+=(-rc debugger)

touch stdout stderr console bochs.log
TERM=vt100 timeout -s KILL "$limit" "$bochs" "${options[@]}" </dev/null >bochs.out 2>&1 &
emulator=$!
tail -c +1 -f -s 0.1 --pid "$emulator" stdout &
tail -c +1 -f -s 0.1 --pid "$emulator" stderr >&2 &
stopped=0
wait "$emulator" 2>/dev/null || stopped=$?
emulator=
wait

read -r how code <<<"$(tr -d '\r' <console | sed -n 's/^guest-result //p')"
case $how in
exit) exit "$code" ;;
signal)
    echo "bochs.sh: $program was killed by SIG$(kill -l "$code")" >&2
    exit $((128 + code))
    ;;
esac
if ((stopped == 137)); then
    tail -n 20 console >&2
    echo "bochs.sh: timed out after $limit s (BOCHS_TIMEOUT)" >&2
    exit 124
fi
tail -n 60 console >&2
grep -hE 'PANIC|ERROR' bochs.log bochs.out >&2 || tail bochs.out >&2
die "the guest stopped without reporting an exit status"
