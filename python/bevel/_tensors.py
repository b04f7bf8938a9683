"""What must hold before Bevel reads a torch tensor's memory behind torch's back.

The memory must hold the tensor's values, and neither a tracer nor autograd may miss the call.
The extension probes for both cheaply, and comes here when a probe fires. This module is loaded
when the first tensor arrives, so torch is loaded already.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

torch: Any = sys.modules["torch"]
Tensor = Any

_functorch = torch._C._functorch
forward_ad = torch.autograd.forward_ad
is_grad_enabled = torch.is_grad_enabled
is_neg = torch.Tensor.is_neg
requires_grad = torch.Tensor.requires_grad  # its descriptor, which spares a lookup

RECORDING_PROBES: tuple[Callable[[], object], ...] = (
    torch._C._is_tracing,
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
)
"""While all of these are false, nothing records this thread's operators."""


def redefines_operators(tensor_type: Any) -> bool:
    """Then its values are whatever its ``__torch_dispatch__`` says, as with DTensor."""
    return tensor_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage, and the element there at which it starts."""
    return tensor.untyped_storage().nbytes(), tensor.storage_offset()


def _fits_its_storage(tensor: Tensor) -> bool:
    (size, first), item = storage_of(tensor), tensor.element_size()
    last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return not tensor.numel() or ((last + 1) * item <= size and tensor.data_ptr() != first * item)


def _oddity(tensor: Tensor) -> str | None:
    if redefines_operators(type(tensor)):
        return f"a {type(tensor).__name__}"
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return "a tensor inside a torch.func transform"
    if torch._is_functional_tensor(tensor):
        return "a functionalized tensor"
    if tensor.is_nested or tensor.is_meta:
        return "a nested tensor" if tensor.is_nested else "a meta tensor"
    if tensor.layout != torch.strided:
        return f"a tensor of layout {tensor.layout}"
    if tensor._is_zerotensor():
        return "a zero tensor"
    return None if _fits_its_storage(tensor) else "a tensor whose storage was freed or shrunk"


def plain(tensor: Tensor, name: str, writable: bool) -> Tensor:
    """A tensor that DLPack can export, and whose memory holds its values."""
    oddity = _oddity(tensor)
    if oddity is None and writable and tensor.is_neg():
        oddity = "a lazily negated view"
    if oddity is not None:
        raise TypeError(f"{name} cannot be shared as a dense array: it is {oddity}")
    return tensor.detach().resolve_neg()


def recorder() -> str | None:
    """What records this thread's operators into a graph. Inside an operator's kernel, nothing."""
    if torch._C._is_tracing():
        return "torch.jit.trace"
    proxy = torch._C._TorchDispatchModeKey.PROXY
    if torch._C._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy):
        return "make_fx or torch.export"
    return None


def refuse_recording() -> None:
    if name := recorder():
        raise RuntimeError(
            f"{name} cannot see this call of Bevel's, and would keep its result as a constant: "
            "call it outside the traced code, or inside a torch.library.custom_op"
        )


def refuse_tangent(tensor: Tensor, name: str) -> None:
    if forward_ad._current_level < 0 or not tensor.is_floating_point():
        return
    # Under nested transforms, an outer one's tangent is out of sight.
    is_wrapped = _functorch.is_functorch_wrapped_tensor
    is_nested = is_wrapped(tensor) and is_wrapped(_functorch.get_unwrapped(tensor))
    if is_nested or forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"{name} has a tangent, but Bevel has no forward-mode derivatives")


def _autograd_is_watching() -> bool:
    below = torch._C._dispatch_tls_is_dispatch_key_excluded
    return is_grad_enabled() and not below(torch._C.DispatchKey.AutogradFunctionality)


def _refuse_gradient(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} requires a gradient, which this call of Bevel's does not provide: use "
        "bevel.torch, or else detach it or call under torch.no_grad()"
    )


def refuse_gradient(value: object, name: str) -> None:
    if isinstance(value, torch.Tensor) and value.requires_grad and _autograd_is_watching():
        _refuse_gradient(name)


class _NoDerivative(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, name: str, results: list[Tensor], *inputs: Tensor) -> Any:
        context.input_name = name
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        _refuse_gradient(context.input_name)


def refuse_in_backward(results: Iterable[object], inputs: Sequence[Tensor], name: str) -> None:
    """Ties the floating tensors among ``results``, which must be new, to ``inputs``.

    So inference needs no ``no_grad``, and a backward pass that reaches them raises.
    """
    floats = [x for x in results if isinstance(x, torch.Tensor) and x.is_floating_point()]
    _NoDerivative.apply(name, floats, *inputs)


def settle_gradients(results: Sequence[object], tracked: Sequence[tuple[str, Tensor]]) -> None:
    """For a call with floating results, whose inputs ``tracked`` require gradients.

    A module's parameters do so even in inference, so they are refused only by a backward pass.
    """
    if not _autograd_is_watching():
        return
    for name, tensor in tracked:
        if not any(isinstance(x, torch.nn.Parameter) for x in (tensor, tensor._base)):
            _refuse_gradient(name)
    refuse_in_backward(results, [tensor for _, tensor in tracked], tracked[0][0])


def mark_written(tensor: Tensor, tracked: Sequence[tuple[str, Tensor]] | None) -> None:
    """Tells autograd that a tensor is about to change, by a call on the inputs ``tracked``."""
    if tensor.requires_grad and is_grad_enabled():
        raise ValueError("out requires a gradient, which only bevel.torch provides")
    if tracked and tensor.is_floating_point():
        refuse_gradient(tracked[0][1], tracked[0][0])
    torch._C._increment_version((tensor,))
