"""Serves other libraries' CPU operators in place of their own kernels."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from bevel.torch import _torchvision

Kernel = Callable[..., Any]

# Each gives {operator: kernel}, or nothing if its library is not installed.
_PROVIDERS: list[Callable[[], dict[str, Kernel]]] = [_torchvision.kernels]

_Library: Any = torch.library.Library  # which has no annotations
_lock = threading.RLock()
_libraries: list[Any] = []  # their kernels last as long as they do
_counts: dict[str, dict[str, int]] = {}


def _count(operator: str, outcome: str) -> None:
    with _lock:
        _counts[operator][outcome] += 1


def _with_fallback(operator: str, kernel: Kernel) -> Kernel:
    stock = torch.library.get_kernel(operator, "CPU")

    def serve(keys: Any, *args: Any) -> Any:
        try:
            result = kernel(*args)
        except (TypeError, ValueError, OverflowError) as refusal:
            _count(operator, "fell_back")
            try:
                return stock.call_boxed(keys, *args)
            except RuntimeError as error:  # the type that callers expect, with both reasons
                raise type(error)(f"{error} (Bevel: {refusal})") from None
        _count(operator, "served")
        return result

    return serve


def enable() -> None:
    """Serve ``torchvision.ops.deform_conv2d`` on the CPU with Bevel, in this whole process.

    Models need no change, even those that are compiled or scripted already. A call that Bevel does
    not cover goes to the stock kernel, and ``stats`` counts it.
    """
    with _lock, warnings.catch_warnings():
        if _libraries:
            return
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for provider in _PROVIDERS:
            for operator, kernel in provider().items():
                _counts.setdefault(operator, {"served": 0, "fell_back": 0})
                library = _Library(operator.partition("::")[0], "IMPL")
                library.impl(operator, _with_fallback(operator, kernel), "CPU", with_keyset=True)
                _libraries.append(library)


def disable() -> None:
    """Put the stock kernels back."""
    with _lock:
        while _libraries:
            _libraries.pop()._destroy()


def stats(reset: bool = False) -> dict[str, dict[str, int]]:
    """``{operator: {"served": n, "fell_back": n}}``, since the start or the last ``reset``."""
    with _lock:
        result = {operator: dict(counts) for operator, counts in _counts.items()}
        if reset:
            for counts in _counts.values():
                counts.update(served=0, fell_back=0)
    return result
