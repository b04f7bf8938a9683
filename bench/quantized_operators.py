"""Inputs are uint8, and outputs are held within one step of each peer's. Bevel gets NumPy arrays,
and beside them torch tensors, whose results cost more to make, so that short calls can lose.
ONNX Runtime gets NHWC shapes for its channels-last operators.
ReLU is a copy in both Bevel and torch. `bevel bench --only quantized_` gives large cases as a share
of the memory ceiling.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, Values, largest_difference
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure, over, times
from bevel import quantized

SMALL, DEEP, WIDE, BATCH = (1, 16, 8, 8), (1, 256, 14, 14), (1, 64, 112, 112), (8, 120, 28, 28)
IMAGES = [SMALL, DEEP, WIDE, BATCH]
TOKENS = [(1, 8, 64), (1, 197, 768), (8, 128, 384)]
PHOTO, VOLUME = (1, 3, 224, 224), (1, 32, 16, 28, 28)
IN, OUT, UNIT = (0.05, 120), (0.11, 101), (1 / 256, 0)  # scales and zero points


@dataclass
class Operands:
    """In one library's types. ``module`` has that library's functions of torch.nn.functional."""

    module: Any
    x: Any
    y: Any
    gate: Any  # one code for each channel
    floats: Any
    of_channels: Any
    of_columns: Any
    ops: Any = None  # torch.ops.quantized


Call = Callable[[Operands], Any]


@dataclass
class Operator:
    group: str
    shapes: Sequence[tuple[int, ...]]
    ours: Call
    theirs: Call | None = None  # where the call differs in torch
    # Its type, its inputs (a name stands for codes and their parameters) and its attributes.
    onnx: tuple[str, Sequence[Any], dict[str, Any]] | None = field(default=None)


def _window(size: int, stride: int, pad: int, dims: int = 2) -> dict[str, Any]:
    return {"kernel_shape": [size] * dims, "strides": [stride] * dims, "pads": [pad] * 2 * dims}


def _norm(name: str, *first: Any) -> tuple[Call, Call]:
    return (
        lambda o: getattr(quantized, name)(o.x, *first, *OUT, o.of_channels, o.of_channels),
        lambda o: getattr(o.ops, name).default(
            o.x, *first, o.of_channels, o.of_channels, 1e-5, *OUT
        ),
    )


q, ELEMENTWISE, POOLING, RESIZING, NORMS, OTHER = (
    quantized,
    "elementwise",
    "pooling",
    "resizing",
    "norms",
    "other",
)
OPERATORS = {
    "add": Operator(
        ELEMENTWISE,
        IMAGES,
        lambda o: q.add(o.x, o.y, *OUT),
        lambda o: o.ops.add.default(o.x, o.y, *OUT),
        ("QLinearAdd", ["x", "y", OUT], {}),
    ),
    "add + ReLU": Operator(
        ELEMENTWISE,
        [DEEP, WIDE],
        lambda o: q.add(o.x, o.y, *OUT, True),
        lambda o: o.ops.add_relu.default(o.x, o.y, *OUT),
    ),
    "mul": Operator(
        ELEMENTWISE,
        [DEEP, WIDE],
        lambda o: q.mul(o.x, o.y, *OUT),
        lambda o: o.ops.mul.default(o.x, o.y, *OUT),
        ("QLinearMul", ["x", "y", OUT], {}),
    ),
    "mul by channel": Operator(
        ELEMENTWISE,
        IMAGES,
        lambda o: q.mul(o.x, o.gate, *OUT),
        lambda o: o.ops.mul.default(o.x, o.gate, *OUT),
        ("QLinearMul", ["x", "gate", OUT], {}),
    ),
    "relu": Operator(ELEMENTWISE, IMAGES, lambda o: o.module.relu(o.x), lambda o: o.x.relu()),
    "sigmoid": Operator(
        ELEMENTWISE,
        IMAGES,
        lambda o: q.sigmoid(o.x, *UNIT),
        lambda o: o.x.sigmoid(),
        ("QLinearSigmoid", ["x", UNIT], {}),
    ),
    "hardswish": Operator(
        ELEMENTWISE,
        [DEEP, WIDE],
        lambda o: q.hardswish(o.x, *OUT),
        lambda o: o.ops.hardswish.default(o.x, *OUT),
    ),
    "gelu": Operator(ELEMENTWISE, TOKENS, lambda o: q.gelu(o.x, *IN), lambda o: o.module.gelu(o.x)),
    "cat": Operator(
        ELEMENTWISE,
        IMAGES,
        lambda o: q.cat([o.x, o.y], 1, *OUT),
        lambda o: o.ops.cat.default([o.x, o.y], 1, *OUT),
        ("QLinearConcat", [OUT, "x", "y"], {}),
    ),
    "max pool 3/2": Operator(
        POOLING,
        IMAGES,
        lambda o: o.module.max_pool2d(o.x, 3, 2, 1),
        onnx=("MaxPool", [], _window(3, 2, 1)),
    ),
    "max pool 2/2": Operator(
        POOLING,
        [DEEP, WIDE, PHOTO],
        lambda o: o.module.max_pool2d(o.x, 2),
        onnx=("MaxPool", [], _window(2, 2, 0)),
    ),
    "max pool 3-D": Operator(
        POOLING,
        [VOLUME],
        lambda o: o.module.max_pool3d(o.x, 2),
        onnx=("MaxPool", [], _window(2, 2, 0, 3)),
    ),
    "avg pool 2/2": Operator(
        POOLING,
        IMAGES,
        lambda o: o.module.avg_pool2d(o.x, 2),
        onnx=("QLinearAveragePool", ["x", IN], _window(2, 2, 0)),
    ),
    "avg pool 3/1": Operator(
        POOLING,
        [DEEP, BATCH],
        lambda o: o.module.avg_pool2d(o.x, 3, 1, 1),
        onnx=("QLinearAveragePool", ["x", IN], _window(3, 1, 1) | {"count_include_pad": 1}),
    ),
    "avg pool 3-D": Operator(
        POOLING,
        [VOLUME],
        lambda o: o.module.avg_pool3d(o.x, 2),
        onnx=("QLinearAveragePool", ["x", IN], _window(2, 2, 0, 3)),
    ),
    "global pool": Operator(
        POOLING,
        [SMALL, (1, 2048, 7, 7), WIDE, BATCH],
        lambda o: o.module.adaptive_avg_pool2d(o.x, 1),
        onnx=("QLinearGlobalAveragePool", ["x", IN], {}),
    ),
    "adaptive pool 6": Operator(
        POOLING, [DEEP, BATCH], lambda o: o.module.adaptive_avg_pool2d(o.x, 6)
    ),
    "nearest x2": Operator(
        RESIZING,
        [*IMAGES, PHOTO],
        lambda o: o.module.interpolate(o.x, scale_factor=2),
        onnx=("Resize", [], {"mode": "nearest"}),
    ),
    "bilinear x2": Operator(
        RESIZING,
        [*IMAGES, PHOTO],
        lambda o: o.module.interpolate(o.x, scale_factor=2, mode="bilinear"),
        onnx=("Resize", [], {"mode": "linear"}),
    ),
    "batch norm": Operator(
        NORMS,
        IMAGES,
        lambda o: q.batch_norm(
            o.x, o.of_channels, o.of_channels, *OUT, o.of_channels, o.of_channels
        ),
        lambda o: o.ops.batch_norm2d.default(o.x, *[o.of_channels] * 4, 1e-5, *OUT),
    ),
    "group norm": Operator(NORMS, IMAGES, *_norm("group_norm", 8)),
    "instance norm": Operator(NORMS, [DEEP, WIDE], *_norm("instance_norm")),
    "layer norm": Operator(
        NORMS,
        TOKENS,
        lambda o: q.layer_norm(o.x, len(o.of_columns), *OUT, o.of_columns, o.of_columns),
        lambda o: o.ops.layer_norm.default(
            o.x, o.of_columns.shape, o.of_columns, o.of_columns, 1e-5, *OUT
        ),
    ),
    "softmax": Operator(
        OTHER,
        [(1, 1000), (12, 197, 197), (4096, 10)],
        lambda o: q.softmax(o.x, -1, *UNIT),
        lambda o: o.ops.softmax.default(o.x, -1, *UNIT),
        ("QLinearSoftmax", ["x", UNIT], {"axis": -1, "opset": 13}),
    ),
    "mean": Operator(OTHER, [(8, 128, 384)], lambda o: q.mean(o.x, -1), lambda o: o.x.mean(-1)),
    "std": Operator(OTHER, [(8, 128, 384)], lambda o: q.std(o.x, -1), lambda o: o.x.std(-1)),
    "top 5": Operator(OTHER, [(64, 1000)], lambda o: q.topk(o.x, 5)[0], lambda o: o.x.topk(5)[0]),
    "quantize to 4 bits": Operator(
        OTHER,
        [(1024, 1024)],
        lambda o: q.quantize_packed(o.floats, 0.3, 8),
        lambda o: o.module.torch.quantize_per_tensor(o.floats, 0.3, 8, o.module.torch.quint4x2),
    ),
    "fake quantize": Operator(
        OTHER,
        [(1024, 1024)],
        lambda o: q.fake_quantize(o.floats, *IN),
        lambda o: o.module.torch.fake_quantize_per_tensor_affine(o.floats, *IN, 0, 255),
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    channels_last: bool

    @property
    def group(self) -> str:
        return OPERATORS[self.name].group

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.name}, {shape}" + ", channels-last" * self.channels_last


def _layouts(name: str, shape: tuple[int, ...]) -> list[Case]:
    return [Case(name, shape, last) for last in ([False, True] if len(shape) > 3 else [False])]


def _draw(dice: Dice) -> Iterator[Case]:
    for name, operator in OPERATORS.items():
        batch, channels = dice.size(1, 4), dice.odd(3, 300)
        if name == "group norm":
            channels = 8 * dice.odd(1, 40)
        shape = {
            2: (dice.odd(1, 500), dice.odd(7, 2000) + (name == "quantize to 4 bits")),
            3: (batch, dice.odd(1, 200), dice.odd(7, 1000)),
            4: (batch, channels, dice.odd(7, 80), dice.odd(7, 80)),
            5: (batch, channels, dice.odd(3, 12), dice.odd(7, 30), dice.odd(7, 30)),
        }[len(operator.shapes[0])]
        yield from _layouts(name, shape)


def _arrays(case: Case) -> dict[str, Values]:
    random = np.random.default_rng(0)

    def codes(shape: Sequence[int]) -> Values:
        if not case.channels_last:
            return random.integers(0, 256, shape, np.uint8)
        return np.moveaxis(
            random.integers(0, 256, (shape[0], *shape[2:], shape[1]), np.uint8), -1, 1
        )

    return {
        "x": codes(case.shape),
        "y": codes(case.shape),
        "gate": codes(case.shape[:2] + (1,) * (len(case.shape) - 2)),
        "floats": random.standard_normal(case.shape if len(case.shape) == 2 else 0, np.float32),
        "of_channels": random.uniform(0.5, 2, case.shape[1]).astype(np.float32),
        "of_columns": random.uniform(0.5, 2, case.shape[-1]).astype(np.float32),
    }


def _import_torch(threads: int) -> Any:
    import torch

    machine.limit_torch(threads)
    return torch


def _bevel(on_tensors: bool, case: Case, threads: int) -> Prepared:
    bevel.set_num_threads(threads)
    arrays: dict[str, Any] = _arrays(case)
    if on_tensors:
        torch = _import_torch(threads)
        arrays = {name: torch.from_numpy(array) for name, array in arrays.items()}
    arrays |= {name: quantized.QTensor(arrays[name], *IN) for name in ("x", "y", "gate")}
    return Prepared(
        partial(OPERATORS[case.name].ours, Operands(quantized, **arrays)),
        lambda y: np.asarray(y.values if hasattr(y, "zero_point") else y),
    )


def _torch(case: Case, threads: int) -> Prepared:
    torch = _import_torch(threads)
    tensors = {name: torch.from_numpy(array) for name, array in _arrays(case).items()}
    for name in "x", "y", "gate":
        tensors[name] = torch._make_per_tensor_quantized_tensor(tensors[name], *IN)
    operator = OPERATORS[case.name]
    return Prepared(
        partial(
            operator.theirs or operator.ours,
            Operands(torch.nn.functional, **tensors, ops=torch.ops.quantized),
        ),
        lambda y: (y.int_repr() if y.is_quantized else y).numpy(),
    )


def _onnxruntime(case: Case, threads: int) -> Prepared | None:
    """Its channels-last operators take arrays whose shape is NHWC."""
    from onnx import helper

    if (recipe := OPERATORS[case.name].onnx) is None:
        return None
    kind, operands, attributes = recipe
    last, arrays, attributes = case.channels_last, _arrays(case), dict(attributes)
    names: list[str] = [] if operands else ["x"]
    constants: dict[str, Any] = {}
    for i, operand in enumerate(operands):
        scale, zero_point = IN if isinstance(operand, str) else operand
        constants |= {f"scale{i}": np.float32(scale), f"zero{i}": np.uint8(zero_point)}
        names += [operand] * isinstance(operand, str) + [f"scale{i}", f"zero{i}"]
    if kind == "Resize":
        constants["scales"] = np.array([1, 2, 2, 1] if last else [1, 1, 2, 2], np.float32)
        names += ["", "scales"]
    elif kind == "MaxPool" and last:
        kind = "NhwcMaxPool"
    elif kind.endswith("AveragePool"):
        attributes["channels_last"] = int(last)
    elif kind == "QLinearConcat":
        attributes["axis"] = -1 if last else 1
    inputs = {
        f"in_{name}": np.moveaxis(arrays[name], 1, -1) if last else arrays[name]
        for name in names
        if name in arrays
    }
    names = [f"in_{name}" if name in arrays else name for name in names]
    domain = "" if kind in ("MaxPool", "Resize") else "com.microsoft"
    node = helper.make_node(kind, names, ["y"], domain=domain, **attributes)
    run = onnx_peers.on_onnxruntime(
        onnx_peers.build_model([node], inputs, constants, np.uint8), inputs, threads
    ).run
    return Prepared(run, lambda y: np.moveaxis(y, -1, 1) if last else y)


CONTENDERS: dict[str, Contender] = {
    "Bevel": partial(_bevel, False),
    "Bevel on tensors": partial(_bevel, True),
    "torch": _torch,
    "ONNX Runtime": _onnxruntime,
}


MAIN_GROUPS = ELEMENTWISE, POOLING, RESIZING, NORMS
ON_TENSORS = figure("on tensors", "On tensors vs torch", times)
OVER_TORCH, OVER_ONNX, OVER_TORCH_ON_TENSORS = (
    measure.within("all but other", *MAIN_GROUPS)
    for measure in (over("torch"), over("ONNX Runtime"), ON_TENSORS)
)
TABLE = Table(
    "int8 operators",
    peers=["torch", "ONNX Runtime"],
    beside=["Bevel on tensors"],
    columns=[over("torch"), ON_TENSORS],
    summary=[
        *(over("torch").within(group, group) for group in (*MAIN_GROUPS, OTHER)),
        *(OVER_TORCH, OVER_TORCH_ON_TENSORS, OVER_ONNX),
    ],
)


def run(plan: Plan) -> Iterator[Row]:
    listed = [
        case
        for name, operator in OPERATORS.items()
        for shape in operator.shapes
        for case in _layouts(name, shape)
    ]
    with plan.race(CONTENDERS, rounds=7) as race:
        for case in plan.cases(TABLE, listed, _draw):
            result = race.run(case)
            result.compare(CONTENDERS, largest_difference, 1)
            figures = {"on tensors": result.speedup("Bevel on tensors", ["torch"])}
            yield result.row(TABLE, case, **figures)


FAMILY = Family("Quantized operators", __doc__, [TABLE], run, ["torch", "onnxruntime"])
