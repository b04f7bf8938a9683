"""Runs the Python examples of the README and the docs, and builds the C ones.

A page's Python blocks run in order, as one program. A comment that is a literal is the value of its
line, and a text block right after an example is what that prints. A block may follow a line such as
`<!-- needs: cuda -->`, with one of NEEDS.
"""

import ast
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import bevel.torch

ROOT = Path(__file__).parents[2]
NEEDS = {
    None: lambda: True,
    "download": lambda: True,  # but the page is left to `make test-large`
    "cuda": torch.cuda.is_available,
    "opencl": lambda: "opencl:0" in bevel.gpu.devices(),
}
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}
BLOCK = re.compile(
    r"^(?:<!-- needs: (?P<needs>\S+) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.M | re.S,
)


class Example(NamedTuple):
    needs: str | None
    code: str  # after blank lines, so that an error gives the line of the page
    output: str | None


def examples(page, language):
    text = page.read_text()
    return [
        Example(m["needs"], "\n" * text.count("\n", 0, m.start("code")) + m["code"], m["output"])
        for m in BLOCK.finditer(text)
        if m["language"] == language
    ]


def pages(language):
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if needs := [example.needs for example in examples(page, language)]:
            yield pytest.param(
                page, id=page.name, marks=[pytest.mark.large] * ("download" in needs)
            )


class CheckComments(ast.NodeTransformer):
    """Turns `x = f()  # [1, 2]` into `x = _expect(f(), [1, 2])`."""

    def __init__(self, code):
        self.lines = code.encode().splitlines()

    def visit_Expr(self, node):
        _, _, comment = self.lines[node.end_lineno - 1][node.end_col_offset :].partition(b"# ")
        try:
            stated = ast.literal_eval(comment.decode())
        except (SyntaxError, ValueError):
            return node
        arguments = [node.value, ast.parse(repr(stated), mode="eval").body]
        node.value = ast.Call(ast.Name("_expect", ast.Load()), arguments, [])
        return ast.fix_missing_locations(node)

    visit_Assign = visit_Expr


def expect(value, stated):
    assert np.asarray(value).tolist() == np.asarray(stated).tolist()
    return value


def compiled(code, name):
    return compile(CheckComments(code).visit(ast.parse(code, name)), name, "exec")


def test_a_wrong_comment_fails():
    exec(compiled("x = [1] * 2  # [1, 1]", "right"), {"_expect": expect})
    with pytest.raises(AssertionError):
        exec(compiled("if True:\n    [1] * 2  # [1, 2]", "wrong"), {"_expect": expect})


@pytest.mark.parametrize("page", list(pages("python")))
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    bevel.torch.stats(reset=True)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)

    variables = {"__name__": "__main__", "_expect": expect}
    for needs, code, output in examples(page, "python"):
        program = compiled(code, page)
        if NEEDS[needs]():
            exec(program, variables)
            printed = capsys.readouterr().out
            assert output is None or printed == output


@pytest.mark.parametrize("page", list(pages("c")))
def test_c_examples(page, tmp_path):
    """One that has no `main` is linked as a library. One that says what it prints is run."""
    build, program = ROOT / "build", tmp_path / "example"
    for _, code, output in examples(page, "c"):
        flags = "-std=c11 -Wall -Wextra -pedantic -Werror -Wl,--no-undefined -x c - -lbevel"
        flags += "" if "int main(" in code else " -shared -fPIC"
        folders = f"-I{ROOT}/include", f"-L{build}", f"-Wl,-rpath,{build}"
        command = ["cc", *folders, *flags.split(), "-o", program]
        subprocess.run(command, input=code, text=True, check=True)
        if output is not None:
            assert subprocess.check_output(program, text=True, cwd=tmp_path) == output
