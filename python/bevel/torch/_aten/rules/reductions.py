"""Reductions, softmax, scans and sorting."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bevel.torch._aten.rules.elementwise import operands
from bevel.torch._aten.rules.views import count_up
from bevel.torch._aten.values import Call, Size, Unsupported, Value, decomposes, translates

_SLOWER = "torch's kernel is faster"
_MOST_DOUBLINGS = 31


def _axes(ndim: int, given: Any) -> list[int]:
    """From the end, which is how the passes know a norm over the last ones."""
    listed = [given] if isinstance(given, int) else given or range(ndim)
    return sorted(axis % ndim - ndim for axis in listed) if ndim else []


def _reduce(kind: str, t: Call, x: Value, ndim: int, axes: Any, keeps: bool) -> Value:
    axes = _axes(ndim, axes)
    return t.node(kind, x, t.ints(axes), keepdims=keeps) if axes else x


def _along(kind: str, t: Call, x: Value, axes: Any = None, keeps: bool = False, *_: Any) -> Value:
    return _reduce(kind, t, t.cast(x, t.result.dtype), x.ndim, axes, keeps)


def _over_all(kind: str, t: Call, x: Value, *_: Any) -> Value:
    return _along(kind, t, x)


for _name, _kind in {
    "sum": "Sum",
    "mean": "Mean",
    "prod": "Prod",
    "max": "Max",
    "min": "Min",
}.items():
    translates(f"aten.{_name}.default")(partial(_over_all, f"Reduce{_kind}"))
for _name, _kind in {
    "aten.sum.dim_IntList": "Sum",
    "aten.mean.dim": "Mean",
    "aten.prod.dim_int": "Prod",
    "amax": "Max",
    "amin": "Min",
    "logsumexp": "LogSumExp",
}.items():
    translates(_name)(partial(_along, f"Reduce{_kind}"))


def _truth(kind: str, t: Call, x: Value, axes: Any = None, keeps: bool = False) -> Value:
    truth = t.cast(x, torch.bool)
    if axes != []:
        truth = _reduce(kind, t, truth, x.ndim, axes, keeps)
    return truth if t.result.dtype == torch.bool else t.cast(truth, t.result.dtype)


translates("any")(partial(_truth, "ReduceMax"))
translates("all")(partial(_truth, "ReduceMin"))


def _place(kind: str, t: Call, x: Value, axis: int | None, keeps: bool) -> Value:
    if axis is None or x.ndim == 0:
        return t.reshape(t.node(kind, t.reshape(x, [-1]), axis=0), [1] * (x.ndim * keeps))
    return t.node(kind, x, axis=axis, keepdims=keeps)


def _extreme(which: str, t: Call, x: Value, axis: int, keeps: bool) -> list[Value]:
    extreme = _reduce(f"Reduce{which}", t, x, x.ndim, axis, keeps)
    return [extreme, _place(f"Arg{which}", t, x, axis, keeps)]


for _kind in ("Max", "Min"):
    translates(f"arg{_kind.lower()}")(partial(_place, f"Arg{_kind}"))
    translates(f"aten.{_kind.lower()}.dim")(partial(_extreme, _kind))


@translates("linalg_vector_norm")
def _vector_norm(t: Call, x: Value, order: float, axes: Any, keeps: bool, _: Any) -> Any:
    if x.ndim == 0 or order not in (1, 2):
        return NotImplemented
    return _along("ReduceL1" if order == 1 else "ReduceL2", t, x, axes, keeps)


@decomposes("aten.var_mean.correction")
def _var_mean(x: Tensor, axes: Any, correction: Any, keeps: bool) -> tuple[Tensor, Tensor]:
    axes, correction = _axes(x.ndim, axes), 1 if correction is None else correction
    squares = (x - x.mean(axes, keepdim=True)).square()
    if correction == 0:
        return squares.mean(axes, keeps), x.mean(axes, keeps)
    count = torch.scalar_tensor(math.prod(x.shape[axis] for axis in axes), dtype=x.dtype)
    return squares.sum(axes, keeps) / (count - correction).clamp_min(0), x.mean(axes, keeps)


@decomposes("aten.var.correction")
def _var(*arguments: Any) -> Tensor:
    return _var_mean(*arguments)[0]


def _softmax(kind: str, t: Call, x: Value, axis: int, *_: Any) -> Value:
    if t.result.dtype != torch.float32 or x.ndim == 0:
        raise Unsupported("Bevel's takes rows of torch.float32")
    return t.node(kind, *operands(t, x), axis=_axes(x.ndim, axis)[0])


translates("softmax _softmax")(partial(_softmax, "Softmax"))
translates("log_softmax _log_softmax")(partial(_softmax, "LogSoftmax"))


@translates("cumsum")
def _cumsum(t: Call, x: Value, axis: int, _: Any) -> Value:
    (cast,) = operands(t, x)
    return t.node("CumSum", cast, t.constant(axis, torch.int64)) if x.ndim else cast


def _running_extreme(comparison: str, t: Call, x: Value, axis: int) -> list[Value]:
    """A scan that doubles its reach in each step. Of equal values, and of NaNs, the last counts."""
    t.expect_whole_model(_SLOWER)
    if x.ndim == 0 or x.dtype == torch.bool:
        raise Unsupported("it scans a scalar or booleans")
    axis, length = axis % x.ndim, x.shape[axis]
    places, zero = count_up(t, 0, length), t.constant(0, torch.int64)
    best = [x, t.expand(t.unsqueeze(places, *range(1, x.ndim - axis)), x.shape)]
    for step in range((length - 1).bit_length() if isinstance(length, int) else _MOST_DOUBLINGS):
        behind = t.node("Max", t.node("Sub", places, t.constant(2**step, torch.int64)), zero)
        earlier = [t.node("Gather", own, behind, axis=axis) for own in best]
        stays = t.node(comparison, best[0], earlier[0])
        if x.dtype.is_floating_point:
            stays = t.node("Or", stays, t.node("IsNaN", best[0]))
        best = [t.node("Where", stays, *pair) for pair in zip(best, earlier, strict=True)]
    return best


translates("cummax")(partial(_running_extreme, "GreaterOrEqual"))
translates("cummin")(partial(_running_extreme, "LessOrEqual"))


@translates("aten.searchsorted.Tensor")
def _searchsorted(t: Call, bounds: Value, x: Value, _: bool, right: bool, *rest: Any) -> Value:
    """It counts the bounds that come before each value, so their order does not matter."""
    t.expect_whole_model(_SLOWER)
    dtype = torch.result_type(bounds.fake, x.fake)
    rows = t.unsqueeze(t.cast(bounds, dtype), *[-2] * (bounds.ndim > 1))
    kind = "Less" if right or rest[0] == "right" else "LessOrEqual"
    are_before = t.node("Not", t.node(kind, t.unsqueeze(t.cast(x, dtype), -1), rows))
    return t.node("ReduceSum", t.cast(are_before, t.result.dtype), t.ints([-1]), keepdims=0)


@translates("aten.bucketize.Tensor")
def _bucketize(t: Call, x: Value, bounds: Value, is_int32: bool, right: bool) -> Value:
    return _searchsorted(t, bounds, x, is_int32, right, None)


@translates("_cdist_forward")
def _cdist(t: Call, a: Value, b: Value, order: float, _: Any) -> Value:
    t.expect_whole_model(_SLOWER)
    if order not in (1, 2):
        raise Unsupported(f"its order is {order}")
    differences = t.node("Sub", t.unsqueeze(a, -2), t.unsqueeze(b, -3))
    return t.node(f"ReduceL{int(order)}", differences, t.ints([-1]), keepdims=0)


@translates("topk")
def _topk(t: Call, x: Value, k: Size, axis: int, largest: bool, *_: Any) -> Any:
    if x.ndim == 0 or x.dtype == torch.bool:
        raise Unsupported("it sorts a scalar or booleans")
    return t.nodes(2, "TopK", x, t.ints([k]), axis=axis, largest=largest)


@translates("aten.sort.default")
def _sort(t: Call, x: Value, axis: int, descending: bool) -> Any:
    return _topk(t, x, x.shape[axis] if x.ndim else 1, axis, descending)


@translates("aten.sort.stable")
def _stable_sort(t: Call, x: Value, _: bool, axis: int, descending: bool) -> Any:
    return _sort(t, x, axis, descending)
