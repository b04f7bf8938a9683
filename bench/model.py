"""The model is MLPerf's DLRM-DCNv2 with at most 200,000 rows a table, and generated weights. Ids
are uniform, and requests rotate so that their rows are cold. Both sides have int8 tables and
layers, for which TorchRec's cross layers are rewritten as `nn.Linear`. "Scripted" is the same
quantized model after `torch.fx` and TorchScript. Bevel's C call is timed through `bevel.Model`.

Both sides must read 16 MB of weights for one sample, so that ratio follows how much of a shared L3
cache the benchmark is left.
"""

import functools
import itertools
import re
import statistics
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import bevel
from bench import machine
from bench.harness import Prepared, in_new_process
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure, over
from bevel.jagged import KeyedJagged

STARTS = 3

PEERS = ["TorchRec", "TorchRec, scripted"]
REQUESTS = Table(
    "DLRM from C",
    "An error is the mean distance of the logits from float32's, whose deviation is about 0.5.",
    peers=PEERS,
    unit="ms",
    columns=[over(PEERS[0]), *(figure(name, f"{name}'s error") for name in ("Bevel", PEERS[0]))],
    headline="Serving recommenders",
)
START = Table(
    "The first score",
    "A new process, with its file cached.",
    columns=[
        figure("seconds", "Seconds"),
        figure("after imports", "Of them after its imports"),
        figure("resident", "Resident MiB"),
    ],
)


@dataclass(frozen=True)
class Request:
    samples: int

    def __str__(self) -> str:
        return f"batch {self.samples:,}"


def write_files(folder: Path, sizes: Sequence[int]) -> None:
    """The model for each contender, batches, and the float model's scores of the first of each."""
    warnings.simplefilter("ignore")
    import torch

    import bevel.torch
    from bench import torchrec_models

    torchrec_models.import_torchrec(2)
    from torchrec.fx import symbolic_trace

    model = torchrec_models.float_model()
    for samples in sizes:
        batches = torchrec_models.batches(samples)
        bevel.model.save_batch(folder / f"{samples}.safetensors", *batches[0])
        arrays = {
            "dense": torch.stack([dense for dense, _ in batches]),
            "ids": torch.stack([batch.values() for _, batch in batches]),
            "lengths": batches[0][1].lengths(),
            "exact": model(*batches[0]).flatten(),
        }
        keys = {"keys": " ".join(torchrec_models.KEYS)}
        bevel.io.save(folder / f"{samples}.rotation.safetensors", arrays, keys)
    if (folder / "scripted.pt").exists():
        return
    bevel.torch.export_dlrm(model, folder / "model.safetensors")

    # TorchRec's way to serve without its Python modules: traced, scripted and saved.
    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = torchrec_models.quantize(model)

        def forward(self, dense: torch.Tensor, ids: torch.Tensor, lengths: torch.Tensor) -> Any:
            return self.model(dense, kind(torchrec_models.KEYS, ids, lengths=lengths))

    kind = type(batches[0][1])
    leaves = ["IntNBitTableBatchedEmbeddingBagsCodegen"]
    torch.jit.script(symbolic_trace(Flat(), leaf_modules=leaves)).save(str(folder / "scripted.pt"))


@functools.lru_cache(1)
def _peer(name: str, folder: Path, threads: int) -> Callable[[list[str], Any, Any, Any], Any]:
    """Each works out its offsets anew from the lengths, as a server must."""
    import torch

    from bench import torchrec_models

    kind = torchrec_models.import_torchrec(threads).KeyedJaggedTensor
    if name == "TorchRec":
        model = torchrec_models.quantize(torchrec_models.float_model())
        return lambda keys, dense, ids, lengths: model(dense, kind(keys, ids, lengths=lengths))
    scripted = torch.jit.load(folder / "scripted.pt")  # type: ignore[no-untyped-call]
    return lambda keys, dense, ids, lengths: scripted(dense, ids, lengths)


@functools.lru_cache(1)
def _bevel_model(folder: Path) -> bevel.Model:
    return bevel.Model(folder / "model.safetensors")


def _prepare(name: str, folder: Path, case: Request, threads: int) -> Prepared:
    arrays, metadata = bevel.io.load(folder / f"{case.samples}.rotation.safetensors", "copy")
    keys = metadata["keys"].split()
    requests: list[tuple[Any, ...]]
    score: Callable[..., Any]
    if name == "Bevel":  # through a thin wrapper: the C call checks the whole batch each time
        bevel.set_num_threads(threads)
        score, batches = _bevel_model(folder).score, arrays["ids"]
        batches = [KeyedJagged(keys, ids, arrays["lengths"]) for ids in batches]
        requests = list(zip(arrays["dense"], batches, strict=True))
    else:
        import torch

        score = _peer(name, folder, threads)
        dense, ids, lengths = (torch.from_numpy(arrays[key]) for key in ("dense", "ids", "lengths"))
        requests = [(keys, *pair, lengths) for pair in zip(dense, ids, strict=True)]
    for _ in range(2 * (name == PEERS[1])):  # TorchScript optimises during its first calls
        score(*requests[-1])
    turns = itertools.cycle(requests)
    return Prepared(lambda: score(*next(turns)), lambda out: np.ravel(np.asarray(out)))


def _race(plan: Plan, folder: Path, cases: Sequence[Request]) -> Iterator[Row]:
    contenders = {name: functools.partial(_prepare, name, folder) for name in REQUESTS.contenders}
    with plan.race(contenders, rounds=11, block=0.05, seconds_a_case=3) as race:
        for case in cases:
            result = race.run(case)
            exact = bevel.io.load(folder / f"{case.samples}.rotation.safetensors").arrays["exact"]
            errors = {name: float(np.abs(y - exact).mean()) for name, y in result.outputs.items()}
            if not all(error < 0.2 for error in errors.values()):
                result.failures["Bevel"] = f"the scores are off by {errors}"
            yield result.row(REQUESTS, case, **errors)


def _start_bevel(folder: Path, threads: int, tables: str) -> tuple[float, float]:
    files = folder / "model.safetensors", folder / "1.safetensors"
    options = "--seconds", "0", "--threads", str(threads), "--tables", tables
    command = [machine.CLI, "score", *files, *options]
    report = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    figures = dict(re.findall(r"^(.*): +([\d.]+)", report.stderr.decode(), re.M))
    return float(figures["first score"]), float(figures["resident"])


def _start_peer(folder: Path, threads: int) -> tuple[float, float, float]:
    """Seconds to the first score, those of them after the imports, and resident MiB."""
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    import torch

    from bench import torchrec_models

    torchrec_models.import_torchrec(threads)
    imported = time.perf_counter()
    arrays = bevel.io.load(folder / "1.safetensors").arrays
    inputs = (torch.from_numpy(arrays[name]) for name in ("dense", "ids", "lengths"))
    _peer(PEERS[1], folder, threads)([], *inputs)
    now = time.perf_counter()
    resident = Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]
    return now - start, now - imported, int(resident) / 1024


def _time_starts(folder: Path, threads: int) -> Iterator[Row]:
    for tables in "copy", "prefault", "map":
        runs = [_start_bevel(folder, threads, tables) for _ in range(STARTS)]
        seconds, resident = map(statistics.median, zip(*runs, strict=True))
        figures = {"seconds": seconds, "resident": resident}
        yield Row(START.title, f"bevel score --tables {tables}", figures=figures)
    peer = in_new_process(_start_peer, folder, threads, method="spawn")  # once, as it takes long
    figures = dict(zip(["seconds", "after imports", "resident"], peer, strict=True))
    yield Row(START.title, PEERS[1], figures=figures)


def _draw(dice: Dice) -> list[Request]:
    return [Request(dice.odd(*samples)) for samples in [(2, 7), (8, 63), (64, 400)]]


def run(plan: Plan) -> Iterator[Row]:
    folder, listed = plan.scratch / "dlrm", [Request(n) for n in (1, 16, 128, 2048)]
    folder.mkdir(exist_ok=True)
    cases = plan.cases(REQUESTS, listed, _draw, sample=listed[:3])
    sizes = {case.samples for case in cases} | ({1} if plan.wants(START) else set())
    if missing := [n for n in sizes if not (folder / f"{n}.rotation.safetensors").exists()]:
        in_new_process(write_files, folder, missing)
    yield from _race(plan, folder, cases)
    if plan.wants(START):
        yield from _time_starts(folder, plan.threads)


FAMILY = Family(
    "A recommender from C", __doc__, [REQUESTS, START], run, ["torch", "torchrec", "fbgemm-gpu-cpu"]
)
