"""Puts the extension's kernels in the place of FBGEMM's.

torch calls those without Python. A call that they decline comes back here, as the operator
``bevel::stock_NAME``, whose kernel is FBGEMM's.
"""

import re
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bevel import _native
from bevel.torch._overrides import Kernel, Library, overriding

PACKAGE = "fbgemm_gpu"

_stock: dict[str, Any] = {}


def _kind(schema_type: Any) -> str:
    """As the extension spells a type."""
    if isinstance(schema_type, torch.OptionalType | torch.ListType):
        prefix = "[" if isinstance(schema_type, torch.ListType) else "?"
        return prefix + _kind(schema_type.getElementType())
    plain = {"TensorType": "T", "IntType": "n", "FloatType": "n", "BoolType": "n"}
    return plain.get(schema_type.kind(), "-")


def _schema(name: str) -> Any:
    return getattr(torch.ops.fbgemm, name).default._schema


def _kinds(name: str) -> tuple[str, ...]:
    schema = _schema(name)
    return tuple(
        "".join(_kind(part.type) for part in parts) for parts in (schema.arguments, schema.returns)
    )


@cache
def _library() -> Any:
    return Library("bevel", "FRAGMENT")


def _signature(name: str) -> str:
    return str(_schema(name)).removeprefix(f"fbgemm::{name}")


@cache
def _define_fallback(name: str) -> None:
    def fall_back(keys: Any, *args: Any) -> Any:
        return _stock[name].call_boxed(keys, *args)

    arguments, arrow, results = _signature(name).partition(" -> ")
    results = re.sub(r"Tensor(?![?[])", "Tensor?", results)  # see fall_back in request.c
    _library().define(f"stock_{name}{arguments}{arrow}{results}")
    _library().impl(f"stock_{name}", fall_back, "CPU", with_keyset=True)


@cache
def _through_python(name: str) -> Any:
    """A way to a kernel that takes a list of tensors.

    torch's C interface moves the tensors out of a list, and TorchScript goes on using the list that
    it passed. Python copies it.
    """
    _library().define(name + _signature(name))
    _native.fbgemm_register("bevel", name)
    return getattr(torch.ops.bevel, name).default._op


def is_loaded() -> bool:
    return hasattr(torch.ops.fbgemm, "permute_2D_sparse_data")


def _matching_operators() -> Iterator[tuple[str, bool]]:
    """Each one's name, and whether it takes a list of tensors."""
    operators = _native.fbgemm_operators()
    if not operators:
        warnings.warn("Bevel needs torch 2.13 or later to serve FBGEMM's operators", stacklevel=2)
    for name, kinds in operators.items():
        if not hasattr(torch.ops.fbgemm, name):
            continue
        if _kinds(name) == kinds:
            yield name, "[T" in kinds[0]
        else:
            warnings.warn(
                f"Bevel does not serve fbgemm::{name}, whose arguments differ from those of "
                "FBGEMM 1.9",
                stacklevel=2,
            )


class NativeKernels:
    """They stay until ``remove``."""

    def __init__(self) -> None:
        self._python = Library("fbgemm", "IMPL")
        self._registrations = []
        operators = list(_matching_operators())
        with overriding():
            for name, takes_list in operators:
                _stock[name] = torch.library.get_kernel(f"fbgemm::{name}", "CPU")
                _define_fallback(name)
                if takes_list:
                    self._python.impl(name, _through_python(name), "CPU")
                else:
                    self._registrations.append(_native.fbgemm_register("fbgemm", name))

    def remove(self) -> None:
        self._python._destroy()
        while self._registrations:
            _native.fbgemm_unregister(self._registrations.pop())


def take_counts() -> dict[str, tuple[int, int]]:
    """The calls that each operator has served and has left to FBGEMM, since the last taking."""
    return {f"fbgemm::{name}": _native.fbgemm_take_counts(name) for name in _stock}


def _regroup(matrices: list[Tensor], *names_and_widths: Any) -> list[Tensor]:
    """FBGEMM's own kernel makes these two calls without the dispatcher."""
    plan = torch.ops.fbgemm.kt_regroup_arguments(matrices[0], *names_and_widths)
    groups: list[Tensor] = torch.ops.fbgemm.permute_multi_embedding(matrices, *plan)
    return groups


def python_kernels() -> dict[str, Kernel]:
    is_there = hasattr(torch.ops.fbgemm, "regroup_keyed_tensor")
    return {"fbgemm::regroup_keyed_tensor": _regroup} if is_there else {}
