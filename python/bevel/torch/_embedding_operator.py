"""``EmbeddingBag`` as an operator of torch, which tracers and compilers can record."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.dlpack import from_dlpack

from bevel._arrays import Array
from bevel._tensors import recorder
from bevel.embedding import Collection, Table
from bevel.embedding._bag import bag_parts
from bevel.embedding._collection import Batch
from bevel.gpu import DeviceArray


def is_tracing() -> bool:
    """Whether ``jit.trace`` or ``make_fx`` would record a direct call's result as a constant."""
    may_be = torch._C._is_tracing() or torch._C._len_torch_function_stack()
    return bool(may_be and recorder())


@_disable_dynamo
def call_uncompiled(forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Between ``torch.compile``'s graphs. It would otherwise trace the NumPy calls inside."""
    return forward(*arguments)


def as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    if isinstance(array, DeviceArray):
        return from_dlpack(array)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _count_bags(ids: Tensor, offsets: Tensor | None, closed: bool) -> int:
    return ids.shape[0] if offsets is None else max(offsets.numel() - closed, 0)


def batch_of(ids: Tensor, offsets: Tensor | None, weights: Tensor | None, closed: bool) -> Batch:
    parts = bag_parts(ids, offsets, weights, closed)
    return Batch(["input"], parts, [ids.numel()], _count_bags(ids, offsets, closed))


def rows_gradient(weight: Tensor, found: tuple[Array, Array], sparse: bool) -> Tensor:
    ids, values = found
    rows, sums = torch.from_numpy(ids), torch.from_numpy(values).to(weight.dtype)
    if sparse:
        return torch.sparse_coo_tensor(
            rows[None], sums, weight.shape, is_coalesced=True, check_invariants=False
        )
    return torch.zeros_like(weight).index_copy_(0, rows, sums)


def _collection(table: Table, mode: str, padding_idx: int | None) -> Collection:
    return Collection({"weight": table}, {"input": "weight"}, mode, padding_idx=padding_idx)


def table_of(weight: Tensor, dim: int, packing: str) -> Table:
    """``packing`` is a type and a layout, as in "int4 torch", or empty for floats."""
    rows = weight.detach()
    if not packing:
        return Table.wrap(rows)
    dtype, layout = packing.split()
    return Table.from_packed(rows, dim, dtype, layout, copy=False)


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


@torch.library.custom_op("bevel::embedding_bag", mutates_args=(), device_types=("cpu", "cuda"))
def embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    dim: int,
    packing: str,
    mode: str,
    closed: bool,
    padding_idx: int | None,
) -> Tensor:
    collection = _collection(table_of(weight, dim, packing), mode, padding_idx)
    batch = batch_of(ids, offsets, _detached(weights), closed)
    return as_tensor(collection(batch, dtype=None if packing else weight.dtype))


@embedding_bag.register_fake
def _(weight: Tensor, ids: Tensor, offsets: Tensor | None, _: Any, *settings: Any) -> Tensor:
    dim, packing, _, closed, _ = settings
    dim, dtype = (dim, torch.float32) if packing else (weight.shape[1], weight.dtype)
    return weight.new_empty((_count_bags(ids, offsets, closed), dim), dtype=dtype)


@torch.library.custom_op("bevel::embedding_bag_backward", mutates_args=(), device_types="cpu")
def _gradients(
    grad: Tensor,
    wants_rows: bool,
    wants_weights: bool,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    dim: int,
    packing: str,
    mode: str,
    closed: bool,
    padding_idx: int | None,
) -> tuple[Tensor, Tensor]:
    """Of ``weight`` and of ``weights``. One that is not wanted is empty."""
    tables, found = _collection(table_of(weight, dim, packing), mode, padding_idx).gradients(
        batch_of(ids, offsets, _detached(weights), closed),
        grad.detach(),
        weights_gradient=wants_weights,
        frozen=() if wants_rows else ["weight"],
    )
    of_rows, of_weights = grad.new_empty(0), grad.new_empty(0)
    if wants_rows:
        of_rows = rows_gradient(weight, tables["weight"], False)
    if weights is not None and found is not None:
        of_weights = as_tensor(found).to(weights.dtype).reshape(weights.shape)
    return of_rows, of_weights


@_gradients.register_fake
def _(grad: Tensor, wants_rows: bool, wants_weights: bool, *inputs: Any) -> tuple[Tensor, Tensor]:
    weight, _, _, weights, *_ = inputs
    return (
        torch.empty_like(weight) if wants_rows else grad.new_empty(0),
        weights.new_empty(weights.shape) if wants_weights else grad.new_empty(0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[0], ctx.needs_input_grad[3]
    found = _gradients(grad, *wanted, *ctx.saved_tensors, *ctx.settings)
    of_rows, of_weights = (x if wants else None for x, wants in zip(found, wanted, strict=True))
    return of_rows, None, None, of_weights, *[None] * len(ctx.settings)


embedding_bag.register_autograd(_backward, setup_context=_save)
