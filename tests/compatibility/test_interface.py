"""Holds the C and Python interfaces to their records."""

import interface
import pytest
from interface import ROOT, breaks, describe_c, describe_python


@pytest.mark.parametrize("record", interface.INTERFACES, ids=lambda path: path.name)
def test_callers_keep_working(record):
    recorded, present = interface.read(record), interface.INTERFACES[record]()
    if broken := breaks(recorded, present):
        pytest.fail("\n".join(["These changes break callers (docs/installing.md):", *broken]))
    if added := [name for name, text in present.items() if recorded.get(name) != text]:
        pytest.fail(f"Run `make record` and commit the result, to add {', '.join(added)}")


def test_the_library_exports_what_is_recorded():
    recorded = interface.read(interface.HERE / "c.txt")
    nm = "nm", "-D", "--defined-only", "--just-symbols", ROOT / "build/libbevel.so"
    exported = {name for name, text in recorded.items() if text.startswith("exported")}
    assert set(interface.output_of(*nm).split()) == exported


def test_a_struct_that_may_grow_does_not_count_its_last_padding():
    """Or a field that is added there would be read from callers who never set it."""
    paths = [*ROOT.glob("include/bevel/*.h"), *ROOT.glob("src/*/*.c")]
    initialisers = "".join(path.read_text() for path in paths)
    recorded, source = interface.read(interface.HERE / "c.txt"), '#include "bevel/bevel.h"\n'
    for name in [name for name, text in recorded.items() if "may grow" in text]:
        fields = [key for key in recorded if key.startswith(f"{name}.")]
        last = max(fields, key=lambda key: int(recorded[key].split()[1]))
        size = f"BEVEL_SIZE_THROUGH({last.replace('.', ', ')})"
        if size not in initialisers:
            source += f'_Static_assert(sizeof({name}) == {size}, "start from {size}");\n'
    interface.output_of("cc", f"-I{ROOT}/include", "-fsyntax-only", "-xc", "-", input=source)


def test_which_changes_of_a_header_are_breaks(tmp_path):
    def describe(text):
        (tmp_path / "bevel").mkdir(exist_ok=True)
        (tmp_path / "bevel/one.h").write_text(f"#include <stddef.h>\n{text}")
        return describe_c(tmp_path)

    old = describe("""
        #define BEVEL_LIMIT 4
        enum { BEVEL_A, BEVEL_B };
        typedef void (*bevel_callback)(int);
        typedef struct bevel_fixed { long a; int b; } bevel_fixed;
        typedef struct bevel_grows { size_t size; int a; } bevel_grows;
        typedef struct bevel_gap { size_t size; int a; long b; } bevel_gap;
        int bevel_gone(void), bevel_changed(int), bevel_kept(int name);
    """)
    new = describe("""
        #define BEVEL_LIMIT 2
        enum { BEVEL_A, BEVEL_NEW, BEVEL_B };
        typedef void (*bevel_callback)(long);
        typedef struct bevel_fixed { long a; int b, in_padding; } bevel_fixed;
        typedef struct bevel_grows { size_t size; int a; long b; } bevel_grows;
        typedef struct bevel_gap { size_t size; int a, in_padding; long b; } bevel_gap;
        int bevel_new(void), bevel_changed(long), bevel_kept(int other_name);
    """)
    assert {line.partition(":")[0] for line in breaks(old, new)} == {
        *["BEVEL_LIMIT", "BEVEL_B", "typedef bevel_callback", "bevel_fixed", "bevel_gap.b"],
        *["bevel_gone", "bevel_changed"],
    }


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("def f(a, b=1, d=0, *, c=2, e=3): ...", False),
        ("def f(a=0, b=1, c=2): ...", False),
        ("def f(a, d=0, b=1, *, c=2): ...", True),
        ("def f(x, b=1, *, c=2): ...", True),
        ("def f(a, b=2, *, c=2): ...", True),
        ("def f(a, *, b=1, c=2): ...", True),
        ("def f(a, /, b=1, *, c=2): ...", True),
        ("def f(a, b=1, *, c=2, d): ...", True),
        ("def _f(a, b=1, *, c=2): ...", True),
    ],
)
def test_which_changes_of_a_signature_are_breaks(tmp_path, new, is_break):
    def describe(text):
        (tmp_path / "bevel").mkdir(exist_ok=True)
        (tmp_path / "bevel/__init__.py").write_text(text)
        return describe_python(tmp_path)

    assert bool(breaks(describe("def f(a, b=1, *, c=2): ..."), describe(new))) == is_break
