"""The jagged functions as operators of torch, with their derivatives.

bevel.jagged comes here for a tensor that autograd or a compiler follows. Backward passes are made
of these operators and torch's own, so they can be compiled and, but for attention's, differentiated
again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.library import custom_op

from bevel import _native
from bevel._arrays import Array, as_ids, as_numpy
from bevel._tensors import refuse_tangent
from bevel.jagged._arithmetic import ADD, DENSE_BMM, JAGGED_BMM, MULTIPLY
from bevel.jagged._operators import _MEAN, _SUM, _padding


def _tensor(given: Array, name: str) -> Tensor:
    if not isinstance(given, Tensor):
        return torch.tensor(as_numpy(as_ids(given, name) if name == "offsets" else given, name))
    if forward_ad._current_level >= 0:
        refuse_tangent(given, name)
    return given


def _segments(offsets: Tensor) -> int:
    return offsets.shape[0] - 1


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))
    ctx.settings = [x for x in inputs if not isinstance(x, Tensor)]


# ---- Reductions ----


@custom_op("bevel::segment_reduce", mutates_args=())
def _reduce(values: Tensor, offsets: Tensor, reduction: int, batch_size: int) -> Tensor:
    out: Tensor = _native.segment_reduce(reduction, values.detach(), offsets, batch_size, None)
    return out


@_reduce.register_fake
def _(values: Tensor, offsets: Tensor, reduction: int, _: int) -> Tensor:
    widens = reduction == _MEAN and not values.is_floating_point()
    dtype = torch.float64 if widens else values.dtype
    return values.new_empty((_segments(offsets), *values.shape[1:]), dtype=dtype)


def _spread(by_segment: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """Each value gets its segment's row, and one that is in no segment gets zeros."""
    places = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    border = by_segment.new_zeros((1, *by_segment.shape[1:]))
    segments = torch.searchsorted(offsets.contiguous(), places, right=True)
    return torch.cat([border, by_segment, border]).index_select(0, segments)


def _save_reduction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, ctx.reduction, ctx.batch_size = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(offsets, *((values, output) if ctx.reduction > _MEAN else ()))


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, *extremes = ctx.saved_tensors
    offsets = offsets.long() * ctx.batch_size
    if ctx.reduction == _MEAN:
        grad = grad / offsets.diff().clamp(min=1).view(-1, *[1] * (grad.ndim - 1))
    if not extremes:
        return _spread(grad, offsets, ctx.rows), None, None, None
    values, result = (x.detach() for x in extremes)
    wins = (values == _spread(result, offsets, ctx.rows)) | values.isnan()
    share = grad / _reduce(wins.long(), offsets, _SUM, 1).clamp(min=1)  # ties divide it evenly
    return torch.where(wins, _spread(share, offsets, ctx.rows), 0), None, None, None


_reduce.register_autograd(_reduce_backward, setup_context=_save_reduction)


def segment_reduce(reduction: int, values: Tensor, offsets: Array, batch_size: int) -> Any:
    return _reduce(_tensor(values, "values"), _tensor(offsets, "offsets"), reduction, batch_size)


@custom_op("bevel::segment_softmax", mutates_args=())
def _softmax(values: Tensor, offsets: Tensor) -> Tensor:
    out: Tensor = _native.segment_softmax(values.detach(), offsets, None)
    return out


@_softmax.register_fake
def _(values: Tensor, _: Tensor) -> Tensor:
    return values.new_empty(values.shape)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, offsets = ctx.saved_tensors
    means = _reduce(grad * weights, offsets, _SUM, 1)
    return weights * (grad - _spread(means, offsets.long(), grad.shape[0])), None


_softmax.register_autograd(_softmax_backward, setup_context=_save_softmax)


def segment_softmax(values: Tensor, offsets: Array) -> Any:
    return _softmax(_tensor(values, "values"), _tensor(offsets, "offsets"))


# ---- Offsets and padding ----


@custom_op("bevel::lengths_to_offsets", mutates_args=())
def _offsets(lengths: Tensor, dtype: torch.dtype) -> Tensor:
    out: Tensor = _native.lengths_to_offsets(lengths, dtype, None)
    return out


@_offsets.register_fake
def _(lengths: Tensor, dtype: torch.dtype) -> Tensor:
    return lengths.new_empty(lengths.shape[0] + 1, dtype=dtype)


def lengths_to_offsets(lengths: Tensor) -> Any:
    return _offsets(lengths, lengths.dtype)


@custom_op("bevel::to_padded_dense", mutates_args=())
def _pad(values: Tensor, offsets: Tensor, max_length: int, padding: torch.types.Number) -> Tensor:
    fill = _padding(padding, values)
    out: Tensor = _native.to_padded_dense(values.detach(), offsets, max_length, fill, None)
    return out


@_pad.register_fake
def _(values: Tensor, offsets: Tensor, max_length: int, _: Any) -> Tensor:
    return values.new_empty((_segments(offsets), max_length, *values.shape[1:]))


@custom_op("bevel::from_padded_dense", mutates_args=())
def _unpad(dense: Tensor, offsets: Tensor, rows: int | None) -> Tensor:
    """With ``rows``, the offsets may leave some out, and those are zeros."""
    first, end = (0, 0) if rows is None else (int(offsets[0]), int(offsets[-1]))
    if rows is None or (first, end) == (0, rows):
        out: Tensor = _native.from_padded_dense(dense.detach(), offsets, None)
        return out
    out = dense.new_zeros((rows, *dense.shape[2:]))
    _native.from_padded_dense(dense.detach(), offsets - first, out[first:end])
    return out


@_unpad.register_fake
def _(dense: Tensor, _: Tensor, rows: int | None) -> Tensor:
    total: Any = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
    return dense.new_empty((total, *dense.shape[2:]))


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(inputs[1])


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _unpad(grad, *ctx.saved_tensors, ctx.shape[0]), None, None, None


def _unpad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _pad(grad, *ctx.saved_tensors, ctx.shape[1], 0), None, None


_pad.register_autograd(_pad_backward, setup_context=_save_shape)
_unpad.register_autograd(_unpad_backward, setup_context=_save_shape)


def to_padded_dense(values: Tensor, offsets: Array, max_length: int, padding: Any) -> Any:
    return _pad(_tensor(values, "values"), _tensor(offsets, "offsets"), max_length, padding)


def from_padded_dense(dense: Tensor, offsets: Array) -> Any:
    return _unpad(_tensor(dense, "dense"), _tensor(offsets, "offsets"), None)


# ---- Arithmetic ----


@custom_op("bevel::jagged_arithmetic", mutates_args=())
def _arithmetic(operation: int, values: Tensor, offsets: Tensor, other: Tensor) -> Tensor:
    out: Tensor = _native.jagged_arithmetic(
        operation, values.detach(), offsets, other.detach(), None
    )
    return out


@_arithmetic.register_fake
def _(operation: int, values: Tensor, offsets: Tensor, other: Tensor) -> Tensor:
    if operation == JAGGED_BMM:
        return values.new_empty((_segments(offsets), values.shape[1], other.shape[-1]))
    if operation == DENSE_BMM:
        return values.new_empty((values.shape[0], other.shape[-1]))
    return values.new_empty(values.shape)


def _arithmetic_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, offsets, y = ctx.saved_tensors
    derivatives: dict[int, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        ADD: (lambda: grad, lambda: _pad(grad, offsets, y.shape[1], 0)),
        MULTIPLY: (
            lambda: _arithmetic(MULTIPLY, grad, offsets, y),
            lambda: _pad(grad * x, offsets, y.shape[1], 0),
        ),
        DENSE_BMM: (
            lambda: _arithmetic(DENSE_BMM, grad, offsets, y.mT),
            lambda: _arithmetic(JAGGED_BMM, x, offsets, grad),
        ),
        JAGGED_BMM: (
            lambda: _arithmetic(DENSE_BMM, y, offsets, grad.mT),
            lambda: _arithmetic(DENSE_BMM, x, offsets, grad),
        ),
    }
    of_x, of_y = derivatives[ctx.settings[0]]
    _, wants_x, _, wants_y = ctx.needs_input_grad
    return None, of_x() if wants_x else None, None, of_y() if wants_y else None


_arithmetic.register_autograd(_arithmetic_backward, setup_context=_save_inputs)


def arithmetic(operation: int, values: Array, offsets: Array, other: Array) -> Any:
    operands = _tensor(values, "values"), _tensor(offsets, "offsets"), _tensor(other, "dense")
    return _arithmetic(operation, *operands)


@custom_op("bevel::jagged_attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool, scale: float | None
) -> Tensor:
    operands = q.detach(), k.detach(), v.detach()
    out: Tensor = _native.jagged_attention(*operands, offsets, causal, scale)
    return out


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


@custom_op("bevel::jagged_attention_backward", mutates_args=())
def _attention_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = grad.detach(), q.detach(), k.detach(), v.detach()
    return _native.jagged_attention_backward(*operands, offsets, causal, scale=scale)


@_attention_gradients.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


def _attention_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_gradients(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


_attention.register_autograd(_attention_backward, setup_context=_save_inputs)


def attention(q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: Any) -> Any:
    operands = map(_tensor, (q, k, v, offsets), ("q", "k", "v", "offsets"))
    return _attention(*operands, bool(causal), scale)


# ---- Moves ----


@_disable_dynamo
def move(
    function: Callable[..., Sequence[Array]], operands: Sequence[Array], results: Sequence[int]
) -> list[Array]:
    """Calls ``function``, which gives the rows of each operand, moved, as one of its ``results``.

    It moves the rows' numbers in place of a tensor that needs a gradient, and torch then gathers
    those rows. Sizes depend on the data, so this runs between ``torch.compile``'s graphs.
    """
    learns = [isinstance(x, Tensor) and x.requires_grad and x.ndim > 0 for x in operands]
    numbers = (
        torch.arange(len(x), device=x.device) if wanted else x
        for x, wanted in zip(operands, learns, strict=True)
    )
    moved = list(function(*numbers))
    for x, wanted, at in zip(operands, learns, results, strict=True):
        if wanted:
            moved[at] = x.index_select(0, torch.as_tensor(moved[at]))
    return moved


def regroup(matrices: Sequence[Array], blocks: Sequence[Sequence[int]]) -> Tensor:
    matrices = [_tensor(matrix, "a matrix") for matrix in matrices]
    if len(dtypes := {matrix.dtype for matrix in matrices}) > 1:
        raise TypeError(f"the matrices have the types {dtypes}, expected one")
    columns = [matrices[matrix][:, first : first + width] for matrix, first, width in blocks]
    return torch.cat([matrices[0][:, :0], *columns], 1)
