"""What became of each layer, and how far its result moved."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from bevel._formats import printable
from bevel.network import Layer
from bevel.torch._static.contents import Contents, Operation
from bevel.torch._static.program import Part, Program
from bevel.torch._static.roundings import NAN_GUARD

# The input of each kind of layer that is its residual.
_LAYERS = {
    "Linear": ("linear", 3),
    "Int8Linear": ("linear", 4),
    "PackedConv": ("conv", 3),
    "Int8Conv": ("conv", 9),
    "PackedConvTranspose": ("conv_transpose", 3),
    "PackedDeformConv": ("deform_conv", 3),
    "Int8DeformConv": ("deform_conv", 9),
}
_OTHER_LAYERS = "Int8Gather", "Int8Expansion"
_SILENT = {"DequantizeLinear", "Identity", "Require", "SkipPadding", "ZeroProduct"}
_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand"}
_UNMEASURED = Layer("", "", "static", "float weights", None, None)


@dataclass(frozen=True)
class LayerSummary:
    """One step of a converted model.

    An error is the norm of a difference from float, over the norm of the float value less its mean.
    ``error`` is that of the step's own result, when it is fed the float model's values.
    ``total_error`` is the part of the model's error that comes from this step and those before it.
    They are None if there was no float model to compare with.
    """

    name: str
    operator: str
    int8: bool
    reason: str
    error: float | None
    total_error: float | None
    form: str = ""
    """How a layer with weights rounds its input, such as "static" or "per row"."""


class Summary(tuple[LayerSummary, ...]):
    """The layers in the order in which they run. It prints as a table."""

    @property
    def float_layers(self) -> list[LayerSummary]:
        """Those that do not run in int8."""
        return [layer for layer in self if not layer.int8]

    def __repr__(self) -> str:
        def percent(error: float | None) -> str:
            return "-" if error is None else f"{error:.2%}"

        rows: list[tuple[str, ...]] = [("Layer", "Operator", "Runs in", "Error", "Total error")]
        rows += [
            (
                *(layer.name, layer.operator),
                f"int8 {layer.form}" if layer.int8 else f"float ({layer.reason})",
                *(percent(layer.error), percent(layer.total_error)),
            )
            for layer in self
        ]
        rows = [tuple(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, row, "<<<>>", widths)) for row in rows]
        floats = len(self.float_layers)
        return "\n".join([*lines, f"{len(self) - floats} in int8, {floats} in float"])


def _words(kind: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.removeprefix("Quantized")).lower()


def _operator(node: Operation, operators: Mapping[str, str]) -> str:
    def activation(key: str) -> str:
        kind = node.attributes.get(key, "None")
        is_relu = kind == "Clip" and node.attributes[f"{key}_parameters"] == [0, math.inf]
        return "relu" if is_relu else {"None": "", "Clip": "clamp"}.get(kind, _words(kind))

    if node.kind == "Elementwise":
        return "+".join(map(_words, node.attributes["kinds"].split()))
    own = (
        "quantize" if node.kind == "QuantizeLinear" else operators.get(node.name, _words(node.kind))
    )
    own, residual = _LAYERS.get(node.kind, (own, len(node.inputs)))
    add = "add" if any(node.inputs[residual:][:1]) else ""
    return "+".join(filter(None, [own, activation("activation"), add, activation("after")]))


def _by_layer(nodes: Sequence[Operation], layers: Sequence[Layer]) -> Iterator[Operation]:
    """An Int8Expansion is two layers, and has the second one's name."""
    unnamed = Counter(layer.name for layer in layers)
    unnamed.subtract(node.name for node in nodes if node.kind in (*_LAYERS, *_OTHER_LAYERS))
    firsts = (x.name for x in layers if unnamed[x.name] > 0 and x.form != "float")
    for node in nodes:
        if node.kind == "Int8Expansion":
            wide, given = (f"{node.outputs[0]}%",), node.attributes
            first = {k: v for k, v in given.items() if k.startswith("activation")}
            second = {k.replace("after", "activation"): v for k, v in given.items() if "after" in k}
            yield Operation("Int8Conv", next(firsts, node.name), node.inputs[:4], wide, first)
            yield Operation("PackedConv", node.name, wide, node.outputs, second)
        else:
            yield node


def _rows(
    contents: Contents, layers: Sequence[Layer], operators: Mapping[str, str]
) -> Iterator[tuple[LayerSummary, float]]:
    """Each with its weight in the network's error."""
    waiting = defaultdict[str, deque[Layer]](deque)
    for layer in layers:
        waiting[layer.name].append(layer)
    codes, unlisted = contents.codes(), {"", *contents.constants}
    rounded: set[str] = set()  # the values behind an int8 node
    last = None
    for node in _by_layer(contents.nodes, layers):
        makes_codes = node.outputs[0] in codes and node.kind not in _LAYERS
        is_int8 = node.kind.startswith("Int8") or makes_codes
        is_first = rounded.isdisjoint(node.inputs)
        rounded.update(node.outputs if is_int8 or not is_first else ())
        if node.kind in ("Shape", "Size") or unlisted.issuperset(node.inputs):
            unlisted.update(node.outputs)
            continue
        if node.name == NAN_GUARD:
            continue
        row = LayerSummary(node.name, _operator(node, operators), is_int8, "", 0.0, None)
        queue = waiting[node.name]
        if node.kind in (*_LAYERS, "Int8Gather") or (queue and queue[0].kind == node.kind):
            layer = queue.popleft() if queue else _UNMEASURED
            if not is_int8:
                yield replace(row, form="float", reason=layer.reason), 0.0
                continue
            if is_first and node.kind in _LAYERS:
                yield replace(row, operator="quantize"), 0.0
            error = layer.local_error or 0.0
            yield replace(row, form=layer.form, error=error), layer.error or error or 1e-9
        elif node.kind not in _SILENT and last != (last := (row.name, row.operator)):
            is_int8 |= node.kind in _VIEWS and not is_first
            yield replace(row, int8=is_int8, reason="" if is_int8 else "no int8 operator"), 0.0


def summarize(
    program: Program,
    layers: Sequence[Sequence[Layer]],
    operators: Mapping[str, str],
    error: float | None,
) -> Summary:
    """``layers`` has the report of each network, and ``error`` is that of the whole model.

    Layers' errors are about independent, so they share it by their squares.
    """
    rows: list[tuple[LayerSummary, float]] = []
    reports = iter(layers)
    for step in program.steps:
        if isinstance(step, Part):
            constants = {name: program.constants[ref.name] for name, ref in step.constants.items()}
            rows += _rows(Contents([], constants, step.nodes, []), next(reports), operators)
        elif step.computes():
            row = LayerSummary(step.layer or step.name, step.op.split(".")[1], False, "", 0.0, None)
            rows.append((replace(row, reason="stays with torch"), 0.0))
    if error is None:
        return Summary(replace(row, error=None) for row, _ in rows)
    shares = list(accumulate((weight**2 for _, weight in rows), initial=0.0))
    totals = (error * math.sqrt(share / shares[-1]) for share in shares[1:])
    return Summary(replace(row, total_error=x) for (row, _), x in zip(rows, totals, strict=True))
