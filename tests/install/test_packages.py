"""Installs the last commit in each way that users do, outside the checkout, and runs a job.

`make test-install` runs this. It takes minutes, and downloads several gigabytes of torch.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

OLDEST = [
    requirement.replace(">=", "==")
    for requirement in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["torch"]
]
OLDEST_PEERS = ["torchao==0.16.0", "torchvision==0.25.0", "onnxruntime", "onnxscript", "timm"]
TEST_TOOLS = ["array-api-strict", "hypothesis", "matplotlib", "pytest", "safetensors", "setuptools"]
TORCH_TESTS = [
    "compatibility/test_formats.py",
    "python/test_arrays.py",
    "python/test_deform_reports.py",
    "python/test_dropin.py",
    "python/test_sharded.py",
    "python/test_torch_embedding.py",
    "python/test_torch_linear.py",
    "python/test_torch_prequantized.py",
    "python/test_torch_random.py",
    "python/test_torch_static.py",
]
# What the oldest torch lacks, as docs/installing.md says.
LEFT_OUT = ["torchrec", "float_model[2-19]", "float_model[1-2]"]


@pytest.fixture(scope="module")
def scratch():
    with tempfile.TemporaryDirectory(prefix="bevel-") as folder:  # tmp_path would keep gigabytes
        yield Path(folder)


@pytest.fixture(scope="module")
def run(scratch):
    """Runs a command with nothing of the checkout or of its Python on any path."""
    folders = os.environ["PATH"].split(os.pathsep)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": os.pathsep.join(f for f in folders if not Path(f).is_relative_to(sys.prefix)),
        "TMPDIR": str(scratch),
        # With these, ccache finds the objects that the checkout has built.
        "CCACHE_BASEDIR": str(scratch),
        "SKBUILD_BUILD_DIR": "build",
        "SKBUILD_CMAKE_DEFINE": "BEVEL_WERROR=ON",
    }

    def run(*command, tools=None, status=0):
        path = f"{tools}{os.pathsep}" * bool(tools) + environment["PATH"]
        options = {"cwd": scratch, "env": environment | {"PATH": path}, "text": True}
        result = subprocess.run(command, capture_output=True, check=False, **options)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout if status == 0 else result.stdout + result.stderr

    return run


@pytest.fixture(scope="module")
def install(run, scratch):
    """Makes a clean environment, has pip install into it, and returns its folder of programs."""

    def install(name, *arguments):
        run(sys.executable, "-m", "venv", scratch / name)
        run(scratch / name / "bin/pip", "install", "--no-compile", *arguments)
        return scratch / name / "bin"

    return install


@pytest.fixture(scope="module")
def tools(install):
    return install("tools", "-r", HERE / "requirements.txt")


@pytest.fixture(scope="module")
def checkout(run, scratch):
    run("git", "clone", ROOT, "checkout")
    return scratch / "checkout"


@pytest.fixture(scope="module")
def dist(run, tools, checkout):
    run(tools / "python", "-m", "build", checkout)
    return checkout / "dist"


@pytest.fixture(scope="module")
def wheel(run, tools, dist, scratch):
    run(tools / "auditwheel", "repair", *dist.glob("*.whl"), tools=tools)
    [path] = scratch.glob("wheelhouse/*.whl")
    return path


def run_job(run, programs):
    assert run(programs / "python", HERE / "job.py") == "ok\n"
    run(programs / "bevel", "check", "--device", "cpu")


def test_the_wheel_keeps_to_the_stable_abi(run, tools, wheel, scratch):
    """abi3audit gets the extension alone, since it takes the linker script libbevel.so for one."""
    assert "-cp311-abi3-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        extension = archive.extract("bevel/_native.abi3.so", scratch / "audited")
    options = "--strict", "--report", "--assume-minimum-abi3", "3.11"
    report = json.loads(run(tools / "abi3audit", *options, extension))
    module = report["specs"][extension]["object"]
    assert module["result"]["is_abi3"]
    assert module["result"]["is_abi3_baseline_compatible"]


def test_the_wheel_holds_the_package_and_the_c_installation_alone(checkout, wheel):
    sources = checkout / "python"
    expected = {str(f.relative_to(sources)) for f in sources.glob("bevel/**/*") if f.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    found = {name for name in names if not re.search(r"\.dist-info/|/lib/cmake/", name)}
    expected |= {f"bevel/{f.relative_to(checkout)}" for f in checkout.glob("include/bevel/*.h")}
    built = "_native.abi3.so _native.pyi bin/bevel"
    built += " lib/libbevel.so lib/libbevel.so.0 lib/pkgconfig/bevel.pc"
    assert found == expected | {"_bevel_commands.py", *(f"bevel/{name}" for name in built.split())}


def test_the_wheel_without_torch(run, install, wheel, scratch):
    programs = install("plain", wheel)
    run_job(run, programs)
    assert "No module named 'torch'" in run(
        programs / "python", "-c", "import bevel.torch", status=1
    )

    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", programs / "python"
    report = run(*mypy, "-c", "import bevel; bevel.set_num_threads('two')", status=1)
    assert re.findall(r"error: .*\[(\S+)\]", report) == ["arg-type"]


def test_the_wheel_with_the_tested_torch(run, install, wheel):
    programs = install("tested", "--no-deps", wheel)
    [packages] = programs.parent.glob("lib/*/site-packages")
    (packages / "tested.pth").write_text(sysconfig.get_path("purelib"))
    version = run(programs / "python", HERE / "torch_job.py")
    assert version.startswith(importlib.metadata.version("torch"))


@pytest.fixture(scope="module")
def install_beside_wheel(run, install, tools, wheel):
    def install_beside_wheel(name, *packages):  # uv keeps one copy of torch for all
        programs = install(name, "--no-deps", wheel)
        run(tools / "uv", "pip", "install", "--python", programs / "python", *packages)
        return programs

    return install_beside_wheel


def test_the_wheel_with_the_oldest_of_everything(run, install_beside_wheel):
    programs = install_beside_wheel("oldest", *OLDEST)
    run_job(run, programs)
    version = run(programs / "python", HERE / "torch_job.py")
    assert "torch==" + re.match(r"\d+\.\d+", version)[0] in OLDEST


@pytest.fixture(scope="module")
def oldest(install_beside_wheel):
    pins = [pin for pin in OLDEST if not pin.startswith("ml_dtypes")]  # onnx needs a later one
    return install_beside_wheel("peers", *pins, *OLDEST_PEERS, *TEST_TOOLS)


@pytest.mark.parametrize("name", TORCH_TESTS)
def test_the_oldest_torch_passes(run, oldest, name):
    choice = "-m", "not large", "-k", f"not ({' or '.join(LEFT_OUT)})"
    print(run(oldest / "pytest", "-q", *choice, ROOT / "tests" / name))


def test_the_source_distribution(run, install, dist):
    run_job(run, install("source", "--no-cache-dir", *dist.glob("*.tar.gz")))


def test_a_git_address(run, install, checkout):
    run_job(run, install("git", f"git+{checkout.as_uri()}"))


def test_clang_builds_a_release(run, checkout):
    settings = "--preset=release", "-DCMAKE_C_COMPILER=clang", "-DBEVEL_WERROR=ON"
    run("cmake", "-S", checkout, *settings)
    run("cmake", "--build", checkout / "build")
    run(checkout / "build/bevel", "check", "--device", "cpu")
    run("strip", checkout / "build/libbevel.so")
    assert (checkout / "build/libbevel.so").stat().st_size < 4_000_000
