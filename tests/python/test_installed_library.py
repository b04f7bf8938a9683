"""What `cmake --install` gives a C or C++ programmer. tests/install has the Python packages."""

import os
import re

import pytest
from processes import output_of

import bevel

LANGUAGES = {"C": ("cc", "app.c"), "CXX": ("c++", "app.cpp")}
PRODUCT = "14.00 11.00\n"


def needed_libraries(file):
    return set(re.findall(r"NEEDED +(\S+)", output_of("objdump", "-p", file)))


def exported_symbols(library):
    return set(output_of("nm", "-D", "--defined-only", "--just-symbols", library).split())


@pytest.fixture(scope="module")
def prefix(root, tmp_path_factory):
    """It has been moved since, so nothing in it may depend on where it was installed."""
    folder = tmp_path_factory.mktemp("library")
    output_of("cmake", "--install", root / "build", "--strip", "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    [path] = prefix.rglob("libbevel.so")
    return path


@pytest.fixture(scope="module")
def pkg_config(library):
    environment = os.environ | {"PKG_CONFIG_PATH": str(library.parent / "pkgconfig")}
    return lambda *options: output_of("pkg-config", *options, "bevel", env=environment).split()


def test_the_command_and_pkg_config_give_the_version(prefix, pkg_config):
    assert output_of(prefix / "bin/bevel", "--version").split() == [bevel.__version__]
    assert pkg_config("--modversion") == [bevel.__version__]


def test_pkg_config_works_from_the_build_tree(root, tmp_path):
    environment = os.environ | {"PKG_CONFIG_PATH": str(root / "build")}
    flags = output_of("pkg-config", "--cflags", "--libs", "bevel", env=environment).split()
    output_of("cc", root / "tests/install/consumer/app.c", *flags, "-o", tmp_path / "app")
    assert output_of(tmp_path / "app", env={"LD_LIBRARY_PATH": str(root / "build")}) == PRODUCT


def test_the_shared_library_is_small_and_needs_only_the_c_library(library):
    assert library.stat().st_size < 4_000_000
    for name in needed_libraries(library):
        assert re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", name)


def test_the_static_library_keeps_to_its_own_names(library):
    names = output_of(
        "nm", "-g", "--defined-only", "--just-symbols", library.with_suffix(".a")
    ).split()
    assert [name for name in names if not name.startswith(("bevel_", "bv_"))] == []


@pytest.mark.parametrize(
    ("compiler", "standard"),
    [("gcc", "c11"), ("clang", "c11"), ("gcc", "c++20"), ("clang", "c++11")],
)
def test_each_header_compiles_alone(prefix, tmp_path, compiler, standard):
    language = standard.rstrip("0123456789")
    for header in (prefix / "include/bevel").iterdir():
        (tmp_path / header.stem).write_text(f"#include <bevel/{header.name}>\n" * 2)
    flags = f"-x {language} -std={standard} -Wall -Wextra -pedantic -Werror -fsyntax-only"
    output_of(compiler, *flags.split(), "-I", prefix / "include", *tmp_path.iterdir())


def test_cpp_links_to_every_function(library, pkg_config, tmp_path):
    addresses = ", ".join(f"(void *)&{name}" for name in exported_symbols(library))
    source = f"#include <bevel/bevel.h>\nvoid *all[] = {{{addresses}}};\nint main() {{}}\n"
    output_of(
        "c++", "-x", "c++", "-", *pkg_config("--cflags", "--libs"), input=source, cwd=tmp_path
    )


@pytest.mark.parametrize("language", LANGUAGES)
def test_programs_build_through_pkg_config(root, library, pkg_config, tmp_path, language):
    compiler, source = LANGUAGES[language]
    build = compiler, root / "tests/install/consumer" / source, *pkg_config("--cflags"), "-o"
    output_of(*build, tmp_path / "shared", *pkg_config("--libs"), f"-Wl,-rpath,{library.parent}")
    output_of(*build, tmp_path / "static", "-static", *pkg_config("--static", "--libs"))
    check_programs(tmp_path)


@pytest.mark.parametrize("language", LANGUAGES)
def test_programs_build_through_find_package(root, prefix, tmp_path, language):
    settings = f"-DLANGUAGE={language}", f"-DSOURCE={LANGUAGES[language][1]}"
    project = "-G", "Ninja", "-S", root / "tests/install/consumer", "-B", tmp_path
    output_of("cmake", *project, *settings, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    check_programs(tmp_path)


def check_programs(folder):
    for kind in ("shared", "static"):
        assert output_of(folder / kind) == PRODUCT
        assert ("libbevel.so.0" in needed_libraries(folder / kind)) == (kind == "shared")
