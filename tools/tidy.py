"""Runs clang-tidy on every C source. GPU kernels need their constants, so tests/gpu/compile.py
runs it on those.

Reading the intrinsics' headers takes it seconds, so a source that is built for several tiers is
checked on the first, unless it has branches of its own for them. The analyzer explores a twentieth
of its usual number of paths through a function, unless ``--deep`` is given.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GCC_ONLY_FLAGS = [
    "-fno-schedule-insns",
    "-fno-tree-pre",
    "-fno-unswitch-loops",
    "-fno-tree-ter",
    "--param=align-threshold=65536",
]


FEWER_PATHS = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=11250"]

# It includes all of the vector layer, and so stands for each tier's headers.
EVERY_TIER = "quantized/kernels/depthwise.c"


def commands(build: str) -> list[dict[str, str]]:
    return list(json.loads((ROOT / build / "compile_commands.json").read_text()))


def tidy(entry: dict[str, str]) -> bool:
    for flag in GCC_ONLY_FLAGS:
        entry["command"] = entry["command"].replace(flag, "")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps([entry]))
        command = ["clang-tidy", "--quiet", "-p", folder, entry["file"]]
        if "--deep" not in sys.argv:
            command += [f"--extra-arg={word}" for word in FEWER_PATHS]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr)
    return result.returncode == 0


def without_repeats(entries: list[dict[str, str]]) -> list[dict[str, str]]:
    def identity(entry: dict[str, str]) -> str:
        path = Path(entry["file"])
        differs = path.match(EVERY_TIER) or "#if" in path.read_text()
        return entry["command"] if differs else entry["file"]

    return list({identity(entry): entry for entry in reversed(entries)}.values())


def main() -> None:
    entries = commands("build")
    entries += [entry for entry in commands("build/aarch64") if "BV_TIER=neon" in entry["command"]]
    entries += [entry for entry in commands("build-python") if "/extension/" in entry["file"]]
    entries += commands("build/doubles")
    entries = without_repeats([entry for entry in entries if "/gpu_sources/" not in entry["file"]])
    init = str(ROOT / "tests/emulate/init.c")  # bochs.sh builds it
    entries.append({"directory": str(ROOT), "file": init, "command": f"cc -c {init!r}"})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(tidy, entries))
    print(f"clang-tidy: {results.count(False)} of {len(results)} compilations have findings")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
