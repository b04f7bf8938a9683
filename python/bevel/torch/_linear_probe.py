"""Recognises modules that are ``nn.Linear`` by another name, such as GPT-2's Conv1D."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

# What a subclass may define, since the layer that replaces it has them or needs none.
_REPLACEABLE = {"forward", "reset_parameters", "extra_repr"}
_PRODUCTS = {"mm", "bmm", "addmm", "add", "add_"}
_VIEWS = {"t", "transpose", "permute", "view", "_unsafe_view", "expand", "detach", "alias"}


class _OnlyLinear(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _PRODUCTS | _VIEWS or kwargs:
            raise NotImplementedError(func)
        return func(*args)


def _has_only_what_a_linear_has(module: nn.Module) -> bool:
    weight, bias = (module._parameters.get(name) for name in ("weight", "bias"))
    classes = [kind for kind in type(module).__mro__ if kind not in nn.Linear.__mro__]
    methods = {name for kind in classes for name in vars(kind) if not name.startswith("__")}
    return (
        weight is not None
        and weight.ndim == 2
        and (bias is None or bias.ndim == 1)
        and module._parameters.keys() <= {"weight", "bias"}
        and not (module._buffers or module._modules)
        and methods <= _REPLACEABLE
        and len(inspect.signature(module.forward).parameters) == 1
    )


def _computes_linear(module: Any, is_transposed: bool) -> bool:
    """Tries a shallow copy on small integers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(0)

    def integers(*shape: int) -> Tensor:
        return torch.randint(1, 5, shape, generator=generator, dtype=torch.float32, device="cpu")

    twin, (rows, columns) = copy.copy(module), module.weight.shape
    weight = integers(rows, 1) * integers(columns)
    matrix = weight.T if is_transposed else weight
    bias = None if getattr(module, "bias", None) is None else integers(len(matrix))
    twin._parameters = {"weight": weight, "bias": bias}
    for is_training, batch in (False, [2]), (True, [2, 3]):
        twin.training, x = is_training, integers(*batch, matrix.shape[1])
        try:
            with _OnlyLinear():  # type: ignore[no-untyped-call]
                y = twin.forward(x)
        except Exception:  # anything may follow from an input that it does not expect
            return False
        if type(y) is not Tensor or not torch.equal(y, nn.functional.linear(x, matrix, bias)):
            return False
    return True


def linear_layout(module: nn.Module) -> bool | None:
    """Whether its weight is transposed, or None unless it only computes a linear layer."""
    if isinstance(module, torch.jit.ScriptModule) or not _has_only_what_a_linear_has(module):
        return None
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return next((x for x in (False, True) if _computes_linear(module, x)), None)
