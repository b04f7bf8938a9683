"""ResNet-18 and ResNet-50 whole, in static int8, beside torch's and ONNX Runtime's.

All are calibrated on the same crops. ``--only agreement`` compares them with float32 and times
nothing. The weights are timm's, from the Hugging Face hub.
"""

import copy
import logging
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, Race, Values, print_header, print_row, three_digits

PACKAGES = ["torch", "onnxruntime", "timm"]
MODELS = ["resnet18.a1_in1k", "resnet50.a1_in1k"]
CALIBRATION_CROPS, HELD_OUT_CROPS = 4, 16  # of each photograph

ENGINES = ["x86", "onednn"]
# Without VNNI, u8s8 saturates. The other two are the remedies that ONNX Runtime documents.
RECIPES = {
    "ORT u8s8": ("QInt8", False),
    "ORT u8s8, 7-bit weights": ("QInt8", True),
    "ORT u8u8": ("QUInt8", False),
}


@dataclass(frozen=True)
class Case:
    folder: Path
    batch: int

    def __str__(self) -> str:
        return f"{self.folder.name}, batch {self.batch}"

    def images(self) -> Values:
        images: Values = np.load(self.folder / "images.npy")
        return images[:: len(images) // self.batch][: self.batch].copy()


def _convert_for_onnxruntime(model: Any, batches: Sequence[Any], folder: Path) -> None:
    import torch
    from onnxruntime import quantization

    exported, ready = str(folder / "exported.onnx"), str(folder / "float.onnx")
    torch.onnx.export(
        model, (batches[0],), exported, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False
    )
    quantization.quant_pre_process(exported, ready, skip_symbolic_shape=True)
    for name, (weight_type, reduce_range) in RECIPES.items():
        feeds = ({"x": batch.numpy()} for batch in batches)
        quantization.quantize_static(
            ready,
            str(folder / f"{name}.onnx"),
            SimpleNamespace(get_next=partial(next, feeds, None)),
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType[weight_type],
        )


def _convert_for_torch(model: Any, batches: Sequence[Any], folder: Path) -> None:
    import torch
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    for engine in ENGINES:
        torch.backends.quantized.engine = engine
        mapping = get_default_qconfig_mapping(engine)
        observed = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (batches[0],))
        for batch in batches:
            observed(batch)
        traced = torch.jit.trace(quantize_fx.convert_fx(observed), batches[0])  # type: ignore[no-untyped-call]
        torch.jit.save(torch.jit.freeze(traced.eval()), folder / f"{engine}.pt")


def convert(name: str, folder: Path) -> None:
    """Write each contender's model, the held-out crops and their float32 logits."""
    import timm
    import torch

    from bench import photographs
    from bevel.torch._static import quantize_static

    folder.mkdir(exist_ok=True)
    model = timm.create_model(name, pretrained=True).eval()
    batches = photographs.crops(photographs.CALIBRATION, CALIBRATION_CROPS).split(4)  # type: ignore[no-untyped-call]
    images = photographs.crops(photographs.HELD_OUT, HELD_OUT_CROPS)
    logging.disable(logging.WARNING)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        np.save(folder / "images.npy", images)
        np.save(folder / "logits.npy", torch.cat([model(x) for x in images.split(4)]))  # type: ignore[no-untyped-call]
        torch.save(
            quantize_static(model, batches, progress=False).state_dict(), folder / "bevel.pt"
        )
        _convert_for_onnxruntime(model, batches, folder)
        _convert_for_torch(model, batches, folder)


def _bevel(folder: Path, images: Values, threads: int) -> Prepared:
    import torch

    import bevel
    from bevel.torch._static import QuantizedModel

    machine.limit_torch(threads)
    bevel.set_num_threads(threads)
    model = QuantizedModel(torch.load(folder / "bevel.pt"))
    return Prepared(partial(model, torch.from_numpy(images)))


def _torch(engine: str, folder: Path, images: Values, threads: int) -> Prepared:
    import torch

    machine.limit_torch(threads)
    torch.backends.quantized.engine = engine
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.load(folder / f"{engine}.pt")  # type: ignore[no-untyped-call]
    return Prepared(partial(model, torch.from_numpy(images)))


def _onnxruntime(recipe: str, folder: Path, images: Values, threads: int) -> Prepared:
    model = (folder / f"{recipe}.onnx").read_bytes()
    return onnx_peers.on_onnxruntime(model, {"x": images}, threads)


TORCH = {f"torch {engine}": partial(_torch, engine) for engine in ENGINES}
ORT = {recipe: partial(_onnxruntime, recipe) for recipe in RECIPES}
LOADERS = {"Bevel": partial(_bevel), **TORCH, **ORT}


def _contend(name: str, case: Case, threads: int) -> Prepared:
    prepared = LOADERS[name](case.folder, case.images(), threads)
    for _ in range(2):  # TorchScript optimizes during its first calls
        prepared.run()
    return prepared


def agreement(folder: Path, threads: int) -> None:
    """For each held-out photograph: crops with float32's top class, and the logits' RMS error."""
    from bench.photographs import HELD_OUT

    images, exact = np.load(folder / "images.npy"), np.load(folder / "logits.npy")
    batch = np.empty_like(images[:HELD_OUT_CROPS])
    logits = {}
    for name, load in LOADERS.items():
        prepared, parts = load(folder, batch, threads), []
        for crops in np.split(images, len(HELD_OUT)):
            batch[:] = crops
            parts.append(prepared.to_numpy(prepared.run()))
        logits[name] = np.concatenate(parts)

    print(f"\n### {folder.name} beside float32\n\nTop-1 agreement, and RMS error of the logits.")
    print_header("Photograph", *logits)
    rows = dict(zip(HELD_OUT, np.split(np.arange(len(exact)), len(HELD_OUT)), strict=True))
    for title, at in (rows | {"All": np.arange(len(exact))}).items():
        cells = (
            f"{np.sum(y[at].argmax(1) == exact[at].argmax(1))}/{len(at)}, "
            f"{np.sqrt(np.mean(np.square(y[at] - exact[at]))):.3f}"
            for y in logits.values()
        )
        print_row(title, *cells)


def race(cases: Sequence[Case], threads: int) -> None:
    print(f"\n### {threads} thread(s)\n\nMilliseconds a batch.")
    print_header("Model", *LOADERS, "vs torch", "vs ORT")
    contenders: dict[str, Contender] = {name: partial(_contend, name) for name in LOADERS}
    with Race(contenders, threads, rounds=9, block=0.1, seconds_a_case=4) as contest:
        for case in cases:
            result = contest.run(case)
            times = (three_digits(result.seconds(name) * 1e3) for name in LOADERS)
            ratios = (f"{result.speedup('Bevel', peers):.2f}" for peers in (TORCH, ORT))
            print_row(str(case), *times, *ratios)


def run(thread_counts: Sequence[int], only: str) -> None:
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in MODELS]
        cases = [Case(f, n) for f in folders for n in (1, 16) if only in str(Case(f, n))]
        compared = [folder for folder in folders if only in f"{folder.name} agreement"]
        for folder in {*compared, *(case.folder for case in cases)}:
            convert(folder.name, folder)
        for threads in thread_counts if cases else []:
            race(cases, threads)
        for folder in compared:
            agreement(folder, max(thread_counts))
