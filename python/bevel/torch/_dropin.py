"""Serves other libraries' CPU operators in place of their own kernels."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from bevel import _native
from bevel._locks import LOCK
from bevel.torch import _embedding_kernels, _fbgemm, _served, _torchvision
from bevel.torch._imports import AfterImport
from bevel.torch._overrides import EagerOverrides, Kernel, Overrides, can_remove_kernels
from bevel.torch._transforms import tangent_checks

_enabled = False
_changes: list[
    Overrides | EagerOverrides | _served.NativeKernels | AfterImport
] = []  # for disable() to undo
_counts: dict[str, dict[str, int]] = {}
_tallies: list["Tally"] = []


def _count(operator: str, served: int = 0, fell_back: int = 0) -> None:
    with LOCK:
        counts = _counts.setdefault(operator, {"served": 0, "fell_back": 0})
        counts["served"] += served
        counts["fell_back"] += fell_back


class Tally:
    """Counts the runs of some operators without a lock. ``stats`` credits them to each."""

    def __init__(self, operators: Iterable[str]) -> None:
        self.served = self.fell_back = 0
        self._operators = Counter(operators)
        self._taken = 0, 0
        with LOCK:
            _tallies.append(self)

    def fall_back(self) -> None:
        self.fell_back += 1

    def take(self) -> None:
        before, self._taken = self._taken, (self.served, self.fell_back)
        for operator, times in self._operators.items() if self._taken != before else ():
            _count(operator, *(times * (a - b) for a, b in zip(self._taken, before, strict=True)))


@cache
def _tally(operator: str) -> Tally:
    return Tally([operator])


def _serve(tally: Tally, kernel: Kernel, stock: Kernel, /, *args: Any, **options: Any) -> Any:
    if not _enabled:
        return stock(*args, **options)
    try:
        result = kernel(*args, **options)
    except (TypeError, ValueError, OverflowError) as refusal:
        tally.fall_back()
        try:
            return stock(*args, **options)
        except RuntimeError as error:  # the type that callers expect, with both reasons
            raise type(error)(f"{error} (Bevel: {refusal})") from None
    tally.served += 1
    return result


def _override(
    kernels: dict[str, Kernel], kind: type[Overrides | EagerOverrides] = Overrides
) -> None:
    for name in kernels:
        _count(name)
    _changes.append(
        kind({name: partial(_serve, _tally(name), kernel) for name, kernel in kernels.items()})
    )


def _override_torchvision() -> None:
    kernels = _torchvision.kernels()
    _override(kernels)
    _changes.append(tangent_checks(*kernels))


def _override_fbgemm() -> None:
    if not _served.is_possible():
        warnings.warn("Bevel needs torch 2.13 or later to serve FBGEMM's operators", stacklevel=2)
    _changes.append(_served.NativeKernels("fbgemm"))
    _override(_fbgemm.python_kernels())


def _once_loaded(package: str, is_loaded: Callable[[], bool], override: Callable[[], None]) -> None:
    def after_import() -> None:
        with LOCK:
            # Another thread may have called disable(), and a package may lack its extension.
            if hook in _changes and is_loaded():
                override()

    if is_loaded():
        override()
    else:
        _changes.append(hook := AfterImport(package, after_import))


def _switch(on: bool) -> None:
    global _enabled
    _enabled = on
    _native.served_switch(on)


def enable() -> None:
    """Serve torchvision's ``deform_conv2d``, torch's embedding bags and the FBGEMM operators under
    TorchRec on the CPU, in this process.

    Models need no change, even those that are compiled or scripted already. A call that Bevel does
    not cover goes to the stock kernel, and ``stats`` counts it. torchvision and FBGEMM may be
    imported later, or never.
    """
    with LOCK:
        _switch(True)
        if _changes:
            return
        _changes.extend(map(_served.NativeKernels, ["aten", "quantized"]))
        _override(_embedding_kernels.kernels(), EagerOverrides)
        _once_loaded(_torchvision.PACKAGE, _torchvision.is_loaded, _override_torchvision)
        _once_loaded(_fbgemm.PACKAGE, _fbgemm.is_loaded, _override_fbgemm)


def disable() -> None:
    """Go back to the stock kernels. Calls that other threads have begun are not disturbed."""
    with LOCK:
        _switch(False)
        while _changes and can_remove_kernels():
            _changes.pop().remove()
        _embedding_kernels.forget_copies()


def stats(reset: bool = False) -> dict[str, dict[str, int]]:
    """``{operator: {"served": n, "fell_back": n}}``, since the start or the last ``reset``.

    It counts the operators of ``enable``, and those of models compiled with ``backend="bevel"``.
    """
    with LOCK:
        for operator, native_counts in _served.take_counts().items():
            _count(operator, *native_counts)
        for tally in _tallies:
            tally.take()
        result = {operator: dict(counts) for operator, counts in _counts.items()}
        if reset:
            for counts in _counts.values():
                counts.update(served=0, fell_back=0)
    return result
