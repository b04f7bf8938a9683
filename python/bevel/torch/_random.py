"""torch's CPU draws, made as a GPU would make them."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from bevel import random
from bevel._locks import LOCK
from bevel.torch._overrides import Kernel, Overrides
from bevel.torch._random_kernels import KERNELS, UnmatchedError, dropout_layout


class UnmatchedDrawWarning(UserWarning):
    """A draw under ``cuda_random`` whose numbers are not the GPU's. Nor may later ones be."""


_stock_generator: Any = torch.default_generator
_generators: list[random.Generator] = []  # of the open contexts, the innermost last
_overrides: list[Overrides] = []

# Operators whose GPU kernels drop out with numbers of their own.
_FUSED_DROPOUT = ["aten::scaled_dot_product_attention"] + [
    f"aten::{cell}.{form}"
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")
]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _DefaultGenerator(torch.Generator):
    """Stands where ``torch.manual_seed``, ``get_rng_state`` and their kin look for the CPU's.

    If it is kept after the last context, it is an ordinary generator.
    """

    def manual_seed(self, seed: int) -> Self:
        if _generators:
            _generators[-1].seed = seed
            _stock_generator.manual_seed(seed)
        super().manual_seed(seed)
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return _generators[-1].seed if _generators else super().initial_seed()

    def get_state(self) -> Any:
        if not _generators:
            return super().get_state()
        state: Any = torch.from_numpy(_generators[-1].get_state())
        state.like = _generators[-1].like
        # Another library's C++ operator still draws from this, and checkpointing must restore it.
        state.cpu_generator_state = _stock_generator.get_state()
        return state

    def set_state(self, state: Any) -> Any:
        if not _generators:
            return super().set_state(state)
        g = _generators[-1]
        if _in_backward() and getattr(state, "like", g.like) != g.like:
            raise RuntimeError(
                f"the forward pass drew like {state.like}, but this context {g.like}"
            )
        g.set_state(state)
        if hasattr(state, "cpu_generator_state"):
            _stock_generator.set_state(state.cpu_generator_state)
        return self


_default_generator: Any = _DefaultGenerator()
_derived: set[int] = set()  # the generators that unmatched draws are using, by address


@functools.cache
def _schemas() -> dict[str, Any]:
    return {
        f"{schema.name}.{schema.overload_name}".rstrip("."): schema
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
    }


def _position(operator: str, argument: str) -> int | None:
    names = [each.name for each in _schemas()[operator].arguments]
    return names.index(argument) if argument in names else None


@functools.cache
def _drawing_operators() -> list[str]:
    """All that draw on the CPU themselves. The others are made of these."""
    registered = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    takers = [name for name in _schemas() if _position(name, "generator") is not None]
    return [name for name in takers if name in registered] + ["aten::native_dropout"]


def _warn(operator: str, detail: str = "") -> None:
    call = f"{operator} {detail}".rstrip()
    warnings.warn(f"{call} does not draw what a GPU would", UnmatchedDrawWarning, stacklevel=5)


def _draw(operator: str, stock: Kernel, *args: Any, **options: Any) -> Any:
    given: Any = options.pop("generator", None)
    schema = _schemas()[operator]
    if (at := _position(operator, "generator")) is not None and not schema.arguments[at].kwarg_only:
        given = args[at] if at < len(args) else given
        args = args[:at]  # it is the last that may go by position
    if given is not None and given._cdata not in (
        _stock_generator._cdata,
        _default_generator._cdata,
    ):
        if given._cdata not in _derived:  # as when one stock kernel calls another
            _warn(operator, "with a generator of its own")
        return stock(*args, **options, generator=given)
    if (at := _position(operator, "training")) is not None and not any(args[at : at + 1]):
        return stock(*args, **options)
    g, detail = _generators[-1], ""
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
    return torch.native_dropout(x, p, True)[0] if _fuses_on_gpu(x, p, train) else stock(x, p, train)


def _warn_of_dropout(operator: str, stock: Kernel, *args: Any, **options: Any) -> Any:
    given = dict(zip((each.name for each in _schemas()[operator].arguments), args, strict=False))
    if given.get("dropout_p") or (
        given.get("dropout") and given["train"] and given["num_layers"] > 1
    ):
        _warn(operator, "with dropout")
    return stock(*args, **options)


def _set_default(generator: torch.Generator) -> None:
    vars(torch)["default_generator"] = vars(torch.random)["default_generator"] = generator


def _install() -> None:
    draws: dict[str, Kernel] = {
        name: functools.partial(_draw, name) for name in _drawing_operators()
    }
    composites: dict[str, Kernel] = {
        name: functools.partial(_warn_of_dropout, name) for name in _FUSED_DROPOUT
    }
    _overrides.append(Overrides(draws))
    _overrides.append(Overrides({**composites, "aten::dropout": _dropout}, ("AutogradCPU", "CPU")))
    _set_default(_default_generator)


def _uninstall() -> None:
    _set_default(_stock_generator)
    while _overrides:
        _overrides.pop().remove()


@contextlib.contextmanager
def cuda_random(
    seed: int | random.Generator | None = None, like: random.Like | None = None
) -> Iterator[random.Generator]:
    """Make the CPU's draws in this whole process as the GPU ``like`` would, and give the generator.

    It starts from ``seed``, by default ``torch.initial_seed()``; pass a ``Generator`` to go on
    with it. ``torch.manual_seed``, ``get_rng_state``, ``set_rng_state``, ``fork_rng`` and
    checkpointing act on it. A draw that cannot be matched gives an ``UnmatchedDrawWarning``.
    """
    if not isinstance(seed, random.Generator):
        g = random.Generator(torch.initial_seed() if seed is None else seed, like=like)
    elif like is not None:
        raise TypeError("like is given beside a Generator, which has its own")
    elif _in_backward():
        raise RuntimeError(
            "checkpointing cannot rewind a Generator that is entered inside the checkpointed "
            "function: enter cuda_random around it, or give a seed"
        )
    else:
        g = seed
    try:
        with LOCK:
            _generators.append(g)
            if len(_generators) == 1:
                _install()
        yield g
    finally:
        with LOCK:
            if len(_generators) == 1:
                _uninstall()
            del _generators[len(_generators) - 1 - _generators[::-1].index(g)]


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
        g = (
            _generators[-1]
            if _generators
            else random.Generator(int(torch.randint(2**63 - 1, (), device="cpu")))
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
