"""FBGEMM's jagged operators of one level, and torch's ways to say the same."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
