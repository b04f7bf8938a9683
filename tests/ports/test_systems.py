"""Runs what `make test-ports` has built: on musl, under Wine and under qemu."""

import os
import re
import shutil
import struct

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from systems import ARM, EMULATORS, GLIBC, MUSL, ROOT, output_of, unpack

BUILD = ROOT / "build"
# "[CLS] the quick brown fox jumps over the lazy dog . [SEP]", and padding
TOKENS = [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102, 0, 0]
MODEL = "mod\u00e8le \u6a21\u578b.onnx"


@pytest.fixture(scope="module", autouse=True)
def wine():
    """One server stays for all the tests, since starting it takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WINEPREFIX", str(BUILD / "wine"))
        patch.setenv("WINEDEBUG", "-all")
        patch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml,winemenubuilder.exe=")
        patch.setenv("LC_ALL", "C.UTF-8")
        (BUILD / "wine").mkdir(exist_ok=True)
        os.system("wineserver --persistent && wineboot --init >/dev/null 2>&1")
        yield
        os.system("wineserver --kill")


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    wheels = {tag: [*EMULATORS[tag], unpack(tag, folder) / "bin/bevel"] for tag in EMULATORS}
    return wheels | {"windows": ["wine", BUILD / "windows/bevel.exe"]}


@pytest.mark.parametrize("system", ["musl", "windows"])
def test_the_c_tests_and_bevel_check_pass(system):
    print(output_of("ctest", "--test-dir", BUILD / system, "-j2", "--output-on-failure"))


@pytest.mark.parametrize("system", [MUSL, "windows"])
def test_every_tier_is_found(commands, system):
    def tiers(system):
        return [
            line for line in output_of(*commands[system], "info").splitlines() if "tier" in line
        ]

    assert tiers(system) == tiers(GLIBC)


@pytest.fixture(scope="module")
def results(commands, tmp_path_factory):
    """Gives the files of a system's float output, its int8 network, and the output of that."""
    folder = tmp_path_factory.mktemp("network")
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / MODEL)
    ids = np.array([TOKENS], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    for name, array in inputs.items():
        np.save(folder / name, array)

    def results(system):
        def run(model, output):
            words = [f"{name}={name}.npy" for name in inputs]
            output_of(
                *commands[system],
                "run",
                model,
                *words,
                "--seconds",
                "0",
                "--output",
                output,
                cwd=folder,
            )

        names = f"{system} \u00e9.npy", f"{system}.safetensors", f"{system} int8.npy"
        run(MODEL, names[0])
        output_of(*commands[system], "convert", "--int8", MODEL, names[1], cwd=folder)
        run(names[1], names[2])
        return [folder / name for name in names]

    return results


@pytest.fixture(scope="module")
def on_linux(results):
    paths = results(GLIBC)
    exact, rounded = np.load(paths[0]), np.load(paths[2])
    assert exact.shape == (1, len(TOKENS), 384)
    assert 0 < np.linalg.norm(rounded - exact) < 0.2 * np.linalg.norm(exact)
    return paths


@pytest.mark.parametrize("system", [MUSL, "windows", ARM])
def test_a_real_network_gives_the_bits_that_it_gives_on_linux(results, on_linux, system):
    pairs = zip(results(system), on_linux, strict=True)
    assert [got.name for got, wanted in pairs if got.read_bytes() != wanted.read_bytes()] == []


def test_the_dll_exports_the_public_functions_and_needs_only_windows(tmp_path):
    dll = BUILD / "windows/libbevel.dll"
    linux = unpack(GLIBC, tmp_path) / "lib/libbevel.so.0"
    report = output_of("llvm-readobj", "--coff-exports", "--coff-imports", dll)
    names = set(re.findall(r"Name: (\S+)", report))
    libraries = {name.lower() for name in names if name.endswith(".dll")}
    assert {name for name in libraries if not name.startswith("api-ms-win-crt-")} == {
        "kernel32.dll",
        "advapi32.dll",
    }
    exported = output_of("nm", "-D", "--defined-only", "--just-symbols", linux).split()
    assert {name for name in names if not name.endswith(".dll")} == set(exported)


@pytest.mark.parametrize("name", ["bevel", "libbevel.dylib", "tests/c/test_system"])
def test_macos_programs_link_for_arm(name):
    magic, processor = struct.unpack_from("<II", (BUILD / "macos" / name).read_bytes())
    assert (magic, processor) == (0xFEEDFACF, 0x0100000C)
