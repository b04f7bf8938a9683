"""What a benchmark needs to know of the machine."""

import importlib.metadata
import json
import math
import os
import platform
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
CLI = ROOT / "build" / "bevel"


def _find(pattern: str, path: str) -> str:
    found = Path(path).exists() and re.search(pattern, Path(path).read_text(), re.M)
    return found[1] if found else ""


def processor() -> str:
    def cpu(field: str) -> str:
        return _find(rf"^{field}\s*: (.*)", "/proc/cpuinfo")

    name = cpu("model name") or platform.machine()
    if cpu("cpu family"):  # a virtual machine may name no model
        name += f" (family {cpu('cpu family')}, model {cpu('model')})"
    virtual = "virtual " * ("hypervisor" in cpu("flags"))
    return f"{len(os.sched_getaffinity(0))} {virtual}cores of {name}"


def memory() -> str:
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    huge = _find(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled") or "never"
    return f'{gibibytes:.0f} GiB, with transparent huge pages on "{huge}"'


def version(package: str) -> str | None:
    """None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def ceiling(name: str, threads: int) -> float:
    """One of the ceilings that ``bevel bench`` measures, in operations or bytes a second."""
    import bevel  # not on import, since a worker may have to load another build

    options = ["--only", f"ceiling {name}", "--isa", bevel.info()["isa"], "--threads", str(threads)]
    output = subprocess.run([CLI, "bench", "--json", *options], capture_output=True, check=False)
    rows = json.loads(output.stdout)["results"]
    return float(rows[0]["rate"]) * 1e9 if rows else math.nan


def limit_torch(threads: int) -> None:
    """Also binds its helper threads to cores other than the first. Unbound, they at times wake on
    the caller's core and stay there, and then each call takes a time slice."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    others, before = sorted(os.sched_getaffinity(0))[1:], set(os.listdir("/proc/self/task"))
    torch.ones(threads << 16)  # starts them
    for thread, core in zip(set(os.listdir("/proc/self/task")) - before, others, strict=False):
        os.sched_setaffinity(int(thread), [core])


def move_to_first_core() -> None:
    """Without staying bound, which new threads would inherit."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    os.sched_setaffinity(0, allowed)
