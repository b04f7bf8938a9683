"""Bevel's jagged operators, FBGEMM's of one level, and torch's ways to say the same."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bevel.jagged._arithmetic import ADD, DENSE_BMM, MULTIPLY
from bevel.jagged._operators import _MAX, _MEAN, _MIN, _SUM
from bevel.torch._aten.rules.views import count_up
from bevel.torch._aten.values import Call, Size, Unsupported, Value, decomposes, translates


def _only(t: Call, offsets: Sequence[Value]) -> Value:
    if len(offsets) != 1:
        raise Unsupported("it has several levels of offsets")
    return t.cast(offsets[0], torch.int64)


def _offsets(t: Call, lengths: Value, zero: Value) -> Value:
    sums = t.node("CumSum", lengths, t.constant(0, torch.int64))
    return t.node("Concat", zero, sums, axis=0)


@translates("fbgemm.asynchronous_complete_cumsum")
def _complete_cumsum(t: Call, lengths: Value) -> Value:
    if lengths.ndim != 1:
        raise Unsupported("its lengths are a matrix")
    return _offsets(t, lengths, t.constant([0], lengths.dtype))


@decomposes("fbgemm.asynchronous_inclusive_cumsum")
def _inclusive_cumsum(x: Tensor) -> Tensor:
    return x.flatten().cumsum(0, dtype=x.dtype).view_as(x)


@decomposes("fbgemm.asynchronous_exclusive_cumsum")
def _exclusive_cumsum(x: Tensor) -> Tensor:
    return _inclusive_cumsum(x) - x


@translates("fbgemm.jagged_to_padded_dense fbgemm.jagged_to_padded_dense_forward")
def _to_padded(
    t: Call, values: Value, offsets: Any, lengths: Sequence[Size], padding: Any
) -> Value:
    fill = t.constant(padding, values.dtype) if padding != 0 else None
    return t.node("JaggedToPadded", values, _only(t, offsets), t.ints(lengths), fill)


@translates("fbgemm.jagged_2d_to_dense fbgemm.jagged_1d_to_dense")
def _to_dense(t: Call, values: Value, offsets: Value, length: Size, padding: Any = 0) -> Value:
    return _to_padded(t, values, [offsets], [length], padding)


@translates("fbgemm.dense_to_jagged_forward")
def _to_jagged(t: Call, padded: Value, offsets: Sequence[Value], *_: Any) -> Value:
    return t.node("PaddedToJagged", padded, _only(t, offsets))


def _beside(kind: str) -> Any:
    """For operators that give a jagged result and its offsets."""

    def rule(t: Call, values: Value, offsets: Sequence[Value], padded: Value) -> Any:
        if not t.result[0].shape == values.fake.shape:
            raise Unsupported("its result has other rows than its values")
        return [t.node(kind, values, _to_jagged(t, padded, offsets)), list(offsets)]

    return rule


translates("fbgemm.jagged_dense_elementwise_add_jagged_output")(_beside("Add"))
translates("fbgemm.jagged_dense_elementwise_mul")(_beside("Mul"))


@translates("fbgemm.dense_to_jagged")
def _to_jagged_with_offsets(t: Call, padded: Value, offsets: Sequence[Value], *_: Any) -> Any:
    return [_to_jagged(t, padded, offsets), list(offsets)]


@translates("fbgemm.jagged_dense_elementwise_add")
def _add_to_padded(t: Call, values: Value, offsets: Sequence[Value], padded: Value) -> Value:
    return t.node("Add", _to_padded(t, values, offsets, padded.shape[1:2], 0), padded)


@translates("aten.repeat_interleave.Tensor")
def _samples_of_rows(t: Call, lengths: Value, _: Any) -> Value:
    t.expect_whole_model("its shape depends on the data")
    offsets = _offsets(t, t.cast(lengths, torch.int64), t.ints([0]))
    return t.cast(t.node("SamplesOfRows", offsets), lengths.dtype)


@translates("fbgemm.offsets_range")
def _offsets_range(t: Call, starts: Value, total: Size) -> Value:
    offsets = t.node("Concat", t.cast(starts, torch.int64), t.ints([total]), axis=0)
    firsts = t.node("Gather", offsets, t.node("SamplesOfRows", offsets))
    return t.cast(t.node("Sub", count_up(t, 0, total), firsts), starts.dtype)


@translates("fbgemm.segment_sum_csr")
def _segment_sum(t: Call, batch_size: Size, segments: Value, values: Value) -> Value:
    offsets = t.node("Mul", t.cast(segments, torch.int64), t.constant(batch_size, torch.int64))
    bounds = t.slice(offsets, 0, 0, 1), t.slice(offsets, 0, -1)
    samples = t.node("SamplesOfRows", t.node("Sub", offsets, bounds[0]))
    zeros = t.expand(t.constant(0, values.dtype), t.result.shape)
    terms = t.node("Slice", values, *bounds)
    return t.node("ScatterElements", zeros, samples, terms, reduction="add")


# ---- bevel.jagged ----


@translates("bevel.lengths_to_offsets")
def _lengths_to_offsets(t: Call, lengths: Value, _: torch.dtype) -> Value:
    return _complete_cumsum(t, lengths)


@translates("bevel.to_padded_dense")
def _own_to_padded(t: Call, values: Value, offsets: Value, length: Size, padding: Any) -> Value:
    return _to_padded(t, values, [offsets], [length], padding)


@translates("bevel.from_padded_dense")
def _own_to_jagged(t: Call, padded: Value, offsets: Value, rows: Size | None) -> Value:
    t.expect_whole_model("its shape depends on the data")
    return _to_jagged(t, padded, [offsets])


@translates("bevel.jagged_attention")
def _attention(t: Call, q: Value, k: Value, v: Value, offsets: Value, *settings: Any) -> Value:
    causal, scale = settings
    t.expect_float32(q, k, v)
    one_head = [1] * (q.ndim == 2)
    attributes = {"is_causal": causal} | ({} if scale is None else {"scale": float(scale)})
    operands = (t.unsqueeze(x, *one_head) for x in (q, k, v))
    attended = t.node("JaggedAttention", *operands, _only(t, [offsets]), **attributes)
    return t.squeeze(attended, *one_head)


def _lengths(t: Call, offsets: Value) -> Value:
    return t.node("Sub", t.slice(offsets, 0, 1), t.slice(offsets, 0, 0, -1))


def _to_longest(t: Call, values: Value, offsets: Value, padding: float = 0) -> Value:
    """The graph has no jagged form of the operators that call this."""
    t.expect_whole_model("Bevel's own operator needs no padding")
    t.expect_float32(values)
    longest = t.node("ReduceMax", t.node("Concat", t.ints([1]), _lengths(t, offsets), axis=0))
    fill = t.constant(padding, values.dtype) if padding else None
    return t.node("JaggedToPadded", values, offsets, longest, fill)


@translates("bevel.jagged_arithmetic")
def _arithmetic(t: Call, operation: int, values: Value, given: Value, other: Value) -> Value:
    t.expect_whole_model("Bevel's own operator needs no padding")
    offsets = _only(t, [given])
    if operation in (ADD, MULTIPLY):
        kind = "Add" if operation == ADD else "Mul"
        return t.node(kind, values, t.node("PaddedToJagged", other, offsets))
    padded = _to_longest(t, values, offsets)
    if operation == DENSE_BMM:
        return t.node("PaddedToJagged", t.node("MatMul", padded, other), offsets)
    return t.node("MatMul", t.permute(padded, [0, 2, 1]), _to_longest(t, other, offsets))


@translates("bevel.segment_softmax")
def _segment_softmax(t: Call, values: Value, given: Value) -> Value:
    offsets = _only(t, [given])
    weights = t.node("Softmax", _to_longest(t, values, offsets, -math.inf), axis=1)
    return t.node("PaddedToJagged", weights, offsets)


@translates("bevel.segment_reduce")
def _segment_reduce(t: Call, values: Value, given: Value, reduction: int, step: Size) -> Value:
    offsets = t.node("Mul", _only(t, [given]), t.constant(step, torch.int64))
    kind, padding = {_MIN: ("Min", math.inf), _MAX: ("Max", -math.inf)}.get(reduction, ("Sum", 0))
    padded = _to_longest(t, values, offsets, padding)
    result = t.node(f"Reduce{kind}", padded, t.ints([1]), keepdims=0)
    if reduction == _SUM:
        return result
    counts = t.unsqueeze(t.cast(_lengths(t, offsets), values.dtype), *range(1, values.ndim))
    result = t.node("Div", result, counts) if reduction == _MEAN else result
    zero = t.constant(0, values.dtype)
    return t.node("Where", t.node("Greater", counts, zero), result, zero)
