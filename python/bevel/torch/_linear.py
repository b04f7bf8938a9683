"""Dynamically quantized linear layers, on plain int8 tensors."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bevel import _native, quantized
from bevel._arrays import Handle
from bevel._formats import check_format
from bevel.quantized._tensor import checked_qtensor
from bevel.torch._conversion import deep_copy, evaluating, is_capturing, skipped_modules, stand_in
from bevel.torch._transforms import refuse_jvp
from bevel.torch._watch import Watch, private

_FORMAT_VERSION = 2
_WEIGHT_HOOKS = WeightNorm, SpectralNorm, BasePruningMethod

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class _FloatWeight:
    """What ``Linear.weight`` hands out, and the codes that it stood for when it was last read."""

    def __init__(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty(codes.shape, dtype=dtype, device=codes.device)
        self.follow(codes, scale)

    @torch.inference_mode()
    def follow(self, codes: Tensor, scale: Tensor) -> None:
        self.codes, self.scale = codes.clone(), scale.clone()
        values = _dequantize(codes, scale, self.tensor.dtype)
        if not torch.equal(self.tensor, values):  # autograd may hold it, and counts writes
            self.tensor.copy_(values)
        self.watch = Watch([self.tensor])

    def settle(self, codes: Tensor, scale: Tensor) -> None:
        if self.tensor.requires_grad:
            self.tensor.requires_grad = False
            raise RuntimeError("an int8 layer's weight cannot be trained, so it was frozen again")
        if not self.watch.holds([self.tensor]):
            self._write_back(codes, scale)

    @torch.inference_mode()
    def _write_back(self, codes: Tensor, scale: Tensor) -> None:
        """Quantize the rows that were written to."""
        if self.tensor.shape != self.codes.shape:
            raise ValueError(
                f"weight has shape {list(self.tensor.shape)}, expected {list(self.codes.shape)}"
            )
        rows = (self.tensor != _dequantize(self.codes, self.scale, self.tensor.dtype)).any(1)
        if rows.any():
            if not (torch.equal(codes, self.codes) and torch.equal(scale, self.scale)):
                raise RuntimeError(
                    "both weight and its codes or scale were written to, in an unknown order: "
                    "call the layer between such writes, or load a state_dict"
                )
            codes[rows], scale[rows] = _quantize(self.tensor[rows])
        self.follow(codes, scale)


@dataclass
class _Packed:
    """What is derived from one layer's tensors."""

    scale: Tensor
    bias: Tensor | None
    watch: Watch
    handle: Handle
    float_weight: _FloatWeight | None
    finalizer: object


# By the id of the codes, not on the module: a compiled or exported graph passes only tensors.
_packed: dict[int, _Packed] = {}


def _pack(codes: Tensor, scale: Tensor, bias: Tensor | None) -> _Packed:
    key, tensors = id(codes), (codes, scale) if bias is None else (codes, scale, bias)
    packed = _packed.get(key)
    weight = None
    if packed is not None:
        weight = packed.float_weight
        if weight is not None:
            weight.settle(codes, scale)
        if packed.scale is scale and packed.bias is bias and packed.watch.holds(tensors):
            return packed
    if weight is not None and weight.codes.shape == codes.shape:
        weight.follow(codes, scale)
    else:
        weight = None
    watch = Watch(tensors)
    copied_bias = None if bias is None else bias.detach().clone()
    copied = checked_qtensor(codes.clone(), scale.detach().clone(), 0, 0)
    handle = _native.linear_create(copied, copied_bias)
    forget = _packed.pop
    finalizer = weakref.ref(codes, lambda _: forget(key, None))
    packed = _packed[key] = _Packed(scale, bias, watch, handle, weight, finalizer)
    return packed


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale, _ = quantized.choose_parameters(weight, "int8", axis=0, symmetric=True)
    return private(quantized.quantize(weight, scale, 0, "int8", axis=0).values), private(scale)


def _dequantize(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scale.unsqueeze(1)).to(dtype)


@torch.library.custom_op("bevel::linear_dynamic", mutates_args=(), device_types="cpu")
def _linear_dynamic(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _native.linear_dynamic(_pack(codes, scale, bias).handle, x, False)
    return result


@_linear_dynamic.register_fake
def _(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _pass_straight_through(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[2]:
        raise RuntimeError("the scale of an int8 layer is frozen, and has no gradient")
    codes, scale = ctx.saved_tensors
    is_bias_trained = len(ctx.needs_input_grad) > 3 and ctx.needs_input_grad[3]
    grad_bias = grad.reshape(-1, len(codes)).sum(0) if is_bias_trained else None
    return grad @ _dequantize(codes, scale, grad.dtype), None, None, grad_bias


_linear_dynamic.register_autograd(_pass_straight_through, setup_context=_save_weight)
refuse_jvp("bevel::linear_dynamic")  # in a graph that was traced from the layer


def _constant(tensor: Tensor) -> Tensor:
    """The same object if it can be, or the layer would be packed again."""
    tangent = forward_ad.unpack_dual(tensor).tangent  # type: ignore[no-untyped-call]
    return tensor.detach() if tensor.requires_grad or tangent is not None else tensor


def _with_tangent(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """A custom operator has no forward-mode rule, so add a zero with the float layer's tangent."""
    exact = x @ _dequantize(codes, scale, x.dtype).T
    exact = (exact if bias is None else exact + bias).to(x.dtype)
    y: Tensor = _linear_dynamic(
        x.detach(), codes, _constant(scale), bias if bias is None else _constant(bias)
    )
    return y + (exact - exact.detach())


class Linear(nn.Module):
    """``nn.Linear`` with int8 weights, a scale per output, and inputs quantized row by row.

    The weights are not trained. Gradients reach the input as if the rounding were not there.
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
        with evaluating(linear):  # in training, spectral_norm would take another step
            for hook in linear._forward_pre_hooks.values():
                if isinstance(hook, _WEIGHT_HOOKS):
                    hook(linear, ())
            weight, bias = linear.weight.detach(), linear.bias
        layer = cls(linear.in_features, linear.out_features, bias=False)
        layer.codes, layer.scale = _quantize(weight)
        layer._float_type = weight.new_empty(0)
        if bias is not None:
            layer.bias = bias.detach().clone()
        _pack(layer.codes, layer.scale, layer.bias)  # so that errors come now
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:
        """The weights as floats, kept once asked for. What is written to them is quantized."""
        dtype = self._float_type.dtype
        if is_capturing() or self.codes.is_meta:
            return _dequantize(self.codes, self.scale, dtype)
        packed = _pack(self.codes, self.scale, self.bias)
        if packed.float_weight is None or packed.float_weight.tensor.dtype != dtype:
            packed.float_weight = _FloatWeight(self.codes, self.scale, dtype)
        weight = packed.float_weight.tensor
        vars(weight)["_layer_id"] = id(self)
        return weight

    @weight.setter
    def weight(self, value: Tensor) -> None:
        # `weight += delta` assigns the layer's own, and functional_call a state_dict's stand-in.
        if getattr(value, "_layer_id", None) != id(self) and not _is_stand_in(value):
            raise AttributeError("an int8 layer's weight cannot be replaced: use weight.copy_()")

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to floats ``[..., in_features]``. The result has their type."""
        buffers: dict[str, Any] = self._buffers  # attribute lookup on a module takes a microsecond
        codes, scale = buffers["codes"], buffers["scale"]
        bias = buffers["bias"] if "bias" in buffers else self.bias  # noqa: SIM401
        result: Tensor
        if forward_ad._current_level >= 0:
            result = _with_tangent(input, codes, scale, bias)
        elif (
            type(input) is not Tensor
            or input.requires_grad
            or scale.requires_grad
            or (bias is not None and bias.requires_grad)
            or is_capturing()
        ):
            result = _linear_dynamic(input, codes, scale, bias)
        else:  # the dispatcher would cost more than a small layer
            handle = _pack(codes, scale, bias).handle
            result = _native.linear_dynamic(handle, input, False)
        return result

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, dtype=int8"
        )

    def _settle(self) -> None:
        """Bring what was written to ``weight`` into the buffers."""
        packed = _packed.get(id(self.codes))
        if packed is not None and packed.float_weight is not None and not is_capturing():
            _pack(self.codes, self.scale, self.bias)

    def _take_over(self) -> None:
        """After loading: the buffers are in today's format, and in memory of their own."""
        for name, tensor in self._buffers.items():
            self._buffers[name] = None if tensor is None else private(tensor)
        self.format_version = torch.tensor(_FORMAT_VERSION)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the scales in float32 through ``half()`` and ``to(dtype)``."""
        self._settle()
        scale = self.scale
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.scale.dtype != scale.dtype:
            self.scale = scale.to(self.scale.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        self._settle()
        super()._save_to_state_dict(destination, prefix, *args)
        destination[prefix + "weight"] = stand_in(2)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _check_version(state_dict.get(prefix + "format_version", _FORMAT_VERSION))
        weight = state_dict.pop(prefix + "weight", None)  # load_state_dict passes a copy
        if weight is not None and not _is_stand_in(weight):
            if not weight.is_floating_point() or weight.shape != self.codes.shape:
                raise RuntimeError(
                    f"size mismatch for {prefix}weight: expected floats of shape "
                    f"{list(self.codes.shape)}, not {weight.dtype} {list(weight.shape)}"
                )
            state_dict[prefix + "codes"], state_dict[prefix + "scale"] = _quantize(weight.detach())
            state_dict[prefix + "format_version"] = self.format_version
        packed = _packed.get(id(self.codes))
        if prefix + "codes" not in state_dict:
            self._settle()
        elif packed is not None and packed.float_weight is not None:
            packed.float_weight.follow(self.codes, self.scale)  # undoes what was written to it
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
    check_format(_FORMAT_VERSION if version == 1 else version, _FORMAT_VERSION, "layer")


def _is_stand_in(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.shape == stand_in(2).shape


def _computes_weight(hook: Any) -> bool:
    """Whether a hook belongs to one of torch's parametrisations, in a call or a state_dict."""
    hook = getattr(hook, "hook", hook)
    origin = getattr(hook, "__module__", None) or ""
    return isinstance(hook, _WEIGHT_HOOKS) or origin.startswith("torch.nn.utils.")


def _carry_over(source: nn.Module, target: nn.Module, memo: dict[int, Any]) -> None:
    """Hooks and other attributes, which then refer to the copy of the model."""
    tensors = "_parameters", "_buffers", "_non_persistent_buffers_set", "weight", "bias"
    state = {k: v for k, v in vars(source).items() if k not in (*tensors, "_compiled_call_impl")}
    state["_modules"] = {k: v for k, v in source._modules.items() if k != "parametrizations"}
    for name in ("_forward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks"):
        state[name] = type(state[name])(
            x for x in state[name].items() if not _computes_weight(x[1])
        )
    vars(target).update(deep_copy(state, memo))


def quantize_dynamic(model: AnyModule, *, skip: Collection[str] = ()) -> AnyModule:
    """A copy of ``model`` whose ``nn.Linear`` layers are Bevel's int8 ones.

    ``skip`` names modules, as ``named_modules()`` does, to leave in float with all they contain.
    Subclasses of ``nn.Linear`` stay too, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    skipped = skipped_modules(model, skip)

    # deepcopy takes these in place of the float layers, whose weights it then never copies.
    memo: dict[int, Any] = {}
    replaced = []
    for name, module in model.named_modules():
        if id(module) not in skipped and _is_plain_linear(module):
            try:
                memo[id(module)] = Linear.from_float(module)
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                raise type(error)(f"cannot quantize the weight of {name!r}: {error}") from error
            replaced.append(module)
    result = deep_copy(model, memo)
    for module in replaced:
        _carry_over(module, memo[id(module)], memo)

    # These have a fused float path that reads the weights and would pass our layers by.
    for module in result.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return result


def _is_plain_linear(module: nn.Module) -> bool:
    """False if its forward is patched, or a hook that is not torch's own may set its weight."""
    if parametrize.type_before_parametrizations(module) is not nn.Linear:
        return False
    is_set_by_hook = "weight" in vars(module)
    hooks = module._forward_pre_hooks.values()
    return "forward" not in vars(module) and (
        not is_set_by_hook or (bool(hooks) and all(map(_computes_weight, hooks)))
    )
