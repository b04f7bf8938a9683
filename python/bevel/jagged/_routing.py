"""Which calls must go through torch's dispatcher."""

from typing import Any

import numpy as np

from bevel._arrays import Array


def torch_must_see(*arrays: Array) -> bool:
    """Whether one is a tensor that autograd or a compiler follows."""
    for array in arrays:
        if type(array) is not np.ndarray and hasattr(array, "requires_grad"):
            import torch  # which is loaded, since this is its tensor

            if torch.compiler.is_compiling() or (array.requires_grad and torch.is_grad_enabled()):
                return True
    return False


def on_torch() -> Any:
    from bevel.torch import _jagged

    return _jagged
