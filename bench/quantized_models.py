"""The models are timm's `resnet18.a1_in1k` and `resnet50.a1_in1k` from the Hugging Face hub, from a
float32 NCHW batch of 224x224 to float32 logits. All are calibrated on the same 20 crops of five
photographs. torch runs its FX quantization with each engine's default settings, traced and frozen.
ONNX Runtime runs its `quantize_static` (QDQ, per channel, MinMax) with signed weights, which
saturate without VNNI, and with the two remedies that it documents. Its other calibration methods,
and PT2E under Inductor, are not raced.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, Values, in_new_process, side_by_side
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure, over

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


def _convert_for_bevel(model: Any, batches: Sequence[Any], folder: Path) -> None:
    import torch

    from bevel.torch import quantize_static

    torch.save(quantize_static(model, batches, progress=False).state_dict(), folder / "bevel.pt")


def _save_held_out(model: Any, _: Sequence[Any], folder: Path) -> None:
    """The crops, and their float32 logits."""
    import torch

    from bench import photographs

    images = photographs.crops(photographs.HELD_OUT, HELD_OUT_CROPS)
    np.save(folder / "images.npy", images)
    np.save(folder / "logits.npy", torch.cat([model(x) for x in images.split(4)]))  # type: ignore[no-untyped-call]


def _write(step: Callable[[Any, Sequence[Any], Path], None], folder: Path) -> None:
    import timm

    import bevel
    from bench import photographs

    machine.limit_torch(1)
    bevel.set_num_threads(1)
    folder.mkdir(exist_ok=True)
    model = timm.create_model(folder.name, pretrained=True).eval()
    batches = photographs.crops(photographs.CALIBRATION, CALIBRATION_CROPS).split(4)  # type: ignore[no-untyped-call]
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        step(model, batches, folder)


def _convert(folders: Iterable[Path]) -> None:
    """Fills the folders that an earlier pass has not. Each is named after its model."""
    missing = sorted({folder for folder in folders if not (folder / "ready").exists()})
    steps = _convert_for_torch, _convert_for_onnxruntime, _save_held_out, _convert_for_bevel
    side_by_side(partial(_write, step, folder) for step in steps for folder in missing)
    for folder in missing:
        (folder / "ready").touch()


def _bevel(folder: Path, images: Values, threads: int) -> Prepared:
    import torch

    import bevel
    from bevel.torch import QuantizedModel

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


OVER_TORCH, OVER_ORT = over(*TORCH, title="torch"), over(*ORT, title="ORT")
SPEED = Table(
    "int8 ResNets",
    peers=[*TORCH, *ORT],
    unit="ms",
    columns=[OVER_TORCH, OVER_ORT],
    summary=[OVER_TORCH, OVER_ORT],
)
AGREEMENT = Table(
    "Agreement with float32",
    """Measured on 16 crops each of ten other photographs from scikit-image and matplotlib. Most of
    these scenes show no ImageNet class, so this is no estimate of accuracy on ImageNet.""",
    columns=[
        figure("same", "Crops of 160 with float32's top class", "{:.0f}".format),
        figure("error", "RMS error of the logits"),
    ],
)


def _contend(name: str, case: Case, threads: int) -> Prepared:
    prepared = LOADERS[name](case.folder, case.images(), threads)
    if name in TORCH:
        prepared.run()  # TorchScript optimizes during its first two calls
    return prepared


def _agreement(folder: Path, threads: int) -> list[Row]:
    images, exact = np.load(folder / "images.npy"), np.load(folder / "logits.npy")
    batch, rows = np.empty_like(images[:4]), []
    for name, load in LOADERS.items():
        prepared, parts = load(folder, batch, threads), []
        for crops in np.split(images, len(images) // len(batch)):
            batch[:] = crops
            parts.append(prepared.to_numpy(prepared.run()))
        logits = np.concatenate(parts)
        figures = {
            "same": float(np.sum(logits.argmax(1) == exact.argmax(1))),
            "error": float(np.sqrt(np.mean(np.square(logits - exact)))),
        }
        rows.append(Row(AGREEMENT.title, name, folder.name, figures=figures))
    return rows


def run(plan: Plan) -> Iterator[Row]:
    folders = [plan.scratch / name for name in MODELS]
    listed = [Case(folder, batch) for folder in folders for batch in (1, 16)]

    def draw(dice: Dice) -> list[Case]:
        return [Case(folder, dice.odd(2, 5)) for folder in folders]

    cases = plan.cases(SPEED, listed, draw, sample=listed[::2])
    compared = [plan.scratch / name for name in plan.cases(AGREEMENT, MODELS, sample=[])]
    _convert([*compared, *(case.folder for case in cases)])
    contenders: dict[str, Contender] = {name: partial(_contend, name) for name in LOADERS}
    with plan.race(contenders, block=0.05, seconds_a_case=4) as race:
        for case in cases:
            yield race.run(case).row(SPEED, case)
    for folder in compared:
        yield from in_new_process(_agreement, folder, plan.threads)


FAMILY = Family(
    "Whole models in int8", __doc__, [SPEED, AGREEMENT], run, ["torch", "onnxruntime", "timm"]
)
