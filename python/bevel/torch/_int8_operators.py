"""The torch operators of int8 layers, on plain tensors, and what is cached for those tensors.

A matrix is ``codes`` and a ``scale`` for each row. With ``terms`` it has the rotated form that
``bevel_rotated`` defines in bevel/quantized.h.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bevel import _native, quantized
from bevel._arrays import Handle
from bevel.quantized._tensor import checked_qtensor
from bevel.torch._transforms import refuse_jvp
from bevel.torch._watch import Watch, private

Matrix = tuple[Tensor, Tensor, Tensor | None]

_MOST_ROTATED_FEATURES = 1 << 16


def quantize(weight: Tensor, is_precise: bool, rotates: bool = True) -> Matrix:
    if rotates and weight.numel() > 0 and weight.shape[1] <= _MOST_ROTATED_FEATURES:
        codes, scale, terms = map(private, _native.rotate_weights(weight, is_precise))
        return codes, scale, terms
    scale, _ = quantized.choose_parameters(weight, "int8", axis=0, symmetric=True)
    codes = quantized.quantize(weight, scale, 0, "int8", axis=0).values
    return private(codes), private(scale), None


def _dequantize(codes: Tensor, scale: Tensor, terms: Tensor | None) -> Tensor:
    """Give it copies: a native call counts as a write to what it reads."""
    if terms is None:
        return codes * scale.unsqueeze(1)
    weight: Tensor = _native.unrotate_weights(codes, scale, terms)
    return weight


def _copy(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().clone()


def _given(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def are_equal(first: Matrix, second: Matrix) -> bool:
    a, b = _given(*first), _given(*second)
    return len(a) == len(b) and all(map(torch.equal, a, b))


def _forgetting(cache: dict[int, Any], codes: Tensor) -> object:
    """While it is kept, the entry for these codes goes with them."""
    forget, key = cache.pop, id(codes)
    return weakref.ref(codes, lambda _: forget(key, None))


# ---- Float copies ----


class FloatWeight:
    """What a layer's ``weight`` hands out, and the matrix that it last stood for."""

    def __init__(
        self, matrix: Matrix, dtype: torch.dtype, is_transposed: bool, is_precise: bool
    ) -> None:
        self._is_transposed, self._is_precise = is_transposed, is_precise
        self._finalizer = _forgetting(float_weights, matrix[0])
        self._matrix: Any = tuple(map(_copy, matrix))
        with torch.inference_mode(False):
            self.tensor = self._values(dtype).contiguous()
        self._start_watching(matrix)

    def _start_watching(self, matrix: Matrix) -> None:
        self.scale_and_terms = matrix[1:]
        self._watch, self._sources = Watch([self.tensor]), Watch(_given(*matrix))

    def _values(self, dtype: torch.dtype) -> Tensor:
        values = _dequantize(*self._matrix).to(dtype)
        return values.T if self._is_transposed else values

    @torch.inference_mode()
    def follow(self, matrix: Matrix) -> None:
        self._matrix = tuple(map(_copy, matrix))
        values = self._values(self.tensor.dtype)
        if not torch.equal(self.tensor, values):  # autograd may hold it, and counts writes
            self.tensor.copy_(values)
        self._start_watching(matrix)

    def settle(self, matrix: Matrix) -> None:
        """Bring what was written to either into the other."""
        if self.tensor.requires_grad:
            self.tensor.requires_grad = False
            raise RuntimeError("an int8 layer's weight cannot be trained, so it was frozen again")
        if not self._watch.holds([self.tensor]):
            self._write_back(matrix)
        elif self._sources.holds(_given(*matrix)):
            return
        self.follow(matrix)

    @torch.inference_mode()
    def _write_back(self, matrix: Matrix) -> None:
        before = self._values(self.tensor.dtype)
        if self.tensor.shape != before.shape:
            raise ValueError(
                f"weight has shape {list(self.tensor.shape)}, expected {list(before.shape)}"
            )
        if torch.equal(self.tensor, before):
            return
        if not are_equal(matrix, self._matrix):
            raise RuntimeError(
                "both weight and its codes or scale were written to, in an unknown order: "
                "call the layer between such writes, or load a state_dict"
            )
        written = _copy(self.tensor.T if self._is_transposed else self.tensor)
        again = quantize(written, self._is_precise, rotates=matrix[2] is not None)
        for old, new in zip(_given(*matrix), _given(*again), strict=True):
            old.copy_(new)


# ---- Packed weights ----


@dataclass
class _Packed:
    scale: Tensor
    terms: Tensor | None
    bias: Tensor | None
    watch: Watch
    handle: Handle
    finalizer: object


# By the id of the codes, not on the module: a compiled or exported graph passes only tensors.
float_weights: dict[int, FloatWeight] = {}
_packed: dict[int, _Packed] = {}


def settle(matrix: Matrix) -> None:
    if (weight := float_weights.get(id(matrix[0]))) is not None:
        weight.settle(matrix)


def settle_among(tensors: Iterable[Tensor]) -> None:
    """Before a model's tensors are read by something that does not call its layers."""
    for tensor in tensors if float_weights else ():
        if (weight := float_weights.get(id(tensor))) is not None:
            weight.settle((tensor, *weight.scale_and_terms))


def pack(codes: Tensor, scale: Tensor, bias: Tensor | None, terms: Tensor | None) -> Handle:
    key = id(codes)
    if key in float_weights:
        settle((codes, scale, terms))
    packed = _packed.get(key)
    tensors = [codes, scale] if terms is None else [codes, scale, terms]
    if bias is not None:
        tensors.append(bias)
    if (
        packed is not None
        and packed.scale is scale
        and packed.bias is bias
        and packed.terms is terms
        and packed.watch.holds(tensors)
    ):
        return packed.handle
    watch = Watch(tensors)
    if terms is None:
        copied = checked_qtensor(_copy(codes), _copy(scale), 0, 0)
        handle = _native.linear_create(copied, _copy(bias))
    else:
        handle = _native.linear_create_rotated(*map(_copy, (codes, scale, terms, bias)))
    _packed[key] = _Packed(scale, terms, bias, watch, handle, _forgetting(_packed, codes))
    return handle


# ---- Operators ----


@torch.library.custom_op("bevel::int8_rows", mutates_args=(), device_types="cpu")
def int8_rows(ids: Tensor, codes: Tensor, scale: Tensor, terms: Tensor | None) -> Tensor:
    settle((codes, scale, terms))
    rows = ids.flatten()
    values = _dequantize(codes.index_select(0, rows), scale.index_select(0, rows), _copy(terms))
    return values.view(*ids.shape, values.shape[1])


@int8_rows.register_fake
def _(ids: Tensor, codes: Tensor, scale: Tensor, terms: Tensor | None) -> Tensor:
    return scale.new_empty((*ids.shape, (codes if terms is None else terms).shape[1]))


def all_rows(codes: Tensor, scale: Tensor, terms: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The float matrix, by operators that can be captured."""
    ids = torch.arange(codes.shape[0], device=codes.device)
    weight: Tensor = int8_rows(ids, codes, _constant(scale), terms)
    return weight.to(dtype)


@torch.library.custom_op("bevel::linear_dynamic", mutates_args=(), device_types="cpu")
def linear_dynamic(
    x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, terms: Tensor | None = None
) -> Tensor:
    result: Tensor = _native.linear_dynamic(pack(codes, scale, bias, terms), x, False)
    return result


@linear_dynamic.register_fake
def _(x: Tensor, codes: Tensor, *_: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scale, _, terms = inputs
    ctx.save_for_backward(codes, scale, terms)


def _pass_straight_through(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = *ctx.needs_input_grad, False, False
    if wanted[2] or wanted[4]:
        raise RuntimeError("the scale of an int8 layer is frozen, and has no gradient")
    codes, scale, terms = ctx.saved_tensors
    grad_bias = grad.reshape(-1, len(codes)).sum(0) if wanted[3] else None
    gradients = grad @ all_rows(codes, scale, terms, grad.dtype), None, None, grad_bias, None
    return gradients[: max(len(ctx.needs_input_grad), 4)]


linear_dynamic.register_autograd(_pass_straight_through, setup_context=_save_weight)
refuse_jvp("bevel::linear_dynamic")  # in a graph that was traced from the layer


def _constant(tensor: Any) -> Any:
    """The same object if it can be, or the layer would be packed again."""
    if tensor is None:
        return None
    tangent = forward_ad.unpack_dual(tensor).tangent  # type: ignore[no-untyped-call]
    return tensor.detach() if tensor.requires_grad or tangent is not None else tensor


def linear_with_tangent(
    x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, terms: Tensor | None
) -> Tensor:
    """A custom operator has no forward-mode rule, so add a zero with the float layer's tangent."""
    exact = x @ all_rows(codes, scale, terms, x.dtype).T
    exact = (exact if bias is None else exact + bias).to(x.dtype)
    y: Tensor = linear_dynamic(x.detach(), codes, _constant(scale), _constant(bias), terms)
    return y + (exact - exact.detach())
