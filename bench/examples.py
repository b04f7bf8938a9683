"""What the programs in `examples/` print, with trained weights and real data. The last two read
their files from the folder that `BEVEL_DATA` names.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench import machine
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure, over

_FOUR_PLACES = "{:.4f}".format
MINILM = Table(
    "all-MiniLM-L6-v2 in int8",
    """`python -m bench.minilm_int8 /usr/share/common-licenses/GPL-3`, with the three models
    taking turns in one process. Cosines are against float32.""",
    peers=["float32", "torch int8"],
    unit="ms",
    columns=[
        over("float32"),
        figure("Bevel int8 mean", "Mean cosine", _FOUR_PLACES),
        figure("Bevel int8 least", "Least", _FOUR_PLACES),
        figure("torch int8 mean", "torch's mean cosine", _FOUR_PLACES),
        figure("torch int8 least", "Least", _FOUR_PLACES),
    ],
)
ALIKED = Table(
    "ALIKED's encoder",
    """`python examples/deform_aliked.py aliked-n16.safetensors`, on a 512 x 576 photograph. The
    weights are by Zhao, Wu, Chen, Chen, Xu and Li (2023).""",
    peers=["stock torch"],
    unit="ms",
)
ACCURACY = Table(
    "A recommender's accuracy",
    """`python examples/train_recommender.py transactions_sample.csv.gz --user household_id --item
    product_id`, on 75,000 purchases of 84.51°'s Complete Journey 2.0, as packaged by Brad Boehmke
    and Steven M. Mortimer. The AUC is of held-out purchases, one drawn from each household, against
    20 random items each. In C, the layers are int8 too.""",
    columns=[figure("AUC", "AUC", _FOUR_PLACES), figure("size", "File, KiB")],
)


def _printed(plan: Plan, pattern: str, program: str, *arguments: str | Path) -> list[list[str]]:
    """The groups of each line that matches."""
    flags = ["-P"] if program.startswith("bench/") else []  # or bench/random.py hides Python's
    command = [sys.executable, *flags, machine.ROOT / program, *arguments]
    settings = {
        "OMP_NUM_THREADS": str(plan.threads),
        "BEVEL_NUM_THREADS": str(plan.threads),
    }
    output = subprocess.check_output(
        list(map(str, command)), cwd=plan.scratch, env=os.environ | settings, text=True
    )
    if not (lines := re.findall(f"^{pattern}$", output, re.M)):
        raise ValueError(f"{program} printed no figures:\n{output}")
    return lines


def _race_row(table: Table, case: str, milliseconds: dict[str, str]) -> Row:
    seconds = {name: float(time) / 1e3 for name, time in milliseconds.items()}
    speedups = {peer: seconds[peer] / seconds["Bevel"] for peer in table.peers}
    return Row(table.title, case, seconds=seconds, speedups=speedups)


def _minilm(plan: Plan) -> Iterator[Row]:
    pattern = r"(float32|\w+ int8) +(\S+) +\S+x +(\S+) +(\S+)"
    lines = _printed(plan, pattern, "bench/minilm_int8.py", "/usr/share/common-licenses/GPL-3")
    milliseconds = {name.replace("Bevel int8", "Bevel"): time for name, time, _, _ in lines}
    row = _race_row(MINILM, "GPL-3", milliseconds)
    for name, _, mean, least in lines:
        row.figures |= {f"{name} mean": float(mean), f"{name} least": float(least)}
    yield row


def data_path(name: str) -> Path:
    if not os.environ.get("BEVEL_DATA"):
        raise FileNotFoundError(f"BEVEL_DATA does not name a folder with {name}")
    return Path(os.environ["BEVEL_DATA"], name).resolve()


def _aliked(plan: Plan) -> Iterator[Row]:
    weights, pattern = (
        data_path("aliked/aliked-n16.safetensors"),
        r"(\D+?) +(\S+) ms -> +(\S+) ms.*",
    )
    for part, before, after in _printed(plan, pattern, "examples/deform_aliked.py", weights):
        yield _race_row(ALIKED, part, {"Bevel": after, "stock torch": before})


def _accuracy(plan: Plan) -> Iterator[Row]:
    purchases = data_path("completejourney/transactions_sample.csv.gz")
    columns = "--user", "household_id", "--item", "product_id"
    pattern = r"(.*, in \w+) +(\S+)(?:.*, (\S+) KiB)?"
    for name, auc, size in _printed(
        plan, pattern, "examples/train_recommender.py", purchases, *columns
    ):
        figures = {"AUC": float(auc)} | ({"size": float(size.replace(",", ""))} if size else {})
        yield Row(ACCURACY.title, name, figures=figures)


def run(plan: Plan) -> Iterator[Row]:
    for table, measure in (MINILM, _minilm), (ALIKED, _aliked), (ACCURACY, _accuracy):
        if plan.wants(table):
            yield from measure(plan)


FAMILY = Family(
    "The examples",
    __doc__,
    [MINILM, ALIKED, ACCURACY],
    run,
    ["torch", "torchvision", "transformers"],
    passes=["listed"],
)
