"""Other programs, with their output as text."""

import os
import subprocess
import sys


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(source, **environment):
    return run(sys.executable, "-c", source, env=os.environ | environment, timeout=120)


def python_output(source, **environment):
    return output_of(sys.executable, "-c", source, env=os.environ | environment)


_MEASURED = """
import contextlib, mmap, pathlib
def resident(): return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
@contextlib.contextmanager
def measured():
    before = resident()
    yield
    print(resident() - before)
"""


def resident_changes(source):
    """The bytes that each `with measured():` adds. It takes a new process, since khugepaged fills
    in the arrays of earlier tests at any time."""
    return [int(line) for line in python_output(_MEASURED + source).split()]
