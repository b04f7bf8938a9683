"""The kinds that fusion makes in float. src/network/nodes defines each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bevel.network import Port
from bevel.torch._static.contents import Contents, Operation
from bevel.torch._static.spelling.writer import Writer, spells

_PANEL = 16
_CHAIN_INPUTS, _CHAIN_SOURCES = 8, 3
_BINARY = {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "PRelu"}


# ---- Layers ----


def _matrix_of(panels: NDArray[Any]) -> NDArray[Any]:
    return panels.transpose(1, 0, 2).reshape(panels.shape[1], -1)


def finish_linear(w: Writer, y: str, bias: str, residual: str, given: dict[str, Any]) -> str:
    y = w.activate(w.optional("Add", y, bias), given)
    y = w.node("Transpose", y, perm=given["perm"]) if "perm" in given else y
    return w.optional("Add", y, residual)


@spells("Linear")
def _linear(
    w: Writer, x: str, panels: str, bias: str = "", residual: str = "", **given: Any
) -> str:
    matrix = _matrix_of(w.constants[panels])[:, : given["columns"][0]]
    return finish_linear(w, w.node("MatMul", x, matrix), bias, residual, given)


def _plain_weights(kind: str, packed: NDArray[Any], given: dict[str, Any]) -> NDArray[Any]:
    """A layer's response to an impulse in each channel, which undoes any packing."""
    kernel, [groups] = given["kernel_shape"], given.get("group", [1])
    depth = given["in_channels"][0] // groups
    is_transposed = kind == "ConvTranspose"
    sides = [1 if is_transposed else 2 * side - 1 for side in kernel]
    impulses = np.zeros((depth, groups * depth, *sides), np.float32)
    impulses[(..., *(side // 2 for side in sides))] = np.tile(np.eye(depth), groups)
    constants, inputs = {"x": impulses, "w": packed}, ["x", "w"]
    if kind == "DeformConv":
        constants["offsets"] = np.zeros((depth, 2 * np.prod(kernel), *kernel), np.float32)
        inputs += ["", "", "offsets"]
    keys = {"kernel_shape", "group", "in_channels", "out_channels", "tile"} & given.keys()
    layer = Operation(f"Packed{kind}", "", tuple(inputs), ("y",), {key: given[key] for key in keys})
    y: NDArray[Any] = Contents([], constants, [layer], [Port("y", None, None)]).build().run({})["y"]
    if is_transposed:
        by_group = y.reshape(depth, groups, -1, *kernel).swapaxes(0, 1)
        return by_group.reshape(groups * depth, -1, *kernel)
    return np.flip(y.swapaxes(0, 1), tuple(range(2, y.ndim)))


@spells("PackedConv", "PackedConvTranspose", "PackedDeformConv")
def _conv(w: Writer, x: str, packed: str, *others: str, **given: Any) -> str:
    kind = w.source.kind.removeprefix("Packed")
    bias, residual, offsets, mask = (*others, "", "", "", "")[:4]
    weights = _plain_weights(kind, w.constants[packed], given)
    own = "in_channels", "out_channels", "tile", "skips_", "activation", "after"
    window = {key: value for key, value in given.items() if not key.startswith(own)}
    y = w.node(kind, x, weights, *([offsets, bias, mask] if offsets else [bias]), **window)
    return w.activate(w.optional("Add", w.activate(y, given), residual), given, "after")


def _pad_depth(w: Writer, x: str, axis: int, before: int, after: int) -> Any:
    """Two axes follow it."""
    return w.node("Pad", x, [*[0] * axis, before, 0, 0, *[0] * axis, after, 0, 0])


@spells("UnfoldDepth")
def _unfold_depth(w: Writer, x: str, **given: Any) -> Any:
    names = "kernel", "stride", "dilation", "pad_before", "pad_after", "group"
    kernel, stride, dilation, before, after, groups = (given[name][0] for name in names)
    last = (kernel - 1) * dilation
    starts = list(range(0, last + 1, dilation))
    plane = w.node("Shape", x, start=3)
    channels = w.node("Mul", w.node("Shape", x, start=1, end=2), kernel)
    if given["transposed"][0]:  # zeros between the slices make it a plain window, backwards
        spread = _pad_depth(w, w.node("Unsqueeze", x, [3]), 3, 0, stride - 1)
        x = w.node("Reshape", spread, w.node("Concat", [0, 0, -1], plane, axis=0))
        before, after, stride, starts = last - before, last - after - stride + 1, 1, starts[::-1]
    x = w.node("Transpose", _pad_depth(w, x, 2, before, after), perm=[0, 2, 1, 3, 4])
    x = w.node("Reshape", x, [0, 0, groups, -1])
    taps = [w.node("Slice", x, [at], [at - last or 2**62], [1], [stride]) for at in starts]
    shape = w.node("Concat", [-1], channels, plane, axis=0)
    frames = w.node("Reshape", w.node("Concat", *taps, axis=3), shape)
    if given.get("stacks", [0])[0]:
        apart = w.node("Reshape", frames, w.node("Concat", [0, -1, kernel], plane, axis=0))
        lines = w.node("Mul", plane, [kernel, 1])
        turns = w.node("Transpose", apart, perm=[0, 1, 3, 2, 4])
        frames = w.node("Reshape", turns, w.node("Concat", [0, 0], lines, axis=0))
    return frames, w.node("Shape", taps[0], end=2)


@spells("FoldDepth")
def _fold_depth(w: Writer, frames: str, sizes: str) -> Any:
    shape = w.node("Concat", sizes, w.node("Shape", frames, start=1), axis=0)
    return w.node("Transpose", w.node("Reshape", frames, shape), perm=[0, 2, 1, 3, 4])


@spells("LSTM", "GRU", "RNN")
def _recurrent(w: Writer, x: str, *inputs: Any, **given: Any) -> Any:
    if given.pop("is_packed", [0])[0]:
        packed = [w.constants[name] for name in inputs[:2]]
        plain = [_matrix_of(p.reshape(-1, p.shape[2], _PANEL)).T.reshape(p.shape) for p in packed]
        inputs = (*plain, *inputs[2:])
    return w.node(w.source.kind, x, *inputs, count=len(w.source.outputs), **given)


@spells("Gemm")
def _gemm(w: Writer, *inputs: str, is_matrix: Any = None, **given: Any) -> Any:
    """Without ``is_matrix``, its first input may have any number of dimensions."""
    if is_matrix or given.get("transA", [0])[0]:
        return w.node("Gemm", *inputs, **given)
    a, b, c = (*inputs, "")[:3]
    y = w.node("MatMul", a, w.node("Transpose", b) if given.get("transB", [0])[0] else b)
    y = w.node("Mul", y, *given["alpha"]) if "alpha" in given else y
    return w.optional("Add", y, w.node("Mul", c, *given["beta"]) if c and "beta" in given else c)


# ---- Elementwise nodes and norms ----


@spells("Elementwise")
def _chain(w: Writer, *inputs: str, kinds: str, sources: list[int], parameters: list[float]) -> str:
    values = [*inputs, *[""] * (_CHAIN_INPUTS - len(inputs))]
    for link, kind in enumerate(kinds.split()):
        a, b = (values[source] for source in sources[_CHAIN_SOURCES * link :][:2])
        if kind in _BINARY:
            values.append(w.node(kind, a, b))
        else:
            values.append(w.function(kind, a, *parameters[2 * link :][:2]))
    return values[-1]


@spells("Swish")
def _swish(w: Writer, x: str, alpha: Any = (1.0,)) -> Any:
    return w.function("Swish", x, *alpha)


@spells("ConstantOfShape")
def _constant_of_shape(w: Writer, shape: str, value: str = "") -> Any:
    return w.node("Expand", w.node("Squeeze", value) if value else 0.0, shape)


@spells("Normalize")
def _normalize(w: Writer, x: str, scale: str = "", bias: str = "", **given: Any) -> str:
    axes, epsilon = given["axes"], given.get("epsilon", [1e-5])[0]
    if given.get("centered", [1])[0]:
        x = w.node("Sub", x, w.node("ReduceMean", x, axes))
    variance = w.node("ReduceMean", w.node("Mul", x, x), axes)
    y = w.node("Div", x, w.node("Sqrt", w.node("Add", variance, epsilon)))
    return w.optional("Add", w.optional("Mul", y, scale), bias)


@spells("RMSNormalization")
def _rms_norm(w: Writer, x: str, scale: str, axis: Any = (-1,), **given: Any) -> Any:
    if axis[0] >= 0:
        return w.node("RMSNormalization", x, scale, axis=axis, **given)
    return _normalize(w, x, scale, axes=list(range(axis[0], 0)), centered=[0], **given)


@spells("NormalizeGroups")
def _groups(w: Writer, x: str, shape: str, scale: str = "", bias: str = "", **given: Any) -> str:
    grouped = w.node("Reshape", x, [0, *given["groups"], -1])
    y = _normalize(w, grouped, axes=[2], **given)
    y = w.node("Reshape", y, shape, allowzero=given.get("allowzero", 0))
    return w.activate(w.optional("Add", w.optional("Mul", y, scale), bias), given)


@spells("GroupNormalization")
def _group_norm(w: Writer, x: str, scale: str, bias: str, num_groups: Any, **given: Any) -> str:
    """Its scales were per group before opset 21."""
    y = _groups(w, x, w.node("Shape", x), groups=num_groups, epsilon=given.get("epsilon", [1e-5]))
    y = w.node("Reshape", y, [0, 0, -1])
    y = w.node("Mul", y, w.node("Unsqueeze", scale, [1]))
    y = w.node("Add", y, w.node("Unsqueeze", bias, [1]))
    return w.activate(w.node("Reshape", y, w.node("Shape", x)), given)


# ---- Attention ----


@spells("Attention")
def _standard_attention(
    w: Writer, q: str, k: str, v: str, mask: str = "", *rest: str, **given: Any
) -> Any:
    """ONNX Runtime wants a row of the mask for each query."""
    if mask:
        rows = w.node("Concat", w.node("Shape", q, start=-2, end=-1), [1], axis=0)
        mask = w.node("Expand", mask, rows)
    return w.node("Attention", q, k, v, mask, *rest, count=len(w.source.outputs), **given)


@spells("FusedAttention")
def _attention(w: Writer, q: str, k: str, v: str, *operands: str, **given: Any) -> Any:
    """src/network/fused_attention.h numbers the steps."""
    steps, take = given.get("steps", []), iter(operands).__next__
    pair = [q, k]
    for step in (step for step in steps if step < 4):
        pair[step // 2] = w.node("Div" if step % 2 else "Mul", pair[step // 2], take())
    x = w.node("MatMul", *pair)
    for step in (step for step in steps if step >= 4):
        if step in (7, 8):
            condition, fill = take(), take()
            x = w.node("Where", condition, *([fill, x] if step == 7 else [x, fill]))
        elif step >= 9:
            x = w.node("Reshape", x, take(), allowzero=step - 9)
        else:
            x = w.node(("Mul", "Div", "Add")[step - 4], x, take())
    axis = given.get("axis", -1)
    if given.get("flattens", [0])[0]:
        x = w.node(
            "Reshape", w.node("Softmax", w.node("Flatten", x, axis=axis)), w.node("Shape", x)
        )
    else:
        x = w.node("Softmax", x, axis=axis)
    x = w.node("Where", w.node("IsNaN", x), 0.0, x) if given.get("zero_nan", [0])[0] else x
    return w.node("MatMul", x, v)


@spells("ZeroProduct")
def _zero_product(w: Writer, a: str, b: str) -> Any:
    """Only its shape is read."""
    return w.node("MatMul", a, b)


@spells("TransposeMatrices")
def _transpose_matrices(w: Writer, x: str, merged: str, shape: str) -> Any:
    return w.node(
        "Reshape", w.node("Transpose", w.node("Reshape", x, merged), perm=[0, 2, 1]), shape
    )


@spells("SkipPadding", "Require")
def _first_input(w: Writer, x: str, other: str, **given: Any) -> str:
    return x


@spells("SampledLevels")
def _levels(w: Writer, *inputs: str, axis: Any, new_axis: Any = None) -> Any:
    images, grids = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    levels = [w.node("GridSample", *pair) for pair in zip(images, grids, strict=True)]
    levels = [w.node("Unsqueeze", x, new_axis) if new_axis else x for x in levels]
    return w.node("Concat", *levels, axis=axis)


@spells("DeformableAttention")
def _deformable(
    w: Writer, weights: str, like: str, *inputs: str, sum_axis: Any, **join: Any
) -> Any:
    samples = w.node("Reshape", _levels(w, *inputs, **join), w.node("Shape", like))
    return w.node("ReduceSum", w.node("Mul", samples, weights), sum_axis, keepdims=0)
