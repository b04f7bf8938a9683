"""torch's generator objects, and its seed and state functions, acting on an imitated GPU."""

import copy
import functools
import inspect
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

import bevel.torch
from bevel import random
from bevel.torch._random_scope import SCOPES, imitated_generator, thread_scope

CPU_GENERATOR: Any = torch.default_generator
_TorchGenerator = torch.Generator
_CUDA_STATE_SIZES = 8, 16
_FIRST_SEED = torch.Generator().initial_seed()

STAND_INS: "weakref.WeakValueDictionary[int, _StandIn]" = weakref.WeakValueDictionary()
"""By address. Only Bevel's kernels know what they stand for, so those stay while any lives."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _state_of(g: random.Generator) -> Any:
    return torch.from_numpy(g.get_state())


class _StandIn(torch.Generator):
    """torch takes it for a CPU generator, but never draws from it."""

    def __init__(self) -> None:
        STAND_INS[self._cdata] = self  # type: ignore[attr-defined]

    def imitated(self) -> random.Generator | None:
        """What it stands for at this call. None means torch's own CPU generator."""
        raise NotImplementedError

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        g = self.imitated()
        return int(CPU_GENERATOR.initial_seed() if g is None else g.seed)


class GpuGenerator(_StandIn):
    """What ``torch.Generator("cuda")`` is in a GPU run, for draws on the CPU."""

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls)

    def __init__(self, generator: random.Generator) -> None:
        super().__init__()
        self._generator = generator

    def imitated(self) -> random.Generator:
        return self._generator

    def manual_seed(self, seed: int) -> Self:
        self.imitated().seed = seed
        return self

    def get_state(self) -> Any:
        return _state_of(self.imitated())

    def set_state(self, state: Tensor) -> Self:
        self.imitated().set_state(state)
        return self

    def get_offset(self) -> int:
        return self.imitated().offset

    def set_offset(self, offset: int) -> Self:
        self.imitated().offset = offset
        return self

    def clone_state(self) -> "GpuGenerator":
        return GpuGenerator(copy.copy(self.imitated()))

    def __reduce__(self) -> Any:
        return bevel.torch.cuda_generator, (copy.copy(self.imitated()),)


class _DefaultGenerator(_StandIn):
    """Stands where ``torch.manual_seed``, ``get_rng_state`` and their kin look for the CPU's.

    Checkpointing and ``fork_rng`` see no GPU, so this state covers both generators.
    """

    def imitated(self) -> random.Generator | None:
        return imitated_generator()

    def manual_seed(self, seed: int) -> Any:
        CPU_GENERATOR.manual_seed(seed)
        if (g := self.imitated()) is None:
            return CPU_GENERATOR
        g.seed = seed
        return self

    def get_state(self) -> Any:
        if (g := self.imitated()) is None:
            return CPU_GENERATOR.get_state()
        state = _state_of(g)
        state.like, state.cpu_generator_state = g.like, CPU_GENERATOR.get_state()
        return state

    def set_state(self, state: Any) -> Any:
        if (g := self.imitated()) is None or len(state) not in _CUDA_STATE_SIZES:
            if g is not None and in_backward():
                raise RuntimeError("the forward pass ran outside cuda_random, unlike this one")
            return CPU_GENERATOR.set_state(state)
        if in_backward() and getattr(state, "like", g.like) != g.like:
            raise RuntimeError(
                f"the forward pass drew like {state.like}, but this context {g.like}"
            )
        g.set_state(state)
        if hasattr(state, "cpu_generator_state"):
            CPU_GENERATOR.set_state(state.cpu_generator_state)
        return self


class _MakesGpuGenerators(type(torch.Generator)):  # type: ignore[misc]
    """For ``_AnyGenerator`` to pass for torch's class. Users' subclasses of it are ordinary."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if cls is not _AnyGenerator:
            return super().__call__(*args, **options)
        scope, device = thread_scope(), args[0] if args else options.get("device", "cpu")
        if scope and str(device).startswith("cuda") and not torch.cuda.is_available():
            return GpuGenerator(random.Generator(_FIRST_SEED, like=scope.generator.like))
        return _TorchGenerator(*args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(_TorchGenerator if cls is _AnyGenerator else cls, instance)


class _AnyGenerator(torch.Generator, metaclass=_MakesGpuGenerators):
    pass


# ---- torch.cuda's functions. Each takes the imitated generator and the stock function. A real GPU,
# if there is one, still hears of every seed and state.


def _seed_lazily(g: random.Generator, stock: Any, action: Any, **options: Any) -> None:
    """All seeding functions end here, also those that were imported by name before the context."""
    given = inspect.getclosurevars(action).nonlocals
    if "new_state" in given:
        g.set_state(given["new_state"])
    else:
        g.seed = given.get("seed", secrets.randbits(53))
    if torch.cuda.is_available():
        stock(action, **options)


def _get_state(g: random.Generator, stock: Any, *args: Any, **options: Any) -> Any:
    state = _state_of(g)
    if torch.cuda.is_available():
        state.cuda_state = stock(*args, **options)
    return state


def _set_state(g: random.Generator, stock: Any, new_state: Tensor, device: Any = "cuda") -> None:
    if torch.cuda.is_available():
        stock(getattr(new_state, "cuda_state", new_state), device)
    g.set_state(new_state)


def _get_states(g: random.Generator, stock: Any) -> list[Any]:
    return stock() if torch.cuda.is_available() else [_state_of(g)]


def _set_states(g: random.Generator, stock: Any, new_states: Iterable[Tensor]) -> None:
    states = list(new_states)
    stock(states)
    if states:
        g.set_state(states[0])


def _set_offset(g: random.Generator, stock: Any, offset: int, device: Any = "cuda") -> None:
    g.offset = offset
    if torch.cuda.is_available():
        stock(offset, device)


_CUDA_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "initial_seed": lambda g, *_: g.seed,
    "get_rng_state": _get_state,
    "set_rng_state": _set_state,
    "get_rng_state_all": _get_states,
    "set_rng_state_all": _set_states,
    "_get_rng_state_offset": lambda g, *_, **__: g.offset,
    "_set_rng_state_offset": _set_offset,
}


def _in_scope(replacement: Callable[..., Any], stock: Any) -> Any:
    @functools.wraps(stock)
    def either(*args: Any, **options: Any) -> Any:
        if (scope := thread_scope()) is None:
            return stock(*args, **options)
        return replacement(scope.generator, stock, *args, **options)

    return either


def _start_in_scope(stock: Any) -> Any:
    @functools.wraps(stock)
    def start(thread: threading.Thread) -> Any:
        if imitated_generator() is not None:
            for scope in SCOPES[:]:
                if threading.current_thread() in scope.threads:
                    scope.threads.add(thread)
        return stock(thread)

    return start


class _ThreadsGpuGenerator(GpuGenerator):
    """``torch.cuda.default_generators[0]``, which is the calling thread's."""

    def __init__(self) -> None:
        _StandIn.__init__(self)

    def imitated(self) -> random.Generator:
        if (scope := thread_scope()) is None:
            raise RuntimeError("there is no GPU generator outside cuda_random")
        return scope.generator


class Patches:
    """Puts all of the above into torch, until ``remove``. Other threads see no change in them."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []
        default = _DefaultGenerator()
        self._set(torch, "default_generator", default)
        self._set(torch.random, "default_generator", default)
        self._set(torch, "Generator", _AnyGenerator)
        self._set(threading.Thread, "start", _start_in_scope(threading.Thread.start))
        cuda: Any = torch.cuda
        if not cuda.is_available():
            self._set(cuda, "default_generators", (_ThreadsGpuGenerator(),))
        self._set(cuda.random, "_lazy_call", _in_scope(_seed_lazily, cuda.random._lazy_call))
        for module in cuda, cuda.random, getattr(torch.accelerator, "random", None):
            for name, replacement in _CUDA_FUNCTIONS.items():
                if hasattr(module, name):
                    self._set(module, name, _in_scope(replacement, getattr(module, name)))

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, value, getattr(owner, name)))
        setattr(owner, name, value)

    def remove(self) -> None:
        while self._made:
            owner, name, ours, stock = self._made.pop()
            if getattr(owner, name) is ours:  # another library may have wrapped it since
                setattr(owner, name, stock)
