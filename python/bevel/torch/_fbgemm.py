"""What FBGEMM needs beside the extension's kernels."""

from typing import Any

import torch
from torch import Tensor

from bevel.torch._overrides import Kernel

PACKAGE = "fbgemm_gpu"


def is_loaded() -> bool:
    return hasattr(torch.ops.fbgemm, "permute_2D_sparse_data")


def _regroup(matrices: list[Tensor], *names_and_widths: Any) -> list[Tensor]:
    """FBGEMM's own kernel makes these two calls without the dispatcher."""
    plan = torch.ops.fbgemm.kt_regroup_arguments(matrices[0], *names_and_widths)
    groups: list[Tensor] = torch.ops.fbgemm.permute_multi_embedding(matrices, *plan)
    return groups


def _add(values: Tensor, offsets: list[Tensor], dense: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Likewise. torch's C interface cannot return a tensor beside a list of them."""
    return values + torch.ops.fbgemm.dense_to_jagged_forward(dense, offsets), offsets


def python_kernels() -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {
        "regroup_keyed_tensor": _regroup,
        "jagged_dense_elementwise_add_jagged_output": _add,
    }
    return {f"fbgemm::{name}": k for name, k in kernels.items() if hasattr(torch.ops.fbgemm, name)}
