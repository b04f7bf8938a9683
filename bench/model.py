"""A whole recommender beside TorchRec's quantized inference, both with int8 tables and layers."""

import functools
import itertools
import multiprocessing
import re
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import bevel
from bench.harness import Prepared, Race, print_header, print_row, three_digits
from bevel.jagged import KeyedJagged

PACKAGES = ["torch", "torchrec", "fbgemm-gpu-cpu"]

SAMPLES = [1, 16, 128, 2048]
STARTS = 3
PEERS = ["TorchRec", "TorchRec, scripted"]
CLI = Path(__file__).parents[1] / "build" / "bevel"


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_files(folder: Path) -> None:
    """The model for each contender, batches, and the float model's scores of the first of each."""
    warnings.simplefilter("ignore")
    import torch

    import bevel.torch
    from bench import torchrec_models

    torchrec_models.import_torchrec(2)
    from torchrec.fx import symbolic_trace

    model = torchrec_models.float_model()
    bevel.torch.export_dlrm(model, folder / "model.safetensors")
    for samples in SAMPLES:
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


def _prepare(name: str, folder: Path, samples: int, threads: int) -> Prepared:
    arrays, metadata = bevel.io.load(folder / f"{samples}.rotation.safetensors", "copy")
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
    for _ in range(3):  # TorchScript optimises after its first calls
        score(*requests[-1])
    turns = itertools.cycle(requests)
    return Prepared(lambda: score(*next(turns)), lambda out: np.ravel(np.asarray(out)))


def race(folder: Path, threads: int, sizes: Sequence[int]) -> None:
    print(f"\n### MLPerf DLRM-DCNv2, {threads} thread(s)\n\nMilliseconds a request.")
    titles = "vs TorchRec", "vs scripted", "Bevel's error", "TorchRec's error"
    print_header("Samples", "Bevel", *PEERS, *titles)
    names = ["Bevel", *PEERS]
    contenders = {name: functools.partial(_prepare, name, folder) for name in names}
    with Race(contenders, threads, rounds=15, block=0.06, seconds_a_case=3) as contest:
        for samples in sizes:
            result = contest.run(samples)
            exact = bevel.io.load(folder / f"{samples}.rotation.safetensors").arrays["exact"]
            errors = {name: np.abs(out - exact).mean() for name, out in result.outputs.items()}
            if max(errors.values()) > 0.2:  # the logits' deviation is about 0.5
                raise SystemExit(f"the scores of {samples} samples are off by {errors}")
            times = [result.seconds(name) * 1e3 for name in names]
            ratios = [result.speedup("Bevel", [peer]) for peer in PEERS]
            figures = [*times, *ratios, errors["Bevel"], errors[PEERS[0]]]
            print_row(f"{samples:,}", *map(three_digits, figures))


def _start_bevel(folder: Path, threads: int, tables: str) -> tuple[float, float]:
    files = folder / "model.safetensors", folder / "1.safetensors"
    options = "--seconds", "0", "--threads", str(threads), "--tables", tables
    report = subprocess.run([CLI, "score", *files, *options], capture_output=True, check=True)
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


def time_starts(folder: Path, threads: int) -> None:
    print(f"\n### The first score, {threads} thread(s)\n\nA new process, with its file cached.")
    print_header("Program", "Seconds", "After its imports", "Resident MiB")
    for tables in "copy", "prefault", "map":
        runs = [_start_bevel(folder, threads, tables) for _ in range(STARTS)]
        seconds, resident = map(statistics.median, zip(*runs, strict=True))
        print_row(f"`bevel score --tables {tables}`", three_digits(seconds), "-", f"{resident:.0f}")
    starts = [_in_new_process(_start_peer, folder, threads) for _ in range(STARTS)]
    print_row(PEERS[1], *(three_digits(statistics.median(x)) for x in zip(*starts, strict=True)))


def run(thread_counts: Sequence[int], only: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _in_new_process(write_files, folder)
        for threads in thread_counts:
            if sizes := [samples for samples in SAMPLES if only in f"{samples} samples"]:
                race(folder, threads, sizes)
            if only in "first score":
                time_starts(folder, threads)
