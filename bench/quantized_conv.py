"""The distinct convolutions of ResNet-50 and MobileNetV2 at batch 1, and some others:
channels-last, uint8 in and out, with data as for the linear layers. A case gives its channels in
and out, its image, and its kernel (k), stride (s), groups (G) and batch (N). ONNX Runtime runs its
channels-last `QLinearConv`, without the transposes at a model's ends. A † marks a result that is
more than one step from the exact one. FBGEMM's depthwise layers saturate even with VNNI.

Dense 1x1 layers are bound by multiplications. Without VNNI, Bevel needs three instructions for them
where the saturating peers need four, and 3x3 layers of stride 1 gain from Winograd's tiles.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, Result, Values, largest_difference
from bench.plan import Dice, Family, Plan
from bench.quantized import torch_quantized
from bench.tables import Row, Table, over, over_exact
from bevel.quantized import Conv2d, QTensor, choose_parameters, quantize


@dataclass(frozen=True)
class Case:
    channels: int
    columns: int
    side: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1
    batch: int = 1
    group: str = ""

    def __str__(self) -> str:
        words = [f"{self.channels}>{self.columns}", f"{self.side}x{self.side}", f"k{self.kernel}"]
        extras = {"s": self.stride, "G": self.groups, "N": self.batch}
        return ", ".join(words + [f"{name}{n}" for name, n in extras.items() if n > 1])


def _resnet50() -> Iterator[Case]:
    yield Case(3, 64, 224, 7, 2)
    channels, side = 64, 56
    for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        yield Case(channels, width, side)
        yield Case(width, width, side, 3, stride)
        yield Case(channels, 4 * width, side, 1, stride)
        channels, side = 4 * width, side // stride
        yield Case(width, channels, side)
        yield Case(channels, width, side)
        yield Case(width, width, side, 3)


def _mobilenet_v2() -> Iterator[Case]:
    yield from (Case(3, 32, 224, 3, 2), Case(32, 32, 112, 3, groups=32), Case(32, 16, 112))
    channels, side = 16, 112
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for width, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = 6 * channels
            yield from (Case(channels, wide, side), Case(wide, wide, side, 3, stride, wide))
            channels, side = width, side // stride
            yield Case(wide, width, side)
    yield Case(320, 1280, 7)


MODELS = {
    "ResNet-50": list(dict.fromkeys(_resnet50())),
    "MobileNetV2": list(dict.fromkeys(_mobilenet_v2())),
}
OTHERS = [
    Case(256, 256, 14, 3, batch=16),
    Case(512, 512, 7, 3, batch=16),
    Case(1024, 256, 14, batch=16),
    Case(128, 128, 56, 3, groups=32),
    Case(240, 240, 28, 5, groups=240),
    Case(96, 96, 56, 7, groups=96),
    Case(37, 45, 61, 3),
    Case(48, 64, 35, 5),
]


def _draw(dice: Dice) -> Iterator[Case]:
    for kind in ["pointwise", "dense", "depthwise", "pointwise", "dense", "grouped"] * 3:
        side, stride = dice.odd(5, 70), dice.choice([1, 1, 2])
        most = min(4000 // side, 700)
        channels, columns = dice.size(8, most), dice.size(8, most)
        kernel, groups = 1 if kind == "pointwise" else dice.choice([3, 3, 5]), 1
        if kind == "depthwise":
            columns = groups = channels
        elif kind == "grouped":
            groups = dice.size(2, 8)
            channels, columns = channels // groups * groups, columns // groups * groups
        yield Case(channels, columns, side, kernel, stride, groups, dice.size(1, 3))


@dataclass
class Data:
    x: QTensor
    weight: QTensor
    bias: Values
    out_scale: float
    out_zero_point: int = 128


def _data(case: Case) -> Data:
    random = np.random.default_rng(0)
    x = random.standard_normal((case.batch, case.side, case.side, case.channels), np.float32)
    shape = (case.columns, case.channels // case.groups, case.kernel, case.kernel)
    w = random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
    weight = quantize(w, *choose_parameters(w, "int8", 0, symmetric=True), "int8", axis=0)
    qx = quantize(x, *choose_parameters(x))
    qx.values = qx.values.transpose(0, 3, 1, 2)
    return Data(qx, weight, random.standard_normal(case.columns, np.float32), 0.05)


def _bevel(case: Case, threads: int) -> Prepared:
    bevel.set_num_threads(threads)
    d = _data(case)
    layer = Conv2d(d.weight, d.bias, case.stride, case.kernel // 2, groups=case.groups)
    return Prepared(lambda: layer(d.x, d.out_scale, d.out_zero_point), lambda y: y.values)


def _torch_window(case: Case) -> tuple[Any, ...]:
    return [case.stride] * 2, [case.kernel // 2] * 2, [1, 1], case.groups


def _torch_engine(engine: str, case: Case, threads: int) -> Prepared:
    import torch

    machine.limit_torch(threads)
    torch.backends.quantized.engine = engine
    d = _data(case)
    weight = torch_quantized(d.weight)
    ops = torch.ops.quantized
    packed = ops.conv2d_prepack(weight, torch.from_numpy(d.bias), *_torch_window(case))
    x = torch_quantized(d.x).contiguous(memory_format=torch.channels_last)
    run = partial(ops.conv2d.new, x, packed, d.out_scale, d.out_zero_point)
    return Prepared(run, lambda y: y.int_repr().numpy())


def _inductor_kernel(case: Case, threads: int) -> Prepared:
    """The oneDNN operator that Inductor lowers torchao's static int8 convolutions to."""
    import torch

    machine.limit_torch(threads)
    d = _data(case)
    x, scales = torch.from_numpy(d.x.values), torch.from_numpy(d.weight.scale)
    packed = torch.ops.onednn.qconv_prepack(
        torch.from_numpy(d.weight.values),
        *(scales, d.x.scale, d.x.zero_point, *_torch_window(case), list(x.shape)),
    )
    arguments: tuple[Any, ...] = (
        *(x, d.x.scale, d.x.zero_point),
        *(packed, scales, torch.zeros(case.columns, dtype=torch.int64), torch.from_numpy(d.bias)),
        *(*_torch_window(case), d.out_scale, d.out_zero_point, None, "none", [], ""),
    )
    return Prepared(partial(torch.ops.onednn.qconv_pointwise.default, *arguments))


def _onnxruntime(unsigned_weights: bool, case: Case, threads: int) -> Prepared:
    """The channels-last node that its optimizer makes, without the transposes at a model's ends."""
    from onnx import helper

    d = _data(case)
    codes, zero_points = d.weight.values, np.zeros(case.columns, np.int8)
    if unsigned_weights:  # its documented way to exact sums without VNNI
        codes, zero_points = codes.view(np.uint8) ^ 128, zero_points.view(np.uint8) ^ 128
    constants = {
        "sx": np.float32(d.x.scale),
        "zx": np.uint8(d.x.zero_point),
        "w": codes,
        "sw": d.weight.scale,
        "zw": zero_points,
        "sy": np.float32(d.out_scale),
        "zy": np.uint8(d.out_zero_point),
        "bias": np.rint(d.bias / (d.x.scale * d.weight.scale)).astype(np.int32),
    }
    node = helper.make_node(
        "QLinearConv",
        ["x", *constants],
        ["y"],
        domain="com.microsoft",
        channels_last=1,
        strides=[case.stride] * 2,
        pads=[case.kernel // 2] * 4,
        group=case.groups,
    )
    inputs = {"x": d.x.values.transpose(0, 2, 3, 1)}
    model = onnx_peers.build_model([node], inputs, constants, np.uint8)
    prepared = onnx_peers.on_onnxruntime(model, inputs, threads)
    return Prepared(prepared.run, lambda y: y.transpose(0, 3, 1, 2))


PEERS: dict[str, Contender] = {
    "FBGEMM": partial(_torch_engine, "fbgemm"),
    "oneDNN": partial(_torch_engine, "onednn"),
    "QNNPACK": partial(_torch_engine, "qnnpack"),
    "Inductor's oneDNN": _inductor_kernel,
    "ORT u8s8": partial(_onnxruntime, False),
    "ORT u8u8": partial(_onnxruntime, True),
}


OF_MODELS = over(*PEERS).within("both models", *MODELS)
LAYERS = Table(
    "int8 convolution",
    peers=list(PEERS),
    summary=[
        *(over(*PEERS).within(model, model) for model in MODELS),
        OF_MODELS,
        over_exact(*PEERS),
    ],
)


def _exact(case: Case) -> Values:
    """The output's codes, from a matrix product for each tap."""
    d, pad = _data(case), case.kernel // 2
    x = np.pad(d.x.dequantize().transpose(0, 2, 3, 1), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    w = d.weight.dequantize().reshape(case.groups, -1, *d.weight.values.shape[1:])
    y: Any = 0
    for i, j in np.ndindex(case.kernel, case.kernel):
        window = x[:, i : i + case.side : case.stride, j : j + case.side : case.stride]
        pixels = window.reshape(-1, case.groups, w.shape[2]).transpose(1, 0, 2)
        y += pixels @ np.ascontiguousarray(w[..., i, j]).transpose(0, 2, 1)
    y = y.transpose(1, 0, 2).reshape(*window.shape[:3], -1) + d.bias
    codes: Values = np.clip(np.rint(y / d.out_scale) + d.out_zero_point, 0, 255)
    return codes.transpose(0, 3, 1, 2)


def _check(case: Case, result: Result) -> None:
    exact = _exact(case)
    result.saturated = [n for n, y in result.outputs.items() if largest_difference(y, exact) > 1]
    if "Bevel" in result.saturated:
        result.failures["Bevel"] = "its output is wrong"


def run(plan: Plan) -> Iterator[Row]:
    groups = MODELS | {"other": OTHERS}
    listed = [replace(case, group=group) for group, cases in groups.items() for case in cases]
    with plan.race({"Bevel": _bevel, **PEERS}) as race:
        # MobileNetV2 repeats three kinds of layer, so every third would be of one kind.
        for case in plan.cases(LAYERS, listed, _draw, sample=listed[::4]):
            result = race.run(case)
            _check(case, result)
            yield result.row(LAYERS, case)


FAMILY = Family("int8 convolution", __doc__, [LAYERS], run, ["torch", "onnxruntime"])
