"""Views, joins, padding and new tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from bevel.torch._aten.nodes import same
from bevel.torch._aten.rules.elementwise import operands
from bevel.torch._aten.values import END, Call, Size, Unsupported, Value, translates

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@translates("aten.view.default reshape _unsafe_view _reshape_alias")
def _reshape(t: Call, x: Value, shape: Sequence[Size], *_: Any) -> Value:
    if same(x.shape, t.result.shape):
        return x
    pairs = zip(shape, t.result.shape, strict=True)
    return t.reshape(x, [size if isinstance(size, int) else given for given, size in pairs])


@translates("view_as reshape_as unflatten")
def _reshape_to_result(t: Call, x: Value, *_: Any) -> Value:
    return _reshape(t, x, t.result.shape)


@translates("flatten")
def _flatten(t: Call, x: Value, first: int, last: int) -> Value:
    first, last = first % max(x.ndim, 1), last % max(x.ndim, 1)
    if t.result.ndim == 2 and first == 1:
        return t.node("Flatten", x, axis=1)
    shape = x.shape
    return _reshape(t, x, [*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]])


@translates("unsqueeze")
def _unsqueeze(t: Call, x: Value, axis: int) -> Value:
    return t.unsqueeze(x, axis)


@translates("squeeze prims.squeeze")
def _squeeze(t: Call, x: Value, axes: Any = None) -> Value:
    axes = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return t.squeeze(x, *(axis for axis in axes if x.ndim and same(x.shape[axis], 1)))


@translates("permute prims.transpose")
def _permute(t: Call, x: Value, order: Sequence[int]) -> Value:
    return t.permute(x, [axis % x.ndim for axis in order])


@translates("transpose t")
def _transpose(t: Call, x: Value, a: int = 0, b: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return t.permute(x, order)


@translates("expand broadcast_to")
def _expand(t: Call, x: Value, shape: Sequence[Size], *_: Any) -> Value:
    if same(x.shape, t.result.shape):
        return x
    return t.expand(x, [1 if same(size, -1) else size for size in shape])


@translates("expand_as")
def _expand_as(t: Call, x: Value, other: Value) -> Value:
    return _expand(t, x, other.shape)


@translates("prims.broadcast_in_dim")
def _broadcast_in_dim(t: Call, x: Value, shape: Sequence[Size], kept: Sequence[int]) -> Value:
    return t.expand(t.unsqueeze(x, *(d for d in range(len(shape)) if d not in kept)), shape)


@translates("copy")
def _copy(t: Call, old: Value, new: Value, _: bool) -> Value:
    cast = t.cast(new, old.dtype)
    if new.ndim > old.ndim:
        cast = t.squeeze(cast, *range(new.ndim - old.ndim))
    return cast if same(new.shape, old.shape) else t.expand(cast, old.shape)


@translates("slice")
def _slice(t: Call, x: Value, axis: int, start: Size | None, end: Size | None, step: Size) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    return x if same([start, end, step], [0, END, 1]) else t.slice(x, axis, start, end, step)


@translates("aten.narrow.default")
def _narrow(t: Call, x: Value, axis: int, start: Size, length: Size) -> Value:
    return t.slice(t.slice(x, axis, start), axis, 0, length)


@translates("select")
def _select(t: Call, x: Value, axis: int, index: Size) -> Value:
    return t.node("Gather", x, t.constant(index, torch.int64), axis=axis)


@translates("unbind")
def _unbind(t: Call, x: Value, axis: int) -> list[Value]:
    return [_select(t, x, axis, index) for index in range(len(t.result))]


@translates("split split_with_sizes chunk unsafe_split unsafe_split_with_sizes unsafe_chunk")
def _split(t: Call, x: Value, _: Any, axis: int) -> list[Value]:
    bounds = [0, *accumulate(part.shape[axis] for part in t.result)]
    return [t.slice(x, axis, *bounds[i : i + 2]) for i in range(len(t.result))]


@translates("flip")
def _flip(t: Call, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.ndim else ():
        x = t.slice(x, axis, -1, -END, -1)
    return x


@translates("roll")
def _roll(t: Call, x: Value, shifts: Sequence[Size], axes: Sequence[int]) -> Any:
    if not axes or 0 in (x.ndim, *(size for size in x.shape if isinstance(size, int))):
        return NotImplemented
    shape = x.shape
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % shape[axis]
        x = t.node("Concat", t.slice(x, axis, cut), t.slice(x, axis, 0, cut), axis=axis)
    return x


@translates("unfold")
def _unfold(t: Call, x: Value, axis: int, size: int, step: int) -> Value:
    if x.ndim == 0:
        return t.expand(x, [size])
    axis %= x.ndim
    starts = t.unsqueeze(count_up(t, 0, x.shape[axis] - size + 1, step), 1)
    windows = t.node("Gather", x, t.node("Add", starts, count_up(t, 0, size)), axis=axis)
    return t.permute(windows, [*(d for d in range(x.ndim + 1) if d != axis + 1), axis + 1])


@translates("cat concat concatenate")
def _cat(t: Call, parts: Sequence[Value], axis: int) -> Value:
    """torch lets an empty vector stand beside any shape."""
    kept = operands(t, *([x for x in parts if not same(x.shape, [0])] or parts[:1]))
    return t.node("Concat", *kept, axis=axis) if len(kept) > 1 else kept[0]


@translates("stack")
def _stack(t: Call, parts: Sequence[Value], axis: int) -> Value:
    return t.node("Concat", *(t.unsqueeze(x, axis) for x in operands(t, *parts)), axis=axis)


@translates("repeat")
def _repeat(t: Call, x: Value, repeats: Sequence[Size]) -> Value:
    x = t.unsqueeze(x, *range(len(repeats) - x.ndim))
    return x if all(same(n, 1) for n in repeats) else t.node("Tile", x, t.ints(repeats))


@translates("pad")
def _pad(t: Call, x: Value, pads: Sequence[Size], mode: str, value: Any = None) -> Value:
    pads = [*pads, *[0] * (2 * x.ndim - len(pads))]  # from the last axis
    if all(same(n, 0) for n in pads):
        return x
    fill = None if value is None or same(value, 0) else operands(t, value)[0]
    return t.node("Pad", x, t.ints([*pads[-2::-2], *pads[::-2]]), fill, mode=_PAD_MODES[mode])


@translates("constant_pad_nd")
def _constant_pad(t: Call, x: Value, pads: Sequence[Size], value: Any) -> Value:
    return _pad(t, x, pads, "constant", value)


@translates("tril")
def _tril(t: Call, x: Value, diagonal: Size) -> Value:
    return t.node("Trilu", x, t.constant(diagonal, torch.int64), upper=0)


@translates("triu")
def _triu(t: Call, x: Value, diagonal: Size) -> Value:
    return t.node("Trilu", x, t.constant(diagonal, torch.int64), upper=1)


def _filled(t: Call, value: Any) -> Value:
    (value,) = operands(t, value)
    return t.expand(value, t.result.shape) if t.result.ndim else value


@translates("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided")
@translates("empty_permuted new_empty_strided")
def _zeros(t: Call, *_: Any) -> Value:
    return _filled(t, 0)


@translates("ones ones_like new_ones")
def _ones(t: Call, *_: Any) -> Value:
    return _filled(t, 1)


@translates("full full_like fill")
def _full(t: Call, like: Any, value: Any, *_: Any) -> Value:
    return _filled(t, value)


@translates("new_full")
def _new_full(t: Call, like: Value, shape: Any, value: Any, *_: Any) -> Value:
    return _filled(t, value)


@translates("scalar_tensor")
def _scalar_tensor(t: Call, value: Any, *_: Any) -> Value:
    return _filled(t, value)


def count_up(t: Call, start: Any, end: Any, step: Any = 1) -> Value:
    return t.node("Range", *(t.constant(n, torch.int64) for n in (start, end, step)))


@translates("aten.arange.start_step")
def _arange_by(t: Call, start: Any, end: Any, step: Any, *_: Any) -> Value:
    if all(isinstance(n, int | torch.SymInt) for n in (start, end, step)):
        whole = count_up(t, start, end, step)
        return whole if t.result.dtype == torch.int64 else t.cast(whole, t.result.dtype)
    if not t.result.is_floating_point():
        raise Unsupported("it counts integers in fractions")
    counts = t.cast(count_up(t, 0, t.result.shape[0]), torch.float64)
    offsets = t.node("Mul", counts, t.constant(step, torch.float64))
    return t.cast(t.node("Add", offsets, t.constant(start, torch.float64)), t.result.dtype)


@translates("aten.arange.start")
def _arange_from(t: Call, start: Any, end: Any, *_: Any) -> Value:
    return _arange_by(t, start, end, 1)


@translates("aten.arange.default")
def _arange(t: Call, end: Any, *_: Any) -> Value:
    return _arange_by(t, 0, end, 1)
