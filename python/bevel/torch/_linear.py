"""Dynamically quantized linear layers, on plain int8 tensors."""

import copy
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from bevel import quantized
from bevel._formats import check_format

_FORMAT_VERSION = 1

AnyModule = TypeVar("AnyModule", bound=nn.Module)


@dataclass
class _Packed:
    """What is derived from one layer's tensors."""

    stamp: tuple[int, ...]
    layer: quantized.Linear
    watcher: object
    storages: list[object]  # held so that no other tensor can get their addresses
    float_weight: Tensor | None = None


# By the id of the codes, not on the module: a compiled or exported graph passes only tensors.
_packed: dict[int, _Packed] = {}


def _stamp(*tensors: Tensor | None) -> tuple[int, ...]:
    """Changes when a tensor is replaced or written to. Inference tensors do not count writes."""
    stamp: tuple[int, ...] = ()
    for tensor in tensors:
        if tensor is not None:
            stamp += (tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)
    return stamp


def _pack(codes: Tensor, scale: Tensor, bias: Tensor | None) -> _Packed:
    key, stamp = id(codes), _stamp(codes, scale, bias)
    packed = _packed.get(key)
    if packed is None or packed.stamp != stamp:
        layer = quantized.Linear(quantized.QTensor(codes, scale, 0, axis=0), bias)
        forget = _packed.pop
        watcher = weakref.ref(codes, lambda _: forget(key, None))
        storages: list[object] = [
            t.untyped_storage() for t in (codes, scale, bias) if t is not None
        ]
        packed = _packed[key] = _Packed(stamp, layer, watcher, storages)
    return packed


def _dequantize(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scale.unsqueeze(1)).to(dtype)


@torch.library.custom_op("bevel::linear_dynamic", mutates_args=(), device_types="cpu")
def _linear_dynamic(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _pack(codes, scale, bias).layer(x)
    return result


@_linear_dynamic.register_fake
def _(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _pass_straight_through(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return (
        grad @ _dequantize(ctx.saved_tensors[0], ctx.saved_tensors[1], grad.dtype),
        None,
        None,
        None,
    )


_linear_dynamic.register_autograd(_pass_straight_through, setup_context=_save_weight)


class Linear(nn.Module):
    """``nn.Linear`` with int8 weights, a scale per output, and inputs quantized row by row.

    The weights are frozen. Gradients reach the input as if the rounding were not there.
    """

    codes: Tensor
    scale: Tensor
    bias: Tensor | None
    _float_type: Tensor

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.register_buffer("codes", torch.zeros(out_features, in_features, dtype=torch.int8))
        self.register_buffer("scale", torch.ones(out_features, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(out_features) if bias else None)
        # Empty: it only follows the model through to(dtype).
        self.register_buffer("_float_type", torch.empty(0), persistent=False)
        # A tensor, since safetensors keeps nothing else of a state_dict.
        self.register_buffer("format_version", torch.tensor(_FORMAT_VERSION))

    @classmethod
    def from_float(cls, linear: nn.Linear) -> Self:
        """Quantize a float layer, symmetrically and per output."""
        weight = linear.weight.detach()
        layer = cls(linear.in_features, linear.out_features, bias=False)
        layer.scale, _ = quantized.choose_parameters(weight, "int8", axis=0, symmetric=True)
        layer.codes = quantized.quantize(weight, layer.scale, 0, "int8", axis=0).values
        layer._float_type = weight.new_empty(0)
        if linear.bias is not None:
            layer.bias = linear.bias.detach().clone()
        _pack(layer.codes, layer.scale, layer.bias)  # so that errors come now
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:
        """The weights as floats, for models that read them. Kept once they have been asked for."""
        dtype = self._float_type.dtype
        if _is_capturing():
            return _dequantize(self.codes, self.scale, dtype)
        packed = _pack(self.codes, self.scale, self.bias)
        if packed.float_weight is None or packed.float_weight.dtype != dtype:
            with torch.inference_mode(False):
                packed.float_weight = _dequantize(self.codes, self.scale, dtype)
        return packed.float_weight

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to floats ``[..., in_features]``. The result has their type."""
        buffers: dict[str, Any] = self._buffers  # attribute lookup on a module takes a microsecond
        bias = buffers.get("bias")
        tensors = buffers["codes"], buffers["scale"], self.bias if bias is None else bias
        result: Tensor
        if type(input) is not Tensor or input.requires_grad or _is_capturing():
            result = _linear_dynamic(input, *tensors)
        else:  # the dispatcher would cost more than a small layer
            result = _pack(*tensors).layer(input)
        return result

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, dtype=int8"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the scales in float32 through ``half()`` and ``to(dtype)``."""
        scale = self.scale
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.scale.dtype != scale.dtype:
            self.scale = scale.to(self.scale.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        version = state_dict.get(prefix + "format_version", _FORMAT_VERSION)
        check_format(int(version), _FORMAT_VERSION, "layer")
        super()._load_from_state_dict(state_dict, prefix, *args)
        _packed.pop(id(self.codes), None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(int(state["_buffers"]["format_version"]), _FORMAT_VERSION, "layer")
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _is_capturing() -> bool:
    """Whether something watches torch's operators, and would miss a direct call."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


def _carry_over(source: nn.Module, target: nn.Module, memo: dict[int, Any]) -> None:
    """Hooks and other attributes, which then refer to the copy of the model."""
    tensors = "_parameters", "_buffers", "_non_persistent_buffers_set", "_compiled_call_impl"
    state = {name: value for name, value in vars(source).items() if name not in tensors}
    vars(target).update(copy.deepcopy(state, memo))


def quantize_dynamic(model: AnyModule, *, skip: Collection[str] = ()) -> AnyModule:
    """A copy of ``model`` whose ``nn.Linear`` layers are Bevel's int8 ones.

    ``skip`` names modules, as ``named_modules()`` does, to leave in float with all they contain.
    Subclasses of ``nn.Linear`` stay too, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in names if name not in modules]:
        raise ValueError(f"skip names {unknown}, which the model does not have")
    skipped = {id(inner) for name in names for inner in modules[name].modules()}

    # deepcopy takes these in place of the float layers, whose weights it then never copies.
    memo: dict[int, Any] = {}
    replaced = []
    for name, module in model.named_modules():
        if type(module) is nn.Linear and id(module) not in skipped and _is_plain(module):
            try:
                memo[id(module)] = Linear.from_float(module)
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                raise type(error)(f"cannot quantize the weight of {name!r}: {error}") from error
            replaced.append(module)
    result = copy.deepcopy(model, memo)
    for module in replaced:
        _carry_over(module, memo[id(module)], memo)

    # These have a fused float path that reads the weights and would pass our layers by.
    for module in result.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return result


def _is_plain(linear: nn.Linear) -> bool:
    """False if its forward is patched, or a hook sets its weight, as pruning does."""
    return isinstance(linear.weight, nn.Parameter) and "forward" not in vars(linear)
