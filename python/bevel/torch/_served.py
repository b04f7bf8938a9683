"""Puts the extension's kernels in the place of torch's and FBGEMM's.

torch calls those without Python. A call that they decline comes back here, as the operator
``bevel::stock_NAME``, whose kernel is the stock one.
"""

import re
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from bevel import _native
from bevel.torch._overrides import CPU_KEYS, Library, overriding

_stock: dict[str, Any] = {}


def _kind(schema_type: Any) -> str:
    """As the extension spells a type."""
    if isinstance(schema_type, torch.OptionalType | torch.ListType):
        prefix = "[" if isinstance(schema_type, torch.ListType) else "?"
        return prefix + _kind(schema_type.getElementType())
    plain = {"TensorType": "T", "IntType": "n", "FloatType": "n", "BoolType": "n"}
    return plain.get(schema_type.kind(), "-")


def _schema(operator: str) -> Any:
    """None if there is no such operator."""
    space, _, name = operator.partition("::")
    overloads = getattr(getattr(torch.ops, space), name, None)
    return overloads and overloads.default._schema


def _kinds(operator: str) -> tuple[str, ...]:
    schema = _schema(operator)
    return tuple(
        "".join(_kind(part.type) for part in parts) for parts in (schema.arguments, schema.returns)
    )


@cache
def _library() -> Any:
    return Library("bevel", "FRAGMENT")


def _name(operator: str) -> str:
    return operator.partition("::")[2]


def _signature(operator: str) -> str:
    return str(_schema(operator)).removeprefix(operator)


@cache
def _define_fallback(operator: str) -> None:
    def fall_back(*args: Any) -> Any:
        return _stock[operator].call_boxed(CPU_KEYS, *args)

    arguments, arrow, results = _signature(operator).partition(" -> ")
    results = re.sub(r"Tensor(?![?[])", "Tensor?", results)  # see fall_back in request.c
    _library().define(f"stock_{_name(operator)}{arguments}{arrow}{results}")
    _library().impl(f"stock_{_name(operator)}", fall_back, "CPU")


@cache
def _through_python(operator: str) -> Any:
    """A way to a kernel that takes a list of tensors, where it cannot be boxed.

    torch's C interface moves the tensors out of a list, and TorchScript goes on using the list that
    it passed. Python copies it.
    """
    _library().define(_name(operator) + _signature(operator))
    _native.served_register("bevel", operator, False)
    return _shortcut(operator, getattr(torch.ops.bevel, _name(operator)))


def _shortcut(operator: str, otherwise: Any, counts: bool = True) -> Any:
    defaults = tuple(argument.default_value for argument in _schema(operator).arguments)
    return _native.served_shortcut(operator, defaults, otherwise.default._op, counts)


def is_served(operator: str) -> bool:
    return operator in _stock


def shortcut(operator: str, counts: bool = True) -> Any:
    """The operator, for a kernel to call. What Bevel serves then skips torch's dispatcher."""
    space, _, name = operator.partition("::")
    overloads = getattr(getattr(torch.ops, space), name)
    return _shortcut(operator, overloads, counts) if is_served(operator) else overloads


def is_possible() -> bool:
    """Whether this torch has the C interface, as it does from 2.13."""
    return bool(_native.served_operators())


def _is_release() -> bool:
    """A nightly build has the number of the next release, but maybe not its class layouts."""
    return re.fullmatch(r"[\d.]+(\+.*)?", torch.__version__) is not None


def _matching_operators(space: str) -> Iterator[tuple[str, bool]]:
    """Each one of a namespace, and whether it takes a list of tensors."""
    for operator, kinds in _native.served_operators():
        if not operator.startswith(f"{space}::") or _schema(operator) is None:
            continue
        if _kinds(operator) == kinds:
            yield operator, "[T" in kinds[0]
        else:
            warnings.warn(
                f"Bevel does not serve {operator}, whose arguments differ from those of "
                "torch 2.14 and FBGEMM 1.9",
                stacklevel=2,
            )


class NativeKernels:
    """Those of one namespace. They stay until ``remove``."""

    def __init__(self, space: str) -> None:
        self._python = Library(space, "IMPL")
        self._registrations = []
        operators = list(_matching_operators(space))
        with overriding():
            for operator, takes_list in operators:
                _stock[operator] = torch.library.get_kernel(operator, "CPU")
                _define_fallback(operator)
                boxed = _is_release() and _native.served_can_be_boxed(operator)
                if takes_list and not boxed:
                    self._python.impl(operator, _through_python(operator), "CPU")
                else:
                    self._registrations.append(_native.served_register(space, operator, boxed))

    def remove(self) -> None:
        self._python._destroy()
        while self._registrations:
            _native.served_unregister(self._registrations.pop())


def take_counts() -> dict[str, tuple[int, int]]:
    """The calls that each operator has served and has declined, since the last taking."""
    return {operator: _native.served_take_counts(operator) for operator in _stock}
