"""Graphs that round where another quantizer chose, as QuantizeLinear and DequantizeLinear."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from bevel import quantized
from bevel.torch._aten import Call, Capture, Unsupported, Value, translates
from bevel.torch._aten.nodes import aten, base_name, fake_of, in_schema_order, module_path, same
from bevel.torch._aten.translation import faking

CODES = {"uint8": torch.uint8, "int8": torch.int8}
NAN_GUARD = "(NaN guard)"

_PT2E = "quantized_decomposed"
_AVERAGES = re.compile(r"avg_pool|upsample_(bi)?linear")
# These give NaN for some finite values.
_PARTIAL = {
    *("acos", "acosh", "asin", "atanh", "div", "fmod", "log", "log10", "log1p", "log2", "logit"),
    *("pow", "remainder", "rsqrt", "sqrt", "std", "var", "xlogy"),
}


@torch.library.custom_op("bevel::round_to_codes", mutates_args=())
def round_to_codes(x: Tensor, scale: float, zero_point: int, codes: str) -> Tensor:
    """The floats that the codes of ``x`` stand for."""
    y: Tensor = quantized.quantize(x, scale, zero_point, codes).dequantize()
    return y


@torch.library.custom_op("bevel::dequantize_weight", mutates_args=())
def dequantize_weight(codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    if codes.dtype not in CODES.values() or zero_points.dtype != torch.int32:
        raise ValueError(f"codes are {codes.dtype}, and their zero points {zero_points.dtype}")
    shape = [-1 if dim == axis else 1 for dim in range(codes.dim())]
    return (codes.float() - zero_points.view(shape)) * scales.view(shape)


round_to_codes.register_fake(lambda x, *_: torch.empty_like(x))
dequantize_weight.register_fake(lambda codes, *_: torch.empty_like(codes, dtype=torch.float32))


def _qparams(t: Call, scale: Any, zero_point: Any, dtype: torch.dtype) -> list[Value]:
    if dtype not in CODES.values():
        raise Unsupported(f"its codes are {dtype}")
    return [t.constant(scale, torch.float32), t.constant(zero_point or 0, dtype)]


@translates("bevel.round_to_codes")
def _round(t: Call, x: Value, scale: float, zero_point: int, codes: str) -> Value:
    t.expect_float32(x)
    qparams = _qparams(t, scale, zero_point, CODES[codes])
    return t.node("DequantizeLinear", t.node("QuantizeLinear", x, *qparams, multiplies=1), *qparams)


@translates(f"{_PT2E}.quantize_per_tensor.default")
def _quantize(t: Call, x: Value, scale: float, zero_point: int, *codes: Any) -> Value:
    lowest, highest, dtype = codes
    t.expect_float32(x)
    qparams = _qparams(t, scale, zero_point, dtype)
    if x.origin in t.translation.constants:
        raise Unsupported("torch rounds a weight, once")
    if (lowest, highest) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        bounds = ((code - zero_point) * scale for code in (lowest, highest))
        x = t.node("Clip", x, *(t.constant(bound, torch.float32) for bound in bounds))
    return t.node("QuantizeLinear", x, *qparams, multiplies=1)


@translates(f"{_PT2E}.dequantize_per_tensor.default")
def _dequantize(t: Call, codes: Value, scale: float, zero_point: int, *_: Any) -> Value:
    t.expect_float32(t.result)
    return t.node("DequantizeLinear", codes, *_qparams(t, scale, zero_point, codes.dtype))


@translates(f"bevel.dequantize_weight {_PT2E}.dequantize_per_channel.default")
def _per_channel(t: Call, codes: Value, scales: Value, zeros: Any, axis: int, *_: Any) -> Value:
    t.expect_float32(t.result)
    scales, zero_points = _qparams(t, scales, zeros, codes.dtype)
    zero_points = t.node("Expand", zero_points, t.node("Shape", scales))
    return t.node("DequantizeLinear", codes, scales, zero_points, axis=axis)


def has_pt2e_roundings(graph: fx.Graph) -> bool:
    return any(str(node.target).startswith(f"{_PT2E}.") for node in graph.nodes)


def adder(graph: fx.Graph, path: str) -> Callable[..., fx.Node]:
    """Adds calls in the module at ``path``, each with its fake result. For use under ``faking``."""

    def add(target: Any, *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta["nn_module_stack"] = {"": (path, "")}
        node.meta["val"] = target(*fx.node.map_arg(args, fake_of))
        return node

    return add


def _grid(node: Any) -> list[Any] | None:
    is_rounding = (
        node.target is torch.ops.bevel.round_to_codes.default and fake_of(node) is not None
    )
    return in_schema_order(node.target, node.args, node.kwargs)[1:] if is_rounding else None


def average_codes(graph: fx.Graph) -> None:
    """Pooling on codes meets many exact ties, which round to even only at a scale of 1."""
    rounds = torch.ops.bevel.round_to_codes.default
    for last in graph.find_nodes(op="call_function", target=rounds):
        pool = last.all_input_nodes[0]
        if _AVERAGES.search(base_name(pool.target)) and len(pool.users) == 1:
            first = pool.all_input_nodes[0]
            if (grid := _grid(first)) and grid == _grid(last):
                add, (scale, *rest) = adder(graph, module_path(pool)), grid
                with faking(graph), graph.inserting_before(pool):
                    steps = add(rounds, add(aten.mul.Tensor, first, 1 / scale), 1.0, *rest)
                with faking(graph), graph.inserting_before(last):
                    floats = add(aten.mul.Tensor, add(rounds, pool, 1.0, *rest), scale)
                pool.replace_input_with(first, steps)
                last.replace_input_with(pool, floats)


def _is_float(node: Any) -> bool:
    return isinstance(fake := fake_of(node), Tensor) and fake.is_floating_point()


def _hidden_nans(graph: fx.Graph, inputs: list[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    """For each node, the values before it that may have held a NaN when they were rounded."""
    exposed = set(filter(_is_float, inputs))
    hidden: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        sources = node.all_input_nodes
        hidden[node] = set().union(*map(hidden.__getitem__, sources))
        if str(node.target).startswith(("bevel.round_to_codes", f"{_PT2E}.quantize_")):
            hidden[node] |= exposed.intersection(filter(_is_float, sources[:1]))
        elif base_name(node.target) in _PARTIAL or exposed.intersection(sources):
            exposed.add(node)
    return hidden


def keep_nans(captured: Capture) -> None:
    """No code stands for NaN, so it goes round the int8 layers, to its sample of each output."""
    graph, outputs = captured.graph, captured.outputs
    hidden, end = _hidden_nans(graph, list(captured.inputs.values())), graph.output_node()
    with faking(graph), graph.inserting_before(end):
        for name, y in outputs.items():
            for x in sorted(hidden[y]) if _is_float(y) else ():
                shape = fake_of(y).shape
                add, ndim = adder(graph, NAN_GUARD), fake_of(x).ndim
                by_sample = bool(shape) and same(fake_of(x).shape[:1], shape[:1])
                if axes := list(range(by_sample, ndim)):
                    x = add(aten.sum.dim_IntList, x, axes)
                for _ in shape[1:] if by_sample else ():
                    x = add(aten.unsqueeze.default, x, -1)
                y = add(aten.masked_fill.Scalar, y, add(aten.isnan.default, x), torch.nan)
            outputs[name] = y
    end.args = (list(outputs.values()),)
