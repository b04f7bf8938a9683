"""Runs the examples of the README and the docs, and checks what the pages link to and name.

A page's Python blocks run in order, as one program. A comment that is a literal is the value of its
line, and a text block right after an example is what that prints. A block may follow a line such as
`<!-- needs: cuda -->`, with one of NEEDS. The page's C blocks and its lines that call `bevel` then
run in the same folder.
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
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
WRITTEN = [page for page in PAGES if not page.name.startswith(("reference", "performance"))]
NEEDS = {
    None: lambda: True,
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


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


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


def readme_givens():
    """What its first lines of Python take for granted."""
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 10)
    model, pixels = torch.nn.Sequential(*layers), torch.randn(16, 3, 8, 8)
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model, (pixels,), "model.onnx", dynamo=False, **names)
    return {"bevel": bevel, "pixels": pixels.numpy()}


README_C = """bevel_status example(bevel_context *context) {
static float pixels[16][3][8][8];
const int64_t shape[] = {16, 3, 8, 8};
%s
return *bevel_context_message(context) ? BEVEL_ERROR_VALUE : BEVEL_OK;
}"""


def run_python(page, capsys):
    bevel.torch.stats(reset=True)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    variables = {"__name__": "__main__", "_expect": expect}
    variables |= readme_givens() if page == README else {}
    for needs, code, output in examples(page, "python"):
        program = compiled(code, page)
        if NEEDS[needs]():
            exec(program, variables)
            printed = capsys.readouterr().out
            assert output is None or printed == output


def run_c(page):
    """A block without `main` takes the place of `example` in the program of using.md."""
    [frame] = examples(ROOT / "docs/using.md", "c")
    before, after = re.split(r"^bevel_status example.*?^}", frame.code, flags=re.M | re.S)
    flags = "-std=c11 -Wall -Wextra -pedantic -Werror -Iinclude -Isrc -xc - -xnone build/libbevel.a"
    for _, code, output in examples(page, "c"):
        example = README_C % code if page == README else code
        source = code if "int main(" in code else f"{before}#line 1\n{example}{after}"
        command = ["cc", *flags.split(), "-lm", "-ldl", "-pthread", "-o", Path.cwd() / "example"]
        subprocess.run(command, input=source, text=True, cwd=ROOT, check=True)
        printed = subprocess.check_output("./example", text=True)
        assert output is None or printed == output


@each(WRITTEN)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    run_python(page, capsys)
    run_c(page)
    for example in examples(page, "sh"):
        for line in re.findall(r"^bevel .*", example.code, re.M):
            subprocess.run(line, shell=True, env={"PATH": ROOT / "build"}, check=True)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each link within the tree."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), file.name


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(README)}


def snippets(page):
    """What stands in backquotes, and the commands of shell blocks."""
    blocks = "".join(example.code for example in examples(page, "sh"))
    commands = re.split(r"\n|&&", re.sub(r"#.*", "", blocks))
    return [*re.findall(r"`([^`]*)`", prose(page)), *map(str.strip, commands)]


def text_of(*patterns):
    return "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


@each(WRITTEN)
def test_paths_and_public_names_exist(page):
    text = " ".join(snippets(page))
    folders = "bench|cases|cli|cmake|docs|examples|include|python|src|tests|tools"
    for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w./]*", text):
        assert (ROOT / path).exists()
    declared = set(
        re.findall(r"\w+", text_of("include/bevel/*.h", "cmake/*.cmake", "src/CMakeLists.txt"))
    )
    assert set(re.findall(r"\bbevel_\w+", text)) <= declared
    for module, name in re.findall(r"\bbevel\.(\w+)\.(\w+)", text):
        is_package = (ROOT / "python/bevel" / module / name).is_dir()  # which may load lazily
        if hasattr(bevel, module) and not is_package:
            assert hasattr(getattr(bevel, module), name), name


@each(WRITTEN)
def test_targets_and_flags_exist(page):
    targets = set(re.findall(r"^([\w-]+):", text_of("Makefile"), re.M))
    for snippet in snippets(page):
        if make := re.match(r"make((?: [a-z-]+)*)", snippet):
            assert set(make[1].split()) <= targets
        elif call := re.search(r"(\bbevel|examples/\w+\.py) (.*)", snippet):
            source = text_of("cli/**/*.c" if call[1] == "bevel" else "examples/*.py")
            assert set(re.findall(r"--[\w-]+", call[2])) <= set(re.findall(r'"(--[\w-]+)', source))


def test_the_steps_of_extending_are_those_of_the_tree():
    steps = re.findall(r"\| `([\w/.]+)`: ([^|]*)", text_of("docs/extending.md"))
    assert steps
    for path, names in steps:
        for name in re.findall(r"`([^`]*)`", names):
            assert name in text_of(path), path
