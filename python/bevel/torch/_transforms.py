"""Keeps torch.func from taking an operator without a forward derivative for a constant."""

from typing import Any

from torch import Tensor

from bevel._tensors import refuse_tangent
from bevel.torch._overrides import Overrides

_registrations: list[Overrides] = []


def _check_tangents(stock: Any, *args: Any) -> Any:
    for argument in args:
        if isinstance(argument, Tensor):
            refuse_tangent(argument, "an input")
    return stock(*args)


def tangent_checks(*operators: str) -> Overrides:
    """``torch.func.jvp`` gives a custom operator a tangent of 0. These make it raise.

    They run only inside a transform. Plain dual tensors reach the extension, which refuses
    them.
    """
    kernels = dict.fromkeys(operators, _check_tangents)
    return Overrides(kernels, ("FuncTorchDynamicLayerFrontMode",))


def refuse_jvp(*operators: str) -> None:
    """``tangent_checks`` that stay for good."""
    _registrations.append(tangent_checks(*operators))
