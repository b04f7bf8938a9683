"""int8 linear layers beside torch's engines and ONNX Runtime."""

import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine, onnx_peers
from bench.harness import (
    Contender,
    Prepared,
    Race,
    Result,
    Values,
    print_header,
    print_row,
    relative_error,
    summarise,
    three_digits,
)
from bevel.quantized import Linear, QTensor, choose_parameters, quantize

PACKAGES = ["torch", "onnxruntime"]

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


@dataclass
class Data:
    x: Values
    qx: QTensor
    weight: QTensor
    bias: Values
    y: Values
    out_scale: float
    out_zero_point: int


def _data(case: Case) -> Data:
    random = np.random.default_rng(0)
    x = random.standard_normal((case.m, case.k), np.float32)
    w = random.standard_normal((case.n, case.k), np.float32) / np.float32(case.k**0.5)
    bias = random.standard_normal(case.n, np.float32)
    weight = quantize(w, *choose_parameters(w, "int8", 0, symmetric=True), "int8", axis=0)
    y = x @ w.T + bias
    return Data(x, quantize(x, *choose_parameters(x)), weight, bias, y, *choose_parameters(y))


def _bevel(case: Case, threads: int) -> Prepared:
    bevel.set_num_threads(threads)
    d = _data(case)
    layer = Linear(d.weight, d.bias)
    if case.dynamic:
        return Prepared(lambda: layer(d.x))
    return Prepared(lambda: layer(d.qx, d.out_scale, d.out_zero_point), lambda y: y.values)


def _torch_engine(engine: str, case: Case, threads: int) -> Prepared:
    import torch

    machine.limit_torch(threads)
    torch.backends.quantized.engine = engine
    d = _data(case)
    weight = torch._make_per_channel_quantized_tensor(
        torch.from_numpy(d.weight.values),
        torch.from_numpy(d.weight.scale).double(),
        torch.zeros(case.n, dtype=torch.int64),
        0,
    )
    ops = torch.ops.quantized
    packed = ops.linear_prepack(weight, torch.from_numpy(d.bias))
    if case.dynamic:
        x, dynamic = torch.from_numpy(d.x), ops.linear_dynamic.default
        return Prepared(lambda: dynamic(x, packed, False))
    codes, static = torch.from_numpy(d.qx.values), ops.linear.default
    qx = torch._make_per_tensor_quantized_tensor(codes, d.qx.scale, d.qx.zero_point)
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


def _saturating(case: Case, result: Result) -> set[str]:
    """The contenders whose output is off by more than rounding explains."""
    d = _data(case)
    # A dynamic peer quantizes the whole batch with one scale, which gives these codes too.
    exact = d.qx.dequantize("float64") @ d.weight.dequantize().T + d.bias
    if relative_error(_as_real(case, d, result.outputs["Bevel"]), d.y) > 0.03:
        raise SystemExit(f"Bevel's output is wrong on {case}")
    step = d.out_scale / np.abs(exact).max()
    return {
        name
        for name in PEERS.keys() & result.outputs.keys()
        if relative_error(_as_real(case, d, result.outputs[name]), exact) > 1.5 * step
    }


def _as_real(case: Case, d: Data, output: Values) -> Values:
    return output if case.dynamic else (output.astype(np.float32) - d.out_zero_point) * d.out_scale


def _race_layers(race: Race, dynamic: bool, threads: int, only: str) -> None:
    ratios, exact_ratios, shares = [], [], []
    print(f"\n### {'Dynamic' if dynamic else 'Static'}, {threads} thread(s)")
    print("\nMicroseconds a call; * marks a saturated result.")
    print_header("Layer", "M x N x K", "Bevel", *PEERS, "vs fastest", "vs exact", "of ceiling")
    for model, sizes in LAYERS.items():
        for case in (Case(dynamic, m, n, k) for n, k in sizes for m in BATCHES):
            shape = f"{case.m}x{case.n}x{case.k}"
            if only not in f"{model} {shape}":
                continue
            result = race.run(case)
            peak = machine.ceiling("int8", threads)
            wrong = _saturating(case, result)
            ratios.append(result.speedup("Bevel", PEERS))
            exact_ratios.append(result.speedup("Bevel", PEERS.keys() - wrong))
            share = 2 * case.m * case.n * case.k / result.seconds("Bevel") / peak
            if case.m * case.n * case.k >= LARGE_PRODUCT:
                shares.append(share)
            times = (
                three_digits(result.seconds(name) * 1e6) + "*" * (name in wrong)
                for name in ["Bevel", *PEERS]
            )
            print_row(
                model, shape, *times, f"{ratios[-1]:.2f}", f"{exact_ratios[-1]:.2f}", f"{share:.0%}"
            )
    summarise("Against the fastest peer", ratios)
    summarise("Against the fastest peer that did not saturate", exact_ratios)
    summarise("Large products, as a multiple of the ceiling", shares)


def _time_tiny_calls() -> None:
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
    print("\n### Calls on 8 elements")
    print_header("Call", "Microseconds")
    for call, seconds in zip(calls, np.median(rounds, axis=0), strict=True):
        print_row(f"`{call}`", f"{seconds / 5000 * 1e6:.2f}")


def run(thread_counts: Sequence[int], only: str) -> None:
    for threads in thread_counts:
        with Race({"Bevel": _bevel, **PEERS}, threads) as race:
            for dynamic in (False, True):
                _race_layers(race, dynamic, threads, only)
    _time_tiny_calls()
