"""Dynamically quantized linear layers, on plain int8 tensors."""

import copy
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from bevel import quantized

_FORMAT_VERSION = 1

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class _Packed:
    """What is derived from one layer's tensors."""

    stamp: tuple[int, ...]
    layer: quantized.Linear
    watcher: object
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
        packed = _packed[key] = _Packed(
            stamp, layer, weakref.ref(codes, lambda _: forget(key, None))
        )
    return packed


def _dequantize(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.to(scale.dtype) * scale.unsqueeze(1)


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
    return grad @ _dequantize(*ctx.saved_tensors).to(grad.dtype), None, None, None


_linear_dynamic.register_autograd(_pass_straight_through, setup_context=_save_weight)


class Linear(nn.Module):
    """``nn.Linear`` with int8 weights, a scale per output, and inputs quantized row by row.

    The weights are frozen. Gradients reach the input as if the rounding were not there.
    """

    weight_codes: Tensor
    weight_scale: Tensor
    bias: Tensor | None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.register_buffer(
            "weight_codes", torch.zeros(out_features, in_features, dtype=torch.int8)
        )
        self.register_buffer("weight_scale", torch.ones(out_features, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(out_features) if bias else None)
        # A tensor, since safetensors keeps nothing else of a state_dict.
        self.register_buffer("format_version", torch.tensor(_FORMAT_VERSION))

    @classmethod
    def from_float(cls, linear: nn.Linear) -> Self:
        """Quantize a float layer, symmetrically and per output."""
        weight = linear.weight.detach()
        layer = cls(linear.in_features, linear.out_features, bias=False)
        layer.weight_scale, _ = quantized.choose_parameters(weight, "int8", axis=0, symmetric=True)
        layer.weight_codes = quantized.quantize(
            weight, layer.weight_scale, 0, "int8", axis=0
        ).values
        if linear.bias is not None:
            layer.bias = linear.bias.detach().clone()
        _pack(layer.weight_codes, layer.weight_scale, layer.bias)  # so that errors come now
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:
        """The weights in float32, for models that read them. Kept once it has been asked for."""
        if _is_capturing():
            return _dequantize(self.weight_codes, self.weight_scale)
        packed = _pack(self.weight_codes, self.weight_scale, self.bias)
        if packed.float_weight is None:
            with torch.inference_mode(False):
                packed.float_weight = _dequantize(self.weight_codes, self.weight_scale)
        return packed.float_weight

    def forward(self, input: Tensor) -> Tensor:
        buffers: dict[str, Any] = self._buffers  # attribute lookup on a module takes a microsecond
        tensors = buffers["weight_codes"], buffers["weight_scale"], buffers["bias"]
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
        scale = self.weight_scale
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.weight_scale.dtype != scale.dtype:
            self.weight_scale = scale.to(self.weight_scale.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _check_version(state_dict.get(prefix + "format_version", _FORMAT_VERSION))
        super()._load_from_state_dict(state_dict, prefix, *args)
        _packed.pop(id(self.weight_codes), None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version(state["_buffers"]["format_version"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]


Linear.__module__ = "bevel.torch"  # pickles then name the public path


def _is_capturing() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _check_version(version: Tensor | int) -> None:
    if int(version) != _FORMAT_VERSION:
        raise ValueError(
            f"this layer was saved in format {int(version)}: load it with a later Bevel"
        )


def _copy_hooks(source: nn.Module, target: nn.Module) -> None:
    for name, value in vars(source).items():
        if name.startswith("_forward_") and "hooks" in name:
            setattr(target, name, copy.copy(value))


def quantize_dynamic(model: Model, *, skip: Collection[str] = ()) -> Model:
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
    replacements: dict[int, Any] = {}
    for name, module in model.named_modules():
        if type(module) is nn.Linear and id(module) not in skipped and _holds_its_weight(module):
            try:
                replacements[id(module)] = Linear.from_float(module)
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                raise type(error)(f"cannot quantize the weight of {name!r}: {error}") from error
            _copy_hooks(module, replacements[id(module)])
    result = copy.deepcopy(model, replacements)

    # These have a fused float path that reads the weights and would pass our layers by.
    for module in result.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return result


def _holds_its_weight(linear: nn.Linear) -> bool:
    """False under pruning and the old weight norm, whose hooks set the weight before each call."""
    return isinstance(linear.weight, nn.Parameter)
