"""Includes and imports point the way that docs/architecture.md says."""

import ast
import re
from sys import stdlib_module_names

CORE = {"os", "core", "simd"}
SERVICES = {"gemm": set(), "image": set(), "memory": set(), "io": {"memory"}, "gpu": {"memory"}}
FAMILIES = {
    "dense": set(),
    "quantized": {"dense"},
    "deform": {"dense", "quantized"},
    "jagged": set(),
    "random": set(),
    "embedding": {"jagged", "random"},
}
MAY_USE = {
    **dict.fromkeys(CORE, CORE),
    "os": set(),
    **{name: CORE | others for name, others in SERVICES.items()},
    **{name: {*CORE, *SERVICES, *others} for name, others in FAMILIES.items()},
    "network": {*CORE, *SERVICES, *FAMILIES},
    "onnx": {*CORE, *SERVICES, "network"},
    "recommender": {*CORE, *SERVICES, *FAMILIES, "network"},
}
MAY_IMPORT = MAY_USE | {
    "gpu": CORE,
    "memory": {*CORE, "gpu"},
    "model": MAY_USE["recommender"],
    "live": {*MAY_USE["recommender"], "model"},
    "torch": {*MAY_USE, "live", "model"},
}

GENERATED = ("dispatch/", "gpu_sources/")
PARTS_OF_HEADERS = {
    "window": "image",
    "quantized_operators": "quantized",
    "model": "recommender",
    "live": "recommender",
}


def sources(folder, *suffixes):
    paths = [path for path in folder.rglob("*") if path.suffix in suffixes]
    assert paths
    return paths


def includes(path):
    return re.findall(r'^#include "(.*?)"', path.read_text(), re.M)


def part_of(header):
    folder, _, name = header.removesuffix(".h").partition("/")
    return PARTS_OF_HEADERS.get(name, name) if folder == "bevel" else folder


def imports(path):
    """The modules that loading it imports, and the names that it takes from them."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_library_includes_only_what_lies_below(root):
    parts = {
        path: path.relative_to(root / "src").parts[0]
        for path in sources(root / "src", ".c", ".h", ".cl")
    }
    parts |= {path: part_of(f"bevel/{path.name}") for path in sources(root / "include", ".h")}
    upward = [
        f"{path} includes {header}"
        for path, part in parts.items()
        for header in includes(path)
        if part != "bevel" and not header.startswith(GENERATED)
        if part_of(header) not in {part, *MAY_USE[part]}
    ]
    # It defines bevel_device_type_name, which its messages need.
    assert upward == [f"{root}/src/core/device.c includes bevel/gpu.h"]


def test_only_src_os_includes_the_systems_headers(root):
    """So a port adds a folder there. Its own headers are the same on every system."""
    portable = {
        *("assert", "errno", "float", "inttypes", "limits", "math", "stdarg", "stdatomic"),
        *("stdbool", "stddef", "stdint", "stdio", "stdlib", "string"),
        *("search", "strings"),  # POSIX's, but they only compute
        *("arm_neon", "cpuid", "immintrin", "sanitizer/asan_interface"),  # the compiler's
    }
    system = r"\b(?:(?:secure_)?getenv|fopen|freopen|remove|rename|tmpfile|system)\(|\b__linux__\b"
    found = []
    for path in sources(root / "src", ".c", ".h"):
        if path.parent.parent != root / "src/os":
            text = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.S)
            uses = set(re.findall(r"^#include <(.*)\.h>", text, re.M)) - portable
            uses |= {
                *re.findall(system, text),
                *re.findall(r'"(os/\w+/.*|/proc/.*|/sys/.*)"', text),
            }
            found += [f"{path} uses {name}" for name in uses]
    assert not found


def test_users_of_the_library_include_only_its_public_headers(root):
    private = [
        f"{path} includes {header}"
        for folder in ("cases", "cli", "examples", "python/extension")
        for path in sources(root / folder, ".c", ".h")
        for header in includes(path)
        if "/" in header and not header.startswith("bevel/")
    ]
    assert not private


def test_the_package_imports_only_what_lies_below(root):
    """Its private modules are its core, and only bevel.torch loads torch."""

    def part(name):
        name = name.removesuffix(".py")
        return "network" if name == "_graph" else "core" if name.startswith("_") else name

    package, upward = root / "python/bevel", []
    for path in set(sources(package, ".py")) - {package / "__init__.py"}:
        own = part(path.relative_to(package).parts[0])
        for name in imports(path):
            first, *rest = name.split(".")
            if first == "bevel" and part(rest[0]) not in {own, *MAY_IMPORT[own]}:
                upward.append(f"{path} imports {name}")
            if first != "bevel" and own != "torch" and first not in {*stdlib_module_names, "numpy"}:
                upward.append(f"{path} needs {first}")
    assert not upward
