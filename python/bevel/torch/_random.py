"""torch's CPU draws, made as a GPU would make them."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bevel import random
from bevel._locks import LOCK
from bevel.torch._overrides import Kernel, Overrides, can_remove_kernels
from bevel.torch._random_kernels import KERNELS, UnmatchedError, dropout_layout
from bevel.torch._random_scope import SCOPES, Scope, called_by_inductor, imitated_generator
from bevel.torch._random_state import CPU_GENERATOR, STAND_INS, GpuGenerator, Patches, in_backward


class UnmatchedDrawWarning(UserWarning):
    """A draw under ``cuda_random`` whose numbers are not the GPU's. Nor may later ones be."""


_overrides: list[Overrides] = []
_patches: list[Patches] = []
_derived: set[int] = set()  # the generators that unmatched draws are using, by address

# Operators whose GPU kernels drop out with numbers of their own.
_FUSED_DROPOUT = ["aten::scaled_dot_product_attention"] + [
    f"aten::{cell}.{form}"
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")
]


@functools.cache
def _schemas() -> dict[str, Any]:
    return {
        f"{schema.name}.{schema.overload_name}".rstrip("."): schema
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
    }


def _names(operator: str) -> list[str]:
    return [each.name for each in _schemas()[operator].arguments]


@functools.cache
def _position(operator: str, argument: str) -> int | None:
    """None unless the operator takes that argument by position."""
    names = [each.name for each in _schemas()[operator].arguments if not each.kwarg_only]
    return names.index(argument) if argument in names else None


@functools.cache
def _no_generator(operator: str) -> dict[str, None]:
    return {"generator": None} if "generator" in _names(operator) else {}


@functools.cache
def _drawing_operators() -> list[str]:
    """All that draw on the CPU themselves. The others are made of these."""
    registered = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    takers = [name for name in _schemas() if "generator" in _names(name)]
    return [name for name in takers if name in registered] + ["aten::native_dropout"]


def _warn(operator: str, detail: str = "") -> None:
    call = f"{operator} {detail}".rstrip()
    warnings.warn(f"{call} does not draw what a GPU would", UnmatchedDrawWarning, stacklevel=4)


def _draw(operator: str, stock: Kernel, *args: Any, **options: Any) -> Any:
    given: Any = options.pop("generator", None)
    if (at := _position(operator, "generator")) is not None and at < len(args):
        given, args = args[at], args[:at]  # it is the last that may go by position
    if given is None or given._cdata == CPU_GENERATOR._cdata:
        g = imitated_generator()
    elif (stand_in := STAND_INS.get(given._cdata)) is not None:
        g = stand_in.imitated()
    else:
        # One stock kernel may call another with a derived one.
        if given._cdata not in _derived and imitated_generator() is not None:
            _warn(operator, "with a generator of the CPU, unlike bevel.torch.cuda_generator's,")
        return stock(*args, **options, generator=given)
    if g is None or ((at := _position(operator, "training")) and not any(args[at : at + 1])):
        return stock(*args, **options, **_no_generator(operator))
    if operator == "aten::random_.from" and args[1] == -(2**63) and called_by_inductor():
        _warn("Inductor without fallback_random")  # these are the seeds of its own generator
    detail = ""
    try:
        if operator in KERNELS:
            return KERNELS[operator](g, *args, **options)
    except UnmatchedError as error:
        detail = str(error)
    except (TypeError, ValueError) as error:  # callers expect torch's type
        raise RuntimeError(f"{operator}: {error}") from None
    _warn(operator, detail)
    # The 16 bytes decide this generator, so that restoring them repeats its numbers too.
    derived: Any = torch.Generator().manual_seed(int(g.randint(0, 2**63, ())))
    _derived.add(derived._cdata)
    try:
        return stock(*args, **options, generator=derived)
    finally:
        _derived.remove(derived._cdata)


def _fuses_on_gpu(x: Tensor, p: float, train: bool) -> bool:
    return train and 0 < p < 1 and x.layout == torch.strided and x.numel() > 0


def _dropout(stock: Kernel, x: Tensor, p: float, train: bool) -> Any:
    if SCOPES and _fuses_on_gpu(x, p, train) and imitated_generator() is not None:
        return torch.native_dropout(x, p, True)[0]
    return stock(x, p, train)


def _warn_of_dropout(operator: str, stock: Kernel, *args: Any, **options: Any) -> Any:
    given = dict(zip(_names(operator), args, strict=False)) if SCOPES else {}
    drops = given.get("dropout_p") or (
        given.get("dropout") and given["train"] and given["num_layers"] > 1
    )
    if drops and imitated_generator() is not None:
        _warn(operator, "with dropout")
    return stock(*args, **options)


def _register_kernels() -> None:
    if _overrides:
        return
    draws: dict[str, Kernel] = {
        name: functools.partial(_draw, name) for name in _drawing_operators()
    }
    composites: dict[str, Kernel] = {
        name: functools.partial(_warn_of_dropout, name) for name in _FUSED_DROPOUT
    }
    _overrides.append(Overrides(draws))
    _overrides.append(Overrides({**composites, "aten::dropout": _dropout}, ("AutogradCPU", "CPU")))


def cuda_generator(
    seed: int | random.Generator, like: random.Like | None = None
) -> torch.Generator:
    """What ``torch.Generator("cuda").manual_seed(seed)`` is on the GPU ``like``, for CPU tensors.

    Pass it as ``generator=`` to torch or diffusers, inside ``cuda_random`` or not. Its ``device``
    is the CPU. Given a ``bevel.random.Generator``, it draws from that.
    """
    with LOCK:
        _register_kernels()
        return GpuGenerator(_generator(seed, like))


def _generator(seed: int | random.Generator, like: random.Like | None) -> random.Generator:
    if not isinstance(seed, random.Generator):
        return random.Generator(seed, like=like)
    if like is not None:
        raise TypeError("like is given beside a Generator, which has its own")
    return seed


@contextlib.contextmanager
def cuda_random(
    seed: int | random.Generator | None = None, like: random.Like | None = None
) -> Iterator[random.Generator]:
    """Make torch's draws on the CPU as the GPU ``like`` would, and give the generator.

    It holds for this thread and those that it starts, except in data loaders, samplers and
    datasets, which draw on the CPU in a GPU run too. It starts from ``seed``, by default
    ``torch.initial_seed()``; pass a ``Generator`` to go on with it. The seed and state functions of
    ``torch`` and ``torch.cuda``, ``fork_rng`` and checkpointing act on it. A draw that cannot be
    matched gives an ``UnmatchedDrawWarning``.
    """
    scope = Scope(_generator(torch.initial_seed() if seed is None else seed, like))
    if scope.generator is seed and in_backward():
        raise RuntimeError(
            "checkpointing cannot rewind a Generator that is entered inside the checkpointed "
            "function: enter cuda_random around it, or give a seed"
        )
    try:
        with LOCK:
            SCOPES.append(scope)
            _register_kernels()
            if not _patches:
                _patches.append(Patches())
        yield scope.generator
    finally:
        with LOCK:
            SCOPES.remove(scope)
            while _patches and not SCOPES:
                _patches.pop().remove()
            while _overrides and not SCOPES and not STAND_INS and can_remove_kernels():
                _overrides.pop().remove()


class _Replayed(torch.autograd.Function):
    """Dropout's backward, which is linear, and so its own."""

    @staticmethod
    def forward(context: Any, grad: Tensor, replay: random.Replay, p: float) -> Any:
        context.settings = replay, p
        return random.dropout_backward(grad, replay, p)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return _Replayed.apply(grad, *context.settings), None, None


class _Dropout(_Replayed):
    @staticmethod
    def forward(context: Any, x: Tensor, width: int, p: float) -> Any:  # type: ignore[override]
        # Without a context the seed comes from torch, so that checkpointing restores it.
        g = imitated_generator() or random.Generator(
            int(torch.randint(2**63 - 1, (), device="cpu"))
        )
        out, replay = g.dropout(x, p, store_mask=False, width=width)
        context.settings = replay, p
        return out


def _is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]
    )


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """``torch.nn.functional.dropout`` that keeps no mask, and makes it again for the backward pass.

    Under ``cuda_random`` it draws the same numbers as that. On another device, and under
    ``torch.compile``, ``torch.func`` or forward-mode gradients, it is that function.
    """
    if _is_traced(input) or not (input.is_cpu and _fuses_on_gpu(input, p, training)):
        return torch.nn.functional.dropout(input, p, training)
    order, width = dropout_layout(input)
    out: Tensor = _Dropout.apply(input if order is None else input.permute(order), width, p)
    return out if order is None else out.permute([order.index(d) for d in range(out.ndim)])
