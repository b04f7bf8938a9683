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
