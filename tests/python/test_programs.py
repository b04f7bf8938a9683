"""The command and the examples, run as their users would."""

import json
import re
import runpy
import sys

import pytest
from processes import run

import bevel


def test_info_agrees_with_python(root):
    assert re.search(
        rf"^tier: +{bevel.info()['isa']}$", run(root / "build/bevel", "info").stdout, re.M
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["frobnicate"], "unknown command"),
        (["check", "--threads", "0"], "--threads takes"),
        (["check", "--isa"], "a value must follow"),
        (["check", "--isa", "mmx"], "unknown tier 'mmx'"),
        (["bench", "--only", "nothing"], "no operator's name holds"),
    ],
)
def test_bad_usage_is_named(root, words, message):
    result = run(root / "build/bevel", *words)
    assert result.returncode != 0
    assert message in result.stderr


def test_bench_prints_json(root):
    result = run(root / "build/bevel", "bench", "--json", "--only", "ceiling", "--threads", "1")
    assert {row["tier"] for row in json.loads(result.stdout)["results"]} == set(
        bevel.info()["available_isas"]
    )


def test_minilm_ranks_lines_without_torch(root, tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text(
        "The train to Lyon leaves at nine.\n\n"
        "Knead the dough and let it rise for an hour.\n"
        "Interest rates \x1b[31m rose again in March.\n"
    )
    start = """if True:
        import runpy, sys
        sys.modules.update(torch=None, transformers=None, onnx=None)  # importing them now fails
        runpy.run_path(sys.argv.pop(1), run_name="__main__")"""
    arguments = root / "examples/rank_lines.py", file, "how to bake bread"
    result = run(sys.executable, "-c", start, *arguments)
    assert result.returncode == 0, result.stderr
    assert "line 3: Knead" in result.stdout.splitlines()[0]
    assert "\x1b" not in result.stdout


def test_minilm_in_int8_agrees_with_float32(root, tmp_path):
    (file := tmp_path / "notes.txt").write_text("The train to Lyon leaves at nine.\nKnead it.")
    result = run(sys.executable, "-m", "bench.minilm_int8", file, cwd=root)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Bevel int8 .*x +(\S+)", result.stdout)[1]) >= 0.99


def test_text_files_as_people_save_them(root, tmp_path):
    read_lines, file = (
        runpy.run_path(str(root / "examples/rank_lines.py"))["read_lines"],
        tmp_path / "text",
    )
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            file.write_bytes(newline.join(["café ", "", "tea"]).encode(encoding))
            assert read_lines(file, None) == {1: "café", 3: "tea"}
    file.write_bytes("café".encode("cp1252"))
    assert read_lines(file, "cp1252") == {1: "café"}
    for content, words in [
        (b"caf\xe9 ", "byte 3 is not utf-8"),
        (b"t\0e\0", "NUL"),
        (b" \n", "no text"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            read_lines(file, None)
