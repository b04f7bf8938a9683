"""Puts Python kernels in the place of torch's own, for the whole process."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverloadPacket

Kernel = Callable[..., Any]

Library: Any = torch.library.Library  # which has no annotations

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""For a CPU kernel, after which no key matters. Receiving a call's own keys takes microseconds."""


@contextmanager
def overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def can_remove_kernels() -> bool:
    """Whether no other thread exists.

    torch frees a kernel as it is removed, even under a thread that is running it. So while there
    are others, ours stay registered, and pass their calls on to the stock ones.
    """
    return len(sys._current_frames()) == 1


class Overrides:
    """Kernels that stay until ``remove``. Each takes the stock one as its first argument."""

    def __init__(self, kernels: dict[str, Kernel], keys: tuple[str, ...] = ("CPU",)) -> None:
        self._libraries: list[Any] = []
        with overriding():
            for operator, kernel in kernels.items():
                library = Library(operator.partition("::")[0], "IMPL")
                self._libraries.append(library)
                # All are looked up first, since one key's kernel can hide another's.
                for key, stock in [(key, torch.library.get_kernel(operator, key)) for key in keys]:
                    known = [CPU_KEYS] if key == "CPU" else []
                    call = partial(_call, kernel, stock, *known)
                    library.impl(operator, call, key, with_keyset=not known)

    def remove(self) -> None:
        while self._libraries:
            self._libraries.pop()._destroy()


class EagerOverrides:
    """Likewise, but only for Python's calls of ``torch.ops`` that begin with a ScriptObject.

    These never reach the dispatcher. Calls that something records or transforms are left to it.
    """

    def __init__(self, kernels: dict[str, Kernel]) -> None:
        self._packets: list[Any] = []
        for operator, kernel in kernels.items():
            space, _, name = operator.partition("::")
            packet = getattr(getattr(torch.ops, space), name)
            packet.__class__ = _packet_class(kernel)
            self._packets.append(packet)

    def remove(self) -> None:
        while self._packets:
            self._packets.pop().__class__ = OpOverloadPacket


def _packet_class(kernel: Kernel) -> type:
    class Packet(OpOverloadPacket):
        def __call__(self, /, *args: Any, **options: Any) -> Any:
            stock = super().__call__
            if args and type(args[0]) is torch.ScriptObject and not _is_watched(args[1:]):
                return kernel(stock, *args, **options)
            return stock(*args, **options)

    return Packet


def _is_watched(args: tuple[Any, ...]) -> bool:
    return bool(
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function(args)
    )


def _call(kernel: Kernel, stock: Any, keys: Any, /, *args: Any, **options: Any) -> Any:
    return kernel(partial(stock.call_boxed, keys), *args, **options)


# Between the graphs of a compiled function, Dynamo would otherwise trace a kernel as user code.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    _call.__code__, _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
)
