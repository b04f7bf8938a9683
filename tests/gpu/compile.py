"""Compiles the programs that the doubles were given with the vendors' real compilers.

Prints each kernel's registers and local memory, and fails if one does not compile, spills, or has
findings of clang-tidy.
"""

import argparse
import ctypes
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def number(pattern, text):
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def name_of(source):
    """The kernel and its constants, from the lines that the launcher puts first."""
    head = source.read_text().split("/*")[0]
    constants = re.findall(r"#define (\w+) \((-?\d+)\)", head)
    return " ".join([head.split()[1], *(f"{name}={value}" for name, value in constants)])


def options_of(source):
    return source.with_suffix(".options").read_text().split()


def with_nvrtc(nvrtc, source, architecture):
    options = [re.sub(r"sm_\d+", architecture, option) for option in options_of(source)]
    options += ["--ptxas-options=-v", "--no-cache"]
    words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), b"bevel.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), words)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = buffer.value.decode()
    if status != 0:
        raise RuntimeError(log)
    return (
        number(r"Used (\d+) registers", log),
        number(r"(\d+) bytes smem", log),
        number(r"(\d+) bytes stack frame", log),
    )


def with_hipcc(sources):
    """All in one run, since reading HIP's headers takes longer than most kernels do."""
    unit = []
    for index, source in enumerate(sources):
        text = source.read_text().replace("bevel_entry", f"entry_{index}")
        unit += [
            f"namespace program_{index} {{",
            text,
            "#pragma clang force_cuda_host_device end",
            "}",
        ]
        unit += [f"#undef {name}" for name in set(re.findall(r"^#define (\w+)", text, re.M))]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "all.hip").write_text("\n".join(["#include <hip/hip_runtime.h>", *unit]))
        command = [
            "hipcc",
            "--offload-arch=gfx90a",
            "--cuda-device-only",
            "-S",
            "-w",
            *(option for option in options_of(sources[0]) if "architecture" not in option),
        ]
        result = subprocess.run(
            [*command, "all.hip", "-o", "all.s"],
            cwd=folder,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            raise RuntimeError(result.stderr[:8000])
        listing = Path(folder, "all.s").read_text()
    reports = [listing.split(f"\nentry_{index}:")[1] for index in range(len(sources))]
    return [
        tuple(
            number(rf"; {field}: (\d+)", r)
            for field in ("TotalNumVgprs", "LDSByteSize", "ScratchSize")
        )
        for r in reports
    ]


def check_hiprtc(source):
    """hipRTC has headers of its own, which the dialect must also agree with."""
    hip = ctypes.CDLL("libamdhip64.so.5")
    options = [option.encode() for option in options_of(source)]
    program = ctypes.c_void_p()
    hip.hiprtcCreateProgram(ctypes.byref(program), source.read_bytes(), b"bevel.cu", 0, None, None)
    if hip.hiprtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        raise RuntimeError(f"hipRTC cannot compile {source}")


def tidy(path, *flags):
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", path, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(result.stdout or result.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="holds the folders cuda and hip")
    parser.add_argument("cuda_root", type=Path)
    arguments = parser.parse_args()
    cuda, hip = (
        sorted((arguments.programs / v).glob("*.cu"), key=name_of) for v in ("cuda", "hip")
    )
    if not cuda or not hip:
        sys.exit("the doubles were given no programs")
    folder = next(arguments.cuda_root.glob("lib*/libnvrtc.so.13")).parent
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so.*")))
    nvrtc = ctypes.CDLL(folder / "libnvrtc.so.13")

    table = {}
    with ThreadPoolExecutor(2) as pool:
        for_hip = pool.submit(with_hipcc, hip)
        for target in ("sm_80", "sm_90"):
            for source, report in zip(
                cuda,
                pool.map(with_nvrtc, [nvrtc] * len(cuda), cuda, [target] * len(cuda)),
                strict=True,
            ):
                table.setdefault(name_of(source), {})[target] = report
        for source, report in zip(hip, for_hip.result(), strict=True):
            table.setdefault(name_of(source), {})["gfx90a"] = report
    # One program for each file of kernels, which begins with its name in a comment.
    for source in {s.read_text().split("/*")[1].split("*/")[0]: s for s in cuda + hip}.values():
        if source in hip:
            check_hiprtc(source)
        tidy(
            source,
            "-x",
            "cl",
            "-cl-std=CL1.2",
            "-D__OPENCL_VERSION__=120",
            "-DTABLE_PARAMETER(name,bytes)=POINTER_PARAMETER(name)",
            "-DTABLE_POINTER(name,offset)=POINTER(name)",
            "-DDECLARE_DYNAMIC_LOCAL=DECLARE_LOCAL",
            "-Xclang",
            "-analyzer-config",
            "-Xclang",
            "max-nodes=22500",
        )
    # The kernels have been linted, so any will do. This clang has _Float16 only for Arm.
    shortest = min(hip, key=lambda source: source.stat().st_size)
    tidy(
        ROOT / "tests/gpu/double/program.cpp",
        "-std=c++17",
        "--target=aarch64",
        f'-DPROGRAM="{shortest.resolve()}"',
    )

    print("registers / bytes of local memory / bytes of stack or spills")
    for name, reports in table.items():
        cells = [f"{target} {'/'.join(map(str, report)):<13}" for target, report in reports.items()]
        print(" ".join(cells), name)
    faulty = [
        name for name, reports in table.items() if any(r[2] or not r[0] for r in reports.values())
    ]
    sys.exit(f"spills, or no report: {', '.join(faulty)}" if faulty else 0)


if __name__ == "__main__":
    main()
