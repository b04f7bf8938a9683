"""What FBGEMM needs beside the extension's kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bevel.torch import _served
from bevel.torch._overrides import Kernel

PACKAGE = "fbgemm_gpu"


def is_loaded() -> bool:
    return hasattr(torch.ops.fbgemm, "permute_2D_sparse_data")


def _regroup(permute: Kernel, matrices: list[Tensor], *names_and_widths: Any) -> list[Tensor]:
    """FBGEMM's own kernel makes these two calls without the dispatcher."""
    plan = torch.ops.fbgemm.kt_regroup_arguments(matrices[0], *names_and_widths)
    groups: list[Tensor] = permute(matrices, *plan)
    return groups


def _add(
    unpad: Kernel, values: Tensor, offsets: list[Tensor], dense: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Likewise. torch's C interface cannot return a tensor beside a list of them."""
    return values + unpad(dense, offsets), offsets


def python_kernels() -> dict[str, Kernel]:
    kernels: dict[str, tuple[Kernel, str]] = {
        "regroup_keyed_tensor": (_regroup, "permute_multi_embedding"),
        "jagged_dense_elementwise_add_jagged_output": (_add, "dense_to_jagged_forward"),
    }
    return {
        f"fbgemm::{name}": partial(kernel, _served.shortcut(f"fbgemm::{step}"))
        for name, (kernel, step) in kernels.items()
        if hasattr(torch.ops.fbgemm, name)
    }
