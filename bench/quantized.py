"""Cases are M x N x K. Weights are Gaussian with a scale per output, prepacked and warm, and
activations use all 8 bits. "Inductor's oneDNN" is the operator that Inductor uses for torchao's
static layers, and ORT is ONNX Runtime, with signed (u8s8) or unsigned (u8u8) weights.

Without VNNI, FBGEMM, oneDNN and ORT's u8s8 add pairs of products in 16 bits, which saturates on
such data. A † marks a result that is off by more than rounding explains. Bevel's sums are exact on
every tier. Large products are bound by the same instructions in every library, so a lead comes
mostly from small batches.
"""

import functools
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, Result, Values, relative_error
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure, over_exact, percent
from bevel.quantized import Linear, QTensor, choose_parameters, quantize

LAYERS = {  # (N, K)
    "MiniLM": [(384, 384), (1536, 384), (384, 1536)],
    "BERT-base": [(768, 768), (3072, 768), (768, 3072)],
    "DLRM": [(512, 13), (256, 512), (1024, 3456), (1024, 1024)],
    "odd": [(1000, 517), (97, 1203)],
}
BATCHES = [1, 4, 16, 128, 512]
LARGE_PRODUCT = 10**8  # multiply-adds


@dataclass(frozen=True)
class Case:
    dynamic: bool
    m: int
    n: int
    k: int
    group: str = ""

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def _draw(dynamic: bool, dice: Dice) -> Iterator[Case]:
    for rows in [(1, 1), (2, 7), (8, 63), (64, 600)] * 4:
        yield Case(dynamic, dice.size(*rows), dice.odd(16, 3000), dice.odd(16, 3000))


@dataclass
class Data:
    x: Values
    qx: QTensor
    weight: QTensor
    bias: Values
    y: Values
    out_scale: float
    out_zero_point: int


@functools.lru_cache(1)
def _parameters(n: int, k: int) -> tuple[Values, QTensor, Values]:
    random = np.random.default_rng(0)
    w = random.standard_normal((n, k), np.float32) / np.float32(k**0.5)
    weight = quantize(w, *choose_parameters(w, "int8", 0, symmetric=True), "int8", axis=0)
    return w, weight, random.standard_normal(n, np.float32)


def _data(case: Case) -> Data:
    w, weight, bias = _parameters(case.n, case.k)
    x = np.random.default_rng(1).standard_normal((case.m, case.k), np.float32)
    y = x @ w.T + bias
    return Data(x, quantize(x, *choose_parameters(x)), weight, bias, y, *choose_parameters(y))


def _bevel(case: Case, threads: int) -> Prepared:
    bevel.set_num_threads(threads)
    d = _data(case)
    layer = Linear(d.weight, d.bias)
    if case.dynamic:
        return Prepared(lambda: layer(d.x))
    return Prepared(lambda: layer(d.qx, d.out_scale, d.out_zero_point), lambda y: y.values)


def torch_quantized(q: QTensor) -> Any:
    """Weights are symmetric, with a scale for each output."""
    import torch

    codes = torch.from_numpy(q.values)
    if q.axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, q.scale, q.zero_point)
    scales, zero_points = (
        torch.from_numpy(q.scale).double(),
        torch.zeros(len(codes), dtype=torch.int64),
    )
    return torch._make_per_channel_quantized_tensor(codes, scales, zero_points, 0)


def _torch_engine(engine: str, case: Case, threads: int) -> Prepared:
    import torch

    machine.limit_torch(threads)
    torch.backends.quantized.engine = engine
    d = _data(case)
    weight = torch_quantized(d.weight)
    ops = torch.ops.quantized
    packed = ops.linear_prepack(weight, torch.from_numpy(d.bias))
    if case.dynamic:
        x, dynamic = torch.from_numpy(d.x), ops.linear_dynamic.default
        return Prepared(lambda: dynamic(x, packed, False))
    qx, static = torch_quantized(d.qx), ops.linear.default
    return Prepared(
        lambda: static(qx, packed, d.out_scale, d.out_zero_point), lambda y: y.int_repr().numpy()
    )


def _inductor_kernel(case: Case, threads: int) -> Prepared | None:
    """The oneDNN operator that Inductor lowers torchao's static int8 layers to."""
    import torch

    if case.dynamic:
        return None
    machine.limit_torch(threads)
    d = _data(case)
    packed = torch.ops.onednn.qlinear_prepack(torch.from_numpy(d.weight.values), [case.m, case.k])
    arguments: tuple[Any, ...] = (
        *(torch.from_numpy(d.qx.values), d.qx.scale, d.qx.zero_point),
        *(packed, torch.from_numpy(d.weight.scale), torch.zeros(case.n, dtype=torch.int64)),
        *(torch.from_numpy(d.bias), d.out_scale, d.out_zero_point, None, "none", [], ""),
    )
    return Prepared(partial(torch.ops.onednn.qlinear_pointwise.default, *arguments))


def _onnxruntime(unsigned_weights: bool, case: Case, threads: int) -> Prepared:
    from onnx import helper

    d = _data(case)
    codes = np.ascontiguousarray(d.weight.values.T)
    zero_points = np.zeros(case.n, np.int8)
    if unsigned_weights:  # its documented way to exact sums without VNNI
        codes, zero_points = codes.view(np.uint8) ^ 128, zero_points.view(np.uint8) ^ 128
    constants: dict[str, Any] = {"w": codes, "sw": d.weight.scale, "zw": zero_points}
    if case.dynamic:
        operator, x = "DynamicQuantizeMatMul", d.x
        constants["bias"] = d.bias
    else:
        operator, x = "QGemm", d.qx.values
        constants = {
            "sx": np.float32(d.qx.scale),
            "zx": np.uint8(d.qx.zero_point),
            **constants,
            "bias": np.rint(d.bias / (d.qx.scale * d.weight.scale)).astype(np.int32),
            "sy": np.float32(d.out_scale),
            "zy": np.uint8(d.out_zero_point),
        }
    node = helper.make_node(operator, ["x", *constants], ["y"], domain="com.microsoft")
    model = onnx_peers.build_model([node], {"x": x}, constants, x.dtype)
    return onnx_peers.on_onnxruntime(model, {"x": x}, threads)


PEERS: dict[str, Contender] = {
    "FBGEMM": partial(_torch_engine, "fbgemm"),
    "oneDNN": partial(_torch_engine, "onednn"),
    "Inductor's oneDNN": _inductor_kernel,
    "ORT u8s8": partial(_onnxruntime, False),
    "ORT u8u8": partial(_onnxruntime, True),
}


SHARE = figure("share", "Of ceiling, from 10^8 products", percent)
STATIC, DYNAMIC = (
    Table(
        f"int8 linear, {kind}",
        peers=peers,
        columns=[SHARE],
        summary=[over_exact(*peers), SHARE],
    )
    for kind, peers in [
        ("static", list(PEERS)),
        ("dynamic", [name for name in PEERS if PEERS[name] is not _inductor_kernel]),
    ]
)
TINY = Table("Calls on 8 elements", "NumPy arrays.", columns=[figure("time", "µs")])


def _check(case: Case, result: Result) -> None:
    d = _data(case)
    # A dynamic peer quantizes the whole batch with one scale, which gives these codes too.
    exact = d.qx.dequantize("float64") @ d.weight.dequantize().T + d.bias
    step = d.out_scale / np.abs(exact).max()
    for name, output in result.outputs.items():
        if name != "Bevel":
            if relative_error(_as_real(case, d, output), exact) > 1.5 * step:
                result.saturated.append(name)
        elif not relative_error(_as_real(case, d, output), d.y) <= 0.03:
            result.failures[name] = "its output is wrong"


def _as_real(case: Case, d: Data, output: Values) -> Values:
    return output if case.dynamic else (output.astype(np.float32) - d.out_zero_point) * d.out_scale


def _time_tiny_calls() -> Iterator[Row]:
    x = np.ones((1, 8), np.float32)
    qx, layer = quantize(x, 0.1, 0), Linear(QTensor(np.ones((8, 8), np.int8), 0.1, 0))
    scope = {"numpy": np, "quantize": quantize, "x": x, "qx": qx, "layer": layer}
    calls = [
        "numpy.add(x, x)",
        "quantize(x, 0.1, 0)",
        "qx.dequantize()",
        "layer(x)",
        "layer(qx, 0.1, 0)",
    ]
    rounds = [
        [timeit.timeit(call, globals=scope, number=5000) for call in calls] for _ in range(31)
    ]
    for call, seconds in zip(calls, np.median(rounds, axis=0), strict=True):
        yield Row(TINY.title, call, figures={"time": seconds / 5000 * 1e6})


def run(plan: Plan) -> Iterator[Row]:
    with plan.race({"Bevel": _bevel, **PEERS}) as race:
        for dynamic, table in (False, STATIC), (True, DYNAMIC):
            listed = [
                Case(dynamic, m, n, k, model)
                for model, sizes in LAYERS.items()
                for n, k in sizes
                for m in BATCHES
            ]
            for case in plan.cases(table, listed, partial(_draw, dynamic), sample=listed[::4]):
                result, products, figures = race.run(case), case.m * case.n * case.k, {}
                if products >= LARGE_PRODUCT:
                    rate = 2 * products / result.seconds("Bevel")
                    figures["share"] = rate / machine.ceiling("int8", plan.threads)
                _check(case, result)
                yield result.row(table, case, **figures)
    if plan.wants(TINY):
        yield from _time_tiny_calls()


FAMILY = Family("int8 linear", __doc__, [STATIC, DYNAMIC, TINY], run, ["torch", "onnxruntime"])
