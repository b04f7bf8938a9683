"""What `make wheels` has put in wheelhouse/."""

import os
import re
import subprocess
import sys

import pytest
from systems import ARM, EMULATORS, GLIBC, MUSL, ROOT, output_of, unpack, wheel_of

COMPILERS = {GLIBC: "cc", ARM: "aarch64-linux-gnu-gcc", MUSL: "musl-gcc"}
CONSUMER = ROOT / "tests/install/consumer"
PRODUCT = "14.00 11.00\n"


@pytest.fixture(scope="module", params=COMPILERS)
def tag(request):
    return request.param


@pytest.fixture(scope="module")
def package(tag, tmp_path_factory):
    return unpack(tag, tmp_path_factory.mktemp("wheel"))


def test_the_kernels_are_there_once(package):
    files = [path for path in package.parent.rglob("*") if path.is_file()]
    programs = {path for path in files if path.read_bytes().startswith(b"\x7fELF")}
    library = package / "lib/libbevel.so.0"
    assert programs == {library, package / "_native.abi3.so", package / "bin/bevel"}
    for program in programs - {library}:
        assert "[libbevel.so.0]" in output_of("readelf", "--dynamic", program)
        assert program.stat().st_size < library.stat().st_size / 4


def test_the_command_checks_a_kernel(tag, package):
    output_of(*EMULATORS[tag], package / "bin/bevel", "check", "--device", "cpu", "--only", "copy")


def test_a_program_builds_through_pkg_config(tag, package, tmp_path):
    environment = os.environ | {"PKG_CONFIG_PATH": str(package / "lib/pkgconfig")}
    flags = output_of("pkg-config", "--cflags", "--libs", "bevel", env=environment).split()
    output_of(COMPILERS[tag], CONSUMER / "app.c", *flags, "-o", tmp_path / "app")
    assert output_of(*EMULATORS[tag], tmp_path / "app") == PRODUCT


def test_musls_loader_lacks_only_python_for_the_extension(tmp_path):
    command = "/lib/ld-musl-x86_64.so.1", "--list", unpack(MUSL, tmp_path) / "_native.abi3.so"
    errors = subprocess.run(
        command, capture_output=True, text=True, check=False
    ).stderr.splitlines()
    assert errors
    assert [line for line in errors if not re.search(r": _?Py\w+: symbol not found", line)] == []


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Of a clean environment that has installed this machine's wheel."""
    folder = tmp_path_factory.mktemp("environment")
    output_of(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    output_of(*pip, "install", "--no-compile", wheel_of(GLIBC))
    return folder / "bin"


def test_the_installed_package_runs_a_job(programs, tmp_path):
    assert output_of(programs / "python", ROOT / "tests/install/job.py", cwd=tmp_path) == "ok\n"


def test_another_libbevel_does_not_take_the_place_of_the_wheels(programs, tmp_path):
    output_of("cc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libbevel.so.0")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    code = "import bevel; print(bevel.__version__)"
    version = output_of(programs / "python", "-c", code, env=environment)
    assert output_of(programs / "bevel", "--version", env=environment) == version


def test_bevel_config_leads_a_compiler_and_cmake_to_the_library(programs, tmp_path):
    flags = output_of(programs / "bevel-config", "--cflags", "--libs").split()
    output_of("cc", CONSUMER / "app.c", *flags, "-o", tmp_path / "app")
    assert output_of(tmp_path / "app") == PRODUCT

    folder = output_of(programs / "bevel-config", "--cmakedir").strip()
    settings = "-DLANGUAGE=C", "-DSOURCE=app.c", f"-Dbevel_DIR={folder}"
    output_of("cmake", "-G", "Ninja", "-S", CONSUMER, "-B", tmp_path, *settings)
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "shared") == PRODUCT
