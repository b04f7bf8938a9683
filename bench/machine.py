"""What a benchmark says about the machine and the peers."""

import importlib.metadata
import json
import math
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path

import bevel

_CLI = Path(__file__).parents[1] / "build" / "bevel"


def describe(packages: Iterable[str]) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{names[0] if names else platform.machine()}, tier {bevel.info()['isa']}; {versions}"


def ceiling(name: str, threads: int) -> float:
    """One of the ceilings that ``bevel bench`` measures, in operations or bytes a second."""
    options = ["--only", f"ceiling {name}", "--isa", bevel.info()["isa"], "--threads", str(threads)]
    output = subprocess.run(
        [str(_CLI), "bench", "--json", *options], capture_output=True, check=False
    )
    rows = json.loads(output.stdout)["results"]
    return float(rows[0]["rate"]) * 1e9 if rows else math.nan


def limit_torch(threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
