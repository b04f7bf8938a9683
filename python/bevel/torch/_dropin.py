"""Serves other libraries' CPU operators in place of their own kernels."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from bevel.torch import _torchvision
from bevel.torch._overrides import Kernel, Overrides

# Each gives {operator: kernel}, or nothing if its library is not installed.
_PROVIDERS: list[Callable[[], dict[str, Kernel]]] = [_torchvision.kernels]

_lock = threading.RLock()
_overrides: list[Overrides] = []
_counts: dict[str, dict[str, int]] = {}


def _count(operator: str, outcome: str) -> None:
    with _lock:
        _counts[operator][outcome] += 1


def _serve(operator: str, kernel: Kernel, stock: Kernel, *args: Any) -> Any:
    try:
        result = kernel(*args)
    except (TypeError, ValueError, OverflowError) as refusal:
        _count(operator, "fell_back")
        try:
            return stock(*args)
        except RuntimeError as error:  # the type that callers expect, with both reasons
            raise type(error)(f"{error} (Bevel: {refusal})") from None
    _count(operator, "served")
    return result


def enable() -> None:
    """Serve ``torchvision.ops.deform_conv2d`` on the CPU with Bevel, in this whole process.

    Models need no change, even those that are compiled or scripted already. A call that Bevel does
    not cover goes to the stock kernel, and ``stats`` counts it.
    """
    with _lock:
        if _overrides:
            return
        kernels = {name: kernel for provider in _PROVIDERS for name, kernel in provider().items()}
        for name in kernels:
            _counts.setdefault(name, {"served": 0, "fell_back": 0})
        _overrides.append(
            Overrides({name: partial(_serve, name, kernel) for name, kernel in kernels.items()})
        )


def disable() -> None:
    """Put the stock kernels back."""
    with _lock:
        while _overrides:
            _overrides.pop().remove()


def stats(reset: bool = False) -> dict[str, dict[str, int]]:
    """``{operator: {"served": n, "fell_back": n}}``, since the start or the last ``reset``."""
    with _lock:
        result = {operator: dict(counts) for operator, counts in _counts.items()}
        if reset:
            for counts in _counts.values():
                counts.update(served=0, fell_back=0)
    return result
