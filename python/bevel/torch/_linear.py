"""Linear layers and embeddings whose weights are plain int8 tensors."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from bevel import _native
from bevel._formats import check_format
from bevel.torch._conversion import is_capturing, stand_in, weight_and_bias
from bevel.torch._int8_operators import (
    FloatWeight,
    Matrix,
    all_rows,
    are_equal,
    float_weights,
    int8_rows,
    linear_dynamic,
    linear_with_tangent,
    pack,
    quantize,
    settle,
)
from bevel.torch._watch import private

FORMAT_VERSION = 3
_MATRIX = "codes", "scale", "terms"
_STORED = *_MATRIX, "floats"


class Int8Weights(nn.Module):
    """A module with one matrix, which it holds in one of three ways.

    Usually that is ``codes``, ``scale`` and perhaps ``terms``. A state that was saved while such
    modules stayed in float gives it ``floats``. With neither, it is tied to another module.
    """

    codes: Tensor
    scale: Tensor
    terms: Tensor | None
    floats: Tensor | None
    _float_type: Tensor
    _tied_to: "Int8Weights | None" = None
    _is_transposed = False  # `weight` is [features, rows], as in transformers' Conv1D
    _is_precise = False  # as bevel_rotate_weights has it

    def __init__(self, rows: int, features: int) -> None:
        super().__init__()
        self.register_buffer("codes", torch.zeros(rows, features, dtype=torch.int8))
        self.register_buffer("scale", torch.ones(rows, dtype=torch.float32))
        self.register_buffer("terms", None)
        self.register_buffer("floats", None)
        # Empty: it only follows the model through to(dtype).
        self.register_buffer("_float_type", torch.empty(0), persistent=False)
        # A tensor, since safetensors keeps nothing else of a state_dict.
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))

    def _shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _weight_shape(self) -> tuple[int, ...]:
        return self._shape()[:: -1 if self._is_transposed else 1]

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.T if self._is_transposed else weight

    def _convert(self, weight: Tensor, tied_to: "Int8Weights | None", is_precise: bool) -> None:
        self._is_precise = is_precise
        vars(self)["_tied_to"] = tied_to  # not a submodule, or its tensors would be saved twice
        matrix = (None,) * 3 if tied_to else quantize(self._oriented(weight), is_precise)
        self._buffers.update(zip(_MATRIX, matrix, strict=True))
        self._float_type = weight.new_empty(0)

    def _holder(self) -> "Int8Weights":
        has_own = self._buffers["codes"] is not None or self._buffers["floats"] is not None
        return self if has_own or self._tied_to is None else self._tied_to

    def _matrix(self) -> Matrix:
        holder = self._holder()
        return holder.codes, holder.scale, holder.terms

    @property
    def weight(self) -> Tensor:
        """The weights as floats, kept once asked for. What is written to them is quantized."""
        dtype, matrix, floats = self._float_type.dtype, self._matrix(), self._holder().floats
        if floats is not None:
            return floats
        if is_capturing() or matrix[0].is_meta:
            return self._oriented(all_rows(*matrix, dtype))
        settle(matrix)
        kept = float_weights.get(key := id(matrix[0]))
        if kept is None or kept.tensor.dtype != dtype:
            kept = float_weights[key] = FloatWeight(
                matrix, dtype, self._is_transposed, self._is_precise
            )
        vars(kept.tensor)["_layer_id"] = id(self._holder())
        return kept.tensor

    @weight.setter
    def weight(self, value: Tensor) -> None:
        # `weight += delta` assigns the layer's own, and functional_call a state_dict's stand-in.
        holder = self._holder()
        is_own = getattr(value, "_layer_id", None) == id(holder) or value is holder.floats
        if value is None or not (is_own or _is_stand_in(value)):
            raise AttributeError("an int8 layer's weight cannot be replaced: use weight.copy_()")

    def _settle(self) -> None:
        """Bring what was written to ``weight`` into the buffers."""
        if not is_capturing():
            settle(self._matrix())

    def _take_over(self) -> None:
        """After loading: the buffers are in today's format, and in memory of their own."""
        for name in (*self._buffers, *_STORED):
            tensor = self._buffers.get(name)
            self._buffers[name] = None if tensor is None else private(tensor)
        self.format_version = torch.tensor(FORMAT_VERSION)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the scales and terms in float32 through ``half()`` and ``to(dtype)``."""
        self._settle()
        before = {name: self._buffers[name] for name in _MATRIX}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, old in before.items():
            new = self._buffers[name]
            if old is not None and new is not None and new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        self._settle()
        super()._save_to_state_dict(destination, prefix, *args)
        destination[prefix + "weight"] = stand_in(2)

    def _take_float_weight(self, weight: Tensor, state: dict[str, Any], prefix: str) -> None:
        """Put in the state what the weight becomes."""
        shape = list(self._weight_shape())
        if not weight.is_floating_point() or list(weight.shape) != shape:
            raise RuntimeError(
                f"size mismatch for {prefix}weight: expected floats of shape {shape}, "
                f"not {weight.dtype} {list(weight.shape)}"
            )
        if prefix + "format_version" in state and prefix + "codes" not in state:
            state[prefix + "floats"] = weight
            return
        matrix = quantize(self._oriented(weight.detach()), self._is_precise)
        tie = self._tied_to
        stays_tied = tie is not None and are_equal(matrix, tie._matrix())
        state[prefix + "format_version"] = self.format_version
        for name, tensor in zip(_MATRIX, matrix, strict=True):
            state.pop(prefix + name, None)
            if tensor is not None and not stays_tied:
                state[prefix + name] = tensor

    def _take_form_of(self, state: dict[str, Any], prefix: str) -> None:
        """Make the buffers those that the state should fill."""
        rows, features = self._shape()
        wanted: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        if prefix + "floats" in state:
            wanted["floats"] = self._weight_shape(), self._float_type.dtype
        elif prefix + "codes" in state:
            wanted = {"codes": ((rows, features), torch.int8), "scale": ((rows,), torch.float32)}
            if prefix + "terms" in state:
                wanted["codes"] = (rows, -(-features // 32) * 32), torch.int8
                wanted["terms"] = (3, features), torch.float32
        elif self._tied_to is None or prefix + "format_version" not in state:
            return
        if wanted.keys() == {name for name in _STORED if self._buffers[name] is not None}:
            return
        for name, (shape, _) in wanted.items():  # before anything is lost
            if getattr(state.get(prefix + name), "shape", None) != shape:
                raise RuntimeError(f"size mismatch for {prefix}{name}: expected {list(shape)}")
        self._buffers.update(dict.fromkeys(_STORED))
        with torch.inference_mode(False):
            for name, (shape, dtype) in wanted.items():
                self._buffers[name] = self._float_type.new_zeros(shape, dtype=dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _check_version(state_dict.get(prefix + "format_version", FORMAT_VERSION))
        weight = state_dict.pop(prefix + "weight", None)  # load_state_dict passes a copy
        if weight is not None and not _is_stand_in(weight):
            self._take_float_weight(weight, state_dict, prefix)
        if prefix + "codes" not in state_dict:
            self._settle()
        elif (kept := float_weights.get(id(self.codes))) is not None:
            kept.follow(self._matrix())  # undoes what was written to it
        self._take_form_of(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._take_over()

    def __getstate__(self) -> Any:
        self._settle()
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version(state["_buffers"]["format_version"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._take_over()


def _check_version(saved: Tensor | int) -> None:
    version = int(saved)
    check_format(FORMAT_VERSION if version in (1, 2) else version, FORMAT_VERSION, "layer")


def _is_stand_in(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.shape == stand_in(2).shape


class Linear(Int8Weights):
    """``nn.Linear`` with int8 weights, and inputs that are quantized row by row.

    The weights are not trained. Gradients reach the input as if the rounding were not there.
    """

    bias: Tensor | None
    _shares_packing = False  # with a layer of another bias, so each adds its own afterwards

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(out_features, in_features)
        self.in_features = in_features
        self.out_features = out_features
        self.register_buffer("bias", torch.zeros(out_features) if bias else None)

    @classmethod
    def from_float(cls, linear: nn.Linear) -> Self:
        """Quantize a float layer, in the rotated form that withstands outliers."""
        return cls._of(*weight_and_bias(linear)).train(linear.training)

    @classmethod
    def _of(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        is_precise: bool = False,
        tied_to: Int8Weights | None = None,
        is_transposed: bool = False,
    ) -> Self:
        layer = cls(0, 0, bias=False)
        layer._is_transposed = is_transposed
        layer.out_features, layer.in_features = layer._oriented(weight).shape
        layer._convert(weight, tied_to, is_precise)
        layer.bias = None if bias is None else bias.detach().clone()
        if tied_to is None:
            pack(layer.codes, layer.scale, layer.bias, layer.terms)  # so that errors come now
        return layer

    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to floats ``[..., in_features]``. The result has their type."""
        buffers: dict[str, Any] = self._buffers  # attribute lookup on a module takes a microsecond
        bias = buffers["bias"] if "bias" in buffers else self.bias  # noqa: SIM401
        if buffers["codes"] is None:
            buffers = self._holder()._buffers
            if buffers["floats"] is not None:
                return nn.functional.linear(input, self._oriented(buffers["floats"]), bias)
        if self._shares_packing and bias is not None:
            return _multiply(input, buffers, None) + bias.to(input.dtype)
        return _multiply(input, buffers, bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, dtype=int8"
        )


def _multiply(x: Tensor, buffers: dict[str, Any], bias: Tensor | None) -> Tensor:
    codes, scale, terms = buffers["codes"], buffers["scale"], buffers["terms"]
    result: Tensor
    if forward_ad._current_level >= 0:
        result = linear_with_tangent(x, codes, scale, bias, terms)
    elif (
        type(x) is not Tensor
        or x.requires_grad
        or scale.requires_grad
        or (bias is not None and bias.requires_grad)
        or is_capturing()
    ):
        result = linear_dynamic(x, codes, scale, bias, terms)
    else:  # the dispatcher would cost more than a small layer
        result = _native.linear_dynamic(pack(codes, scale, bias, terms), x, False)
    return result


class TiedEmbedding(Int8Weights):
    """What ``quantize_dynamic`` makes of an ``nn.Embedding`` that is tied to a linear layer."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__(num_embeddings, embedding_dim)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim

    @classmethod
    def _of(cls, weight: Tensor, is_precise: bool, tied_to: Int8Weights | None) -> Self:
        table = cls(0, 0)
        table.num_embeddings, table.embedding_dim = weight.shape
        table._convert(weight, tied_to, is_precise)
        return table

    def _shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def forward(self, input: Tensor) -> Tensor:
        """The rows that these indices name, as floats."""
        if (floats := self._holder().floats) is not None:
            return nn.functional.embedding(input, floats)
        rows: Tensor = int8_rows(input, *self._matrix())
        return rows.to(self._float_type.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, dtype=int8"
