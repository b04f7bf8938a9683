"""Files that earlier versions saved open, and give the results that they gave then."""

import inspect
import json
import re
import sys
from pathlib import Path

import pytest
from formats import FORMATS, RESULTS, SAVED, results

import bevel
from bevel._formats import check_format


@pytest.mark.parametrize("name", sorted({*FORMATS, *(path.name for path in SAVED.iterdir())}))
def test_a_saved_file_gives_its_results(name):
    assert (SAVED / name).exists(), "run `make record` and commit the result"
    recorded = json.loads((RESULTS / f"{name}.json").read_text())
    assert results(name, FORMATS[name].open(SAVED / name)) == recorded


def test_no_pickle_names_a_private_module():
    """Or that module could never be renamed."""
    for path in [*SAVED.glob("*.pickle"), *SAVED.glob("*.pt")]:
        assert not re.findall(rb"bevel[.a-z]*\._\w+", path.read_bytes()), path.name
    for module in bevel.embedding, bevel.jagged, bevel.quantized, bevel.torch:
        assert {getattr(module, name).__module__ for name in module.__all__} == {module.__name__}


def test_every_versioned_format_has_a_saved_file(monkeypatch):
    """Opening the files must reach each line of the package that checks a format's version."""
    unreached = {
        f"{path}:{number}"
        for path in Path(bevel.__file__).parent.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.match(r" +check_format\(", line)
    }
    assert unreached

    def note_caller(*arguments):
        caller = inspect.currentframe().f_back
        unreached.discard(f"{caller.f_code.co_filename}:{caller.f_lineno}")
        check_format(*arguments)

    for name, module in sys.modules.copy().items():
        if name.startswith("bevel.") and hasattr(module, "check_format"):
            monkeypatch.setattr(module, "check_format", note_caller)
    for name, format in FORMATS.items():
        format.open(SAVED / name)
    assert not unreached, "add an entry to formats.py, and run `make record`"
