"""Which calls must go through torch's dispatcher."""

import sys
from typing import Any

from numpy import ndarray

from bevel._arrays import Array


def torch_must_see(*arrays: Array) -> bool:
    """Whether one is a tensor that autograd or a compiler follows."""
    for array in arrays:
        if (
            type(array) is ndarray
            or (requires_grad := getattr(array, "requires_grad", None)) is None
        ):
            continue
        torch = sys.modules["torch"]  # which is loaded, since this is its tensor
        if torch.compiler.is_compiling() or (requires_grad and torch.is_grad_enabled()):
            return True
    return False


def on_torch() -> Any:
    from bevel.torch import _jagged

    return _jagged
