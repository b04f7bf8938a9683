"""What the int8 conversions share in their handling of a user's float model."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.compiler import is_compiling
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from bevel._tensors import recorder
from bevel.torch._int8_operators import settle_among

Thing = TypeVar("Thing")

_WEIGHT_HOOKS = WeightNorm, SpectralNorm, BasePruningMethod


class _Detaching(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def deep_copy(thing: Thing, memo: dict[int, Any]) -> Thing:
    """``copy.deepcopy`` refuses tensors with a history, such as ``weight_norm`` leaves behind."""
    with _Detaching():
        return copy.deepcopy(thing, memo)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module has its attributes back, even after a Ctrl-C.

    So it has its hooks: transformers adds some in a first call, and notes that in an attribute.
    """
    settle_among(model.buffers())
    modules = list(model.modules())
    tables = [t for m in modules for t in (vars(m), *vars(m).values()) if isinstance(t, dict)]
    saved: list[tuple[Any, dict[str, Any]]] = [(table, dict(table)) for table in tables]
    overriders = [m for m in modules if m.training and type(m).train is not nn.Module.train]
    gradients = torch.is_grad_enabled()

    def restore() -> None:
        torch.set_grad_enabled(gradients)
        for module in overriders:
            module.train(True)
        for table, contents in saved:
            if len(table) == len(contents) and all(map(is_, table.values(), contents.values())):
                continue  # it may be a dict that takes no writes
            table.update(contents)
            for name in table.keys() - contents.keys():
                del table[name]

    try:
        for module in overriders:
            module.train(False)
        for module in modules:
            module.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        try:
            restore()
        except KeyboardInterrupt:
            restore()
            raise


def weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    """As they are in evaluation mode. In training, spectral_norm would take another step."""
    with evaluating(module):
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, _WEIGHT_HOOKS):
                hook(module, ())
        return module.weight.detach(), getattr(module, "bias", None)


def computes_weight(hook: Any) -> bool:
    """Whether a hook belongs to one of torch's parametrisations, in a call or a state_dict."""
    hook = getattr(hook, "hook", hook)
    origin = getattr(hook, "__module__", None) or ""
    return isinstance(hook, _WEIGHT_HOOKS) or origin.startswith("torch.nn.utils.")


def skipped_modules(model: nn.Module, skip: Collection[str]) -> set[int]:
    """The ids of the modules that ``skip`` names, and of all they contain."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in names if name not in modules]:
        raise ValueError(f"skip names {unknown}, which the model does not have")
    return {id(inner) for name in names for inner in modules[name].modules()}


def stand_in(dimensions: int) -> Tensor:
    """Saved under the name of a float parameter, to which its shape can never fit.

    A loader that tolerates missing keys, as transformers' does, would otherwise build the float
    model and leave its weights random.
    """
    return torch.zeros([1] * (dimensions + 2), dtype=torch.int8, device="cpu")


def is_capturing() -> bool:
    """Whether something watches torch's operators, and would miss a direct call."""
    return (
        is_compiling()
        or _is_tracing()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or (_len_torch_function_stack() > 0 and recorder() is not None)
    )
