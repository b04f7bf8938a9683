"""What FBGEMM needs beside the extension's kernels."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from bevel import _native
from bevel.torch import _served
from bevel.torch._overrides import Kernel

PACKAGE = "fbgemm_gpu"


def is_loaded() -> bool:
    return hasattr(torch.ops.fbgemm, "permute_2D_sparse_data")


@lru_cache(64)
def _regroup_plan(*names_and_widths: tuple[tuple[Any, ...], ...]) -> Any:
    """Making it takes longer than regrouping a small batch."""
    return torch.ops.fbgemm.kt_regroup_arguments(torch.empty(0, device="cpu"), *names_and_widths)


def _regroup(permute: Kernel, matrices: list[Tensor], *names_and_widths: Any) -> list[Tensor]:
    """FBGEMM's own kernel makes these two calls without the dispatcher."""
    plan = _regroup_plan(*[tuple(map(tuple, lists)) for lists in names_and_widths])
    groups: list[Tensor] = permute(matrices, *plan)
    return groups


def _add_in_two_steps(values: Tensor, offsets: list[Tensor], dense: Tensor) -> Tensor:
    """Likewise. The first step has a guard."""
    unpadded: Tensor = torch.ops.fbgemm.dense_to_jagged_forward(dense, offsets)
    return values + unpadded


def _add(
    add: Kernel, values: Tensor, offsets: list[Tensor], dense: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """torch's C interface cannot return a tensor beside a list of them."""
    return add(values, offsets, dense), offsets


def python_kernels() -> dict[str, Kernel]:
    add = _add_in_two_steps
    if _served.is_possible():
        add = _native.served_shortcut("bevel::add_dense", (None,) * 3, add, False)
    kernels: dict[str, Kernel] = {
        "regroup_keyed_tensor": partial(
            _regroup, _served.shortcut("fbgemm::permute_multi_embedding")
        ),
        "jagged_dense_elementwise_add_jagged_output": partial(_add, add),
    }
    return {
        f"fbgemm::{name}": kernel
        for name, kernel in kernels.items()
        if hasattr(torch.ops.fbgemm, name)
    }
