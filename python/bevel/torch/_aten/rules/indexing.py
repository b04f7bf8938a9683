"""Gathers and scatters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from bevel.torch._aten.nodes import same
from bevel.torch._aten.rules.elementwise import masked_fill, operands
from bevel.torch._aten.rules.views import count_up
from bevel.torch._aten.values import END, Call, Size, Unsupported, Value, decomposes, translates

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}
_MASKS = torch.bool, torch.uint8
_DATA_DEPENDENT = "its shape depends on the data"


def _unwrapped(t: Call, indices: Value, size: Size) -> Value:
    """ONNX counts a negative index from the end. This moves it out of range, as it is in torch."""
    zero, size_ = t.constant(0, indices.dtype), t.constant(size, indices.dtype)
    return t.node("Where", t.node("Less", indices, zero), t.node("Sub", indices, size_), indices)


@translates("embedding")
def embedding(t: Call, table: Value, ids: Value, *_: Any) -> Value:
    return t.node("Gather", table, _unwrapped(t, ids, table.shape[0]), axis=0)


@translates("index_select")
def _index_select(t: Call, x: Value, axis: int, indices: Value) -> Value:
    if x.ndim == 0:
        return x
    return t.node("Gather", x, t.reshape(_unwrapped(t, indices, x.shape[axis]), [-1]), axis=axis)


@translates("gather")
def _gather(t: Call, x: Value, axis: int, indices: Value, _: bool) -> Value:
    if x.ndim == 0 or x.ndim != indices.ndim:
        raise Unsupported("it gathers from a scalar")
    return t.node("GatherElements", x, t.cast(indices, torch.int64), axis=axis)


@decomposes("diagonal")
def _diagonal(x: Tensor, offset: int, row_axis: int, column_axis: int) -> Tensor:
    matrices = x.movedim((row_axis, column_axis), (-2, -1))[
        ..., max(-offset, 0) :, max(offset, 0) :
    ]
    places = torch.arange(torch.sym_min(*matrices.shape[-2:]))
    return matrices[..., places, places]


@decomposes("take")
def _take(x: Tensor, indices: Tensor) -> Tensor:
    return x.reshape(-1)[indices.reshape(-1)].reshape(indices.shape)


@decomposes("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    places = mask.reshape(-1).cumsum(0)  # of the source, after one element that stands for none
    taken = torch.cat([source.new_zeros(1), source.reshape(-1)])[places]
    return torch.where(mask, taken.reshape(x.shape), x)


@dataclass
class _Picks:
    """What indexing with tensors picks."""

    axes: list[int]
    indices: list[Value]
    ndim: int
    """Of the indices, broadcast together."""

    @classmethod
    def of(cls, t: Call, given: Sequence[Value | None]) -> "_Picks":
        picks, axis = cls([], [], 0), 0
        for index in given:
            if index is not None and index.dtype in _MASKS:
                t.expect_whole_model(_DATA_DEPENDENT)
                if index.ndim == 0:
                    raise Unsupported("its mask is a scalar")
                places = t.node("NonZero", index)
                for row in range(index.ndim):
                    picks.add(axis, t.node("Gather", places, t.constant(row, torch.int64)), 1)
                    axis += 1
                continue
            if index is not None:
                picks.add(axis, t.cast(index, torch.int64), index.ndim)
            axis += 1
        return picks

    def add(self, axis: int, index: Value, ndim: int) -> None:
        self.axes.append(axis)
        self.indices.append(index)
        self.ndim = max(self.ndim, ndim)

    def shape(self, t: Call) -> Value:
        def joined(a: Value, b: Value) -> Value:
            return t.node("Expand", a, t.node("Shape", b))

        return t.node("Shape", reduce(joined, self.indices))

    def tuples(self, t: Call) -> Value:
        shape = self.shape(t)
        columns = (t.unsqueeze(t.node("Expand", index, shape), -1) for index in self.indices)
        return t.node("Concat", *columns, axis=-1)

    def order(self, ndim: int) -> list[int]:
        """Of the data, with the indexed axes first."""
        return [*self.axes, *(axis for axis in range(ndim) if axis not in self.axes)]

    def result_order(self, ndim: int) -> list[int]:
        """From the indices' axes first to torch's order, which leaves adjacent ones in place."""
        are_adjacent = self.axes[-1] - self.axes[0] < len(self.axes)
        end = self.ndim + (self.axes[0] if are_adjacent else 0)
        return [*range(self.ndim, end), *range(self.ndim), *range(end, ndim)]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@translates("aten.index.Tensor _unsafe_index")
def _index(t: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    picks = _Picks.of(t, indices)
    if len(picks.axes) == 1:
        return t.node("Gather", x, picks.indices[0], axis=picks.axes[0])
    picked = t.node("GatherND", t.permute(x, picks.order(x.ndim)), picks.tuples(t))
    return t.permute(picked, picks.result_order(t.result.ndim))


@translates("index_put _unsafe_index_put")
def _index_put(t: Call, x: Value, indices: Sequence[Any], values: Value, adds: bool) -> Value:
    *whole, mask = indices
    is_scalar = all(same(size, 1) for size in values.shape)
    if not any(whole) and mask and mask.dtype == torch.bool and is_scalar and not adds:
        wide = t.unsqueeze(mask, *range(mask.ndim, x.ndim - len(whole)))
        return masked_fill(t, x, wide, t.reshape(values, []))
    picks = _Picks.of(t, indices)
    order = picks.order(x.ndim)
    rest = [x.shape[axis] for axis in order[len(picks.axes) :]]
    ndim = picks.ndim + len(rest)
    updates = t.unsqueeze(t.cast(values, x.dtype), *range(ndim - values.ndim))
    updates = t.squeeze(updates, *range(values.ndim - ndim))
    updates = t.permute(updates, _inverse(picks.result_order(ndim)))
    updates = t.node("Expand", updates, t.node("Concat", picks.shape(t), t.ints(rest), axis=0))
    how = "add" if adds else "none"
    written = t.node("ScatterND", t.permute(x, order), picks.tuples(t), updates, reduction=how)
    return t.permute(written, _inverse(order))


def _scatter_elements(t: Call, x: Value, axis: int, indices: Value, source: Any, how: str) -> Value:
    if x.ndim == 0 or x.ndim != indices.ndim:
        raise Unsupported("it scatters to a scalar")
    (updates,) = operands(t, source)
    if not isinstance(source, Value) or source.ndim == 0:
        updates = t.expand(updates, indices.shape)
    elif not same(source.shape, indices.shape):
        updates = t.node("Slice", updates, t.ints([0] * x.ndim), t.ints(indices.shape))
    return t.node("ScatterElements", x, indices, updates, axis=axis, reduction=how)


@translates("scatter")
def _scatter(t: Call, x: Value, axis: int, indices: Value, source: Any, how: str = "") -> Value:
    return _scatter_elements(t, x, axis, indices, source, _REDUCTIONS.get(how, "none"))


@translates("scatter_add")
def _scatter_add(t: Call, x: Value, axis: int, indices: Value, source: Value) -> Value:
    return _scatter_elements(t, x, axis, indices, source, "add")


@translates("scatter_reduce")
def _scatter_reduce(
    t: Call, x: Value, axis: int, indices: Value, source: Value, how: str, includes_x: bool
) -> Value:
    if how not in _REDUCTIONS:
        raise Unsupported(f"it reduces by {how}")
    if not includes_x:  # an update takes part twice in an extreme, and no harm is done
        start = {"sum": 0, "prod": 1}.get(how, source)
        cleared = _scatter_elements(t, x, axis, indices, start, "none")
        x = Value(cleared.origin, 0, x.fake)
    return _scatter_elements(t, x, axis, indices, source, _REDUCTIONS[how])


@translates("slice_scatter")
def _slice_scatter(
    t: Call, x: Value, source: Value, axis: int, start: Any, end: Any, step: Size
) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    (updates,) = operands(t, source)
    if same(source.shape, x.shape):
        return updates
    if same(step, 1):
        return _spliced(t, x, updates, axis, start, source.shape[axis])
    places = t.slice(count_up(t, 0, x.shape[axis]), 0, start, end, step)
    places = t.expand(t.unsqueeze(places, *range(1, x.ndim - axis % x.ndim)), source.shape)
    return t.node("ScatterElements", x, places, updates, axis=axis)


@translates("select_scatter")
def _select_scatter(t: Call, x: Value, source: Value, axis: int, index: Size) -> Value:
    return _spliced(t, x, t.unsqueeze(operands(t, source)[0], axis), axis, index, 1)


def _spliced(t: Call, x: Value, part: Value, axis: int, start: Size, length: Size) -> Value:
    after = t.slice(t.slice(x, axis, start), axis, length)
    return t.node("Concat", t.slice(x, axis, 0, start), part, after, axis=axis)


@translates("one_hot")
def _one_hot(t: Call, x: Value, classes: Size) -> Value:
    if same(classes, -1):
        raise Unsupported(_DATA_DEPENDENT)
    places = t.unsqueeze(x, -1)
    ones = t.expand(t.constant(1, torch.int64), [*x.shape, 1])
    zeros = t.expand(t.constant(0, torch.int64), t.result.shape)
    return t.node("ScatterElements", zeros, places, ones, axis=-1)


@translates("nonzero")
def _nonzero(t: Call, x: Value) -> Value:
    t.expect_whole_model(_DATA_DEPENDENT)
    return t.permute(t.node("NonZero", x), [1, 0])


@translates("masked_select")
def _masked_select(t: Call, x: Value, mask: Value) -> Value:
    t.expect_whole_model(_DATA_DEPENDENT)
    chosen = t.reshape(t.expand(mask, x.shape), [-1])
    return t.node("Compress", t.reshape(t.expand(x, mask.shape), [-1]), chosen, axis=0)


@translates("item _local_scalar_dense")
def _item(t: Call, x: Value) -> Value:
    t.expect_whole_model("it makes a number of Python's")
    dtype = torch.float64 if x.dtype.is_floating_point else torch.int64
    return t.reshape(t.cast(x, dtype), [])
