"""Where the builds for other systems are, and how their programs run here."""

import subprocess
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
GLIBC, ARM, MUSL = "manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "musllinux_1_2_x86_64"
EMULATORS = {GLIBC: [], MUSL: [], ARM: ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]}


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel_of(tag):
    [path] = ROOT.glob(f"wheelhouse/bevel-*-cp311-abi3-{tag}.whl")
    return path


def unpack(tag, folder):
    """Gives the package's folder."""
    with zipfile.ZipFile(wheel_of(tag)) as wheel:
        for entry in wheel.infolist():
            Path(wheel.extract(entry, folder / tag)).chmod(entry.external_attr >> 16)
    return folder / tag / "bevel"
