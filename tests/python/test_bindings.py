"""The glue and the stub that are generated from the bindings' prototypes."""

import ast
import runpy

import numpy as np
import pytest

from bevel import _native

VALUES, OFFSETS = np.float32([1, 1, 1]), np.array([0, 1, 3])


@pytest.fixture(scope="module")
def generate(root):
    return runpy.run_path(str(root / "python/extension/generate.py"))["generate"]


def test_the_stub_names_what_the_module_has(root, generate):
    source = "".join(path.read_text() for path in (root / "python/extension").rglob("*.c"))
    stub = ast.parse("\n".join(generate(source)["stubs/bevel/_native.pyi"]))
    declared = {node.name for node in stub.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assert declared | {"version"} == {name for name in dir(_native) if not name.startswith("__")}


def test_a_prototype_gives_its_signature(generate):
    source = """
READER("int")
int64_t call_int64(call *c, PyObject *object, const char *name) {}
GROUP("Span")
span group_span(call *c, int64_t first, NAMED("the end, if any") OPTIONAL const int64_t *end) {}
BINDING("list[int]")
void py_cut(call *c, OPTIONAL const span *a, const span *b, int64_t b_count, int64_t d,
            int64_t e, int64_t f, OPTIONAL const int64_t *g, OPTIONAL const int64_t *h, span i) {}
"""
    *_, group, function = generate(source)["stubs/bevel/_native.pyi"]
    assert ast.unparse(ast.parse(group)) == "Span: TypeAlias = tuple[int, int | None]"
    assert function == (
        "def cut(a: Span | None, b: tuple[Span, ...], d: int, e: int, f: int, "
        "g: int | None = None, *, h: int | None = None, i: Span) -> list[int]: ..."
    )
    with pytest.raises(SystemExit, match="no READER or GROUP gives the type float"):
        generate('BINDING("None")\nvoid py_f(call *c, float x) {}')


def test_arguments_go_by_position_or_by_keyword():
    out = np.zeros(2, np.float32)
    assert _native.segment_softmax(offsets=OFFSETS, values=VALUES).tolist() == [1, 0.5, 0.5]
    keywords = {"".join(["o", "ut"]): out, "batch_size": 1}  # one that is not interned
    assert _native.segment_reduce(0, VALUES, OFFSETS, **keywords) is out
    assert out.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: _native.segment_softmax(VALUES), "'offsets' is missing"),
        (lambda: _native.segment_softmax(VALUES, OFFSETS, None, None), "3 arguments, got 4"),
        (lambda: _native.segment_softmax(VALUES, OFFSETS, values=VALUES), "'values' is unknown or"),
        (lambda: _native.segment_softmax(VALUES, OFFSETS, axis=0), "'axis' is unknown or"),
        (lambda: _native.jagged_select((VALUES,), OFFSETS, 0), "expected 3 items"),
    ],
)
def test_a_call_that_does_not_match_is_refused(call, words):
    with pytest.raises(TypeError, match=words):
        call()
