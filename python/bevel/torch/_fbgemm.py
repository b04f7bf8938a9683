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


def python_kernels() -> dict[str, Kernel]:
    is_there = hasattr(torch.ops.fbgemm, "regroup_keyed_tensor")
    return {"fbgemm::regroup_keyed_tensor": _regroup} if is_there else {}
