"""PyTorch's CUDA random numbers, on any processor.

Elements are numbered in C order. Results are the same, bit for bit, on every processor and with any
number of threads. The functions that take a seed and an offset keep no state, and return the
increment beside their result.
"""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from bevel import _native, gpu
from bevel._arguments import sizes_of
from bevel._arrays import CPU, Array, DType, checked, device_of, dtype_name, is_on_gpu, sliceable
from bevel._device_array import DeviceArray, device_name, empty
from bevel._formats import check_format

__all__ = [
    "PROFILES",
    "Generator",
    "Replay",
    "bernoulli",
    "dropout",
    "dropout_backward",
    "rand",
    "randint",
    "randn",
]

Like: TypeAlias = str | tuple[int, int]
Shape: TypeAlias = int | Sequence[int]
Part: TypeAlias = tuple[int, int]

PROFILES = ("torch-2.10",)
"""The sets of rules that can be imitated. A profile's numbers never change."""

_PICKLE_FORMAT = 1
_MOST_ELEMENTS = 2**60


def _locate(part: Part, sizes: tuple[int, ...]) -> tuple[int, int, int]:
    """Its start and its length, and the size of the whole."""
    total = math.prod(sizes)
    try:
        start, stop = map(operator.index, part)
    except (TypeError, ValueError):
        raise TypeError(f"part is {part!r}, expected (start, stop)") from None
    if not 0 <= start <= stop <= total:
        raise ValueError(f"part is {part!r}, expected 0 <= start <= stop <= {total}")
    if total > _MOST_ELEMENTS:
        raise ValueError(f"shape has {total} elements, expected at most 2**60")
    return start, stop - start, total


def _check_length(array: Array, name: str, length: int) -> None:
    if (actual := math.prod(sliceable(array).shape)) != length:
        raise ValueError(f"{name} has {actual} elements, but the part has {length}")


def _cut(shape: Shape | None, part: Part, out: Array | None) -> tuple[Part, int | None]:
    """The part as the extension takes it, and the shape of a new result."""
    if shape is None:
        raise TypeError("shape is needed, since part is given")
    start, length, total = _locate(part, sizes_of(shape))
    if out is None:
        return (start, total), length
    _check_length(out, "out", length)
    return (start, total), None


def _copy_flat(whole: DeviceArray, start: int, out: DeviceArray) -> None:
    """Fills ``out`` with the flat elements from ``start`` on, in two copies for each dimension."""
    row = math.prod(whole.shape[1:])
    while out.size:
        index, within = divmod(start, row)
        rows = 0 if within else out.size // row
        count = rows * row or min(row - within, out.size)
        if rows:
            gpu.copy(whole[index : index + rows], out[:count].reshape(rows, *whole.shape[1:]))
        else:
            _copy_flat(whole[index], within, out[:count])
        start, out = start + count, out[count:]


def _probabilities(p: Array, sizes: tuple[int, ...], part: Part | None) -> Array:
    """``p`` broadcast to the whole draw, and cut to the part in time that follows the part."""
    start, length, _ = _locate(part, sizes) if part is not None else (0, 0, 0)
    if tuple(p.shape) == sizes and part is None:
        return p
    is_numpy = isinstance(p, np.ndarray)
    if not (is_numpy or isinstance(p, DeviceArray) or hasattr(p, "detach")):
        raise TypeError(f"p is a {type(p).__name__} on a GPU, which Bevel cannot broadcast or cut")
    try:
        if isinstance(p, DeviceArray):
            whole: Array = p.broadcast_to(sizes)
        else:
            whole = np.broadcast_to(p, sizes) if is_numpy else p.detach().expand(sizes)
    except (ValueError, RuntimeError):
        raise ValueError(
            f"p has shape {tuple(p.shape)}, which does not broadcast to {sizes}"
        ) from None
    if part is None:
        return whole
    if is_numpy:
        return whole.flat[start : start + length]
    if isinstance(whole, DeviceArray):
        cut = empty(whole.__dlpack_device__(), (length,), whole.dtype.name)
        _copy_flat(whole[None], start, cut)
        return cut
    return whole.take(sys.modules["torch"].arange(start, start + length, device=whole.device))


def _form(given: Array) -> tuple[str, tuple[int, ...]]:
    array = sliceable(given)
    return str(dtype_name(array.dtype)), tuple(array.shape)


@dataclass(frozen=True)
class Replay:
    """All that it takes to make a dropout mask again, in place of the mask."""

    seed: int
    offset: int
    like: tuple[int, int]
    profile: str
    width: int
    dtype: str
    shape: tuple[int, ...]
    part: tuple[int, int] | None
    """Where the input starts in the whole draw, and the size of that."""


class Generator(_native.GeneratorState):
    """The state of ``torch.cuda``'s generator: a seed and an offset. Threads may share one.

    ``like`` is the GPU to imitate, as a name or as (SMs, threads per SM). By default it is
    ``device`` if that is a CUDA device, and otherwise an A100.

    A draw runs where its arrays are. Without any, it gives a ``DeviceArray`` on ``device``, a name
    such as ``"cuda:0"`` or a torch device, or by default a NumPy array.

    Each draw takes ``part=(start, stop)`` to give only those flat elements, in time that follows
    their number; the offset advances as for the whole. ``out`` gives the shape and the type where
    those are left out. With a part it may have any shape with that many elements.
    """

    __slots__ = ("_device", "_like", "_profile")

    def __init__(
        self,
        seed: int,
        offset: int = 0,
        like: Like | None = None,
        device: object = None,
        *,
        profile: str = "torch-2.10",
    ) -> None:
        place = CPU if device is None else device_of(device)
        self._device = device_name(place)
        if place != CPU:
            info = gpu.describe(self._device)
            if like is None and self._device.startswith("cuda"):
                like = info.multiprocessors, info.threads_per_multiprocessor
        if profile not in PROFILES:
            raise ValueError(f"profile is {profile!r}, expected one of {PROFILES}")
        if like is None or isinstance(like, str):
            like = _native.gpu_geometry("A100" if like is None else like)
        try:
            multiprocessors, threads = map(operator.index, like)
        except (TypeError, ValueError):
            raise TypeError(
                f"like is {like!r}, expected a GPU's name or (SMs, threads per SM)"
            ) from None
        _native.generator_imitate(
            self, multiprocessors, threads, PROFILES.index(profile) + 1, place
        )
        self._like, self._profile = (multiprocessors, threads), profile
        self.seed = seed
        self.offset = offset

    @property
    def like(self) -> tuple[int, int]:
        """The SMs and the threads per SM of the GPU that is imitated."""
        return self._like

    @property
    def profile(self) -> str:
        """The one of ``PROFILES`` that it follows."""
        return self._profile

    @property
    def device(self) -> str:
        """Where a draw goes that is given no array."""
        return self._device

    def __repr__(self) -> str:
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        settings = f"like={self.like}{device}, profile={self.profile!r}"
        return f"Generator({self.seed}, {self.offset}, {settings})"

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.seed, self.offset, self.like, self.device, self.profile
        return type(self), (0,), (_PICKLE_FORMAT, *state)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "Generator")
        Generator.__init__(self, *state[1:5], profile=state[5])

    def manual_seed(self, seed: int) -> Self:
        """Start again from offset 0 with this seed. A negative one wraps modulo 2**64."""
        self.seed = seed
        return self

    def advance(self, increment: int, /) -> int:
        """Add a multiple of 4 to the offset, in one atomic step, and return the old offset."""
        return _native.generator_advance(self, increment)

    def get_state(self) -> Array:
        """The 16 bytes of ``torch.cuda.get_rng_state()``, as a uint8 array."""
        return np.frombuffer(_native.generator_get_state(self), np.uint8)

    def set_state(self, state: Array) -> None:
        """Load 16 bytes, or 8 for a seed alone, from ``bytes``, a list or a uint8 array."""
        if not isinstance(state, bytes | bytearray | memoryview | list | tuple):
            array = checked(state, "state")
            if dtype_name(array.dtype) != "uint8" or array.ndim != 1:
                raise TypeError(
                    f"state is {array.dtype} of shape {tuple(array.shape)}, expected a row of bytes"
                )
            state = (gpu.to_device(array, "cpu") if is_on_gpu(array) else array).tolist()
        _native.generator_set_state(self, bytes(state))

    def rand(
        self,
        shape: Shape | None = None,
        dtype: DType | None = None,
        low: float = 0.0,
        high: float = 1.0,
        part: Part | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """Uniform floats in [low, high), by default float32."""
        if part is not None:
            part, shape = _cut(shape, part, out)
        return _native.random_uniform(self, part, low, high, shape, dtype, out=out)

    def randn(
        self,
        shape: Shape | None = None,
        dtype: DType | None = None,
        mean: float = 0.0,
        std: float = 1.0,
        part: Part | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """Normal floats, by default float32. They differ from torch's in the last digits."""
        if part is not None:
            part, shape = _cut(shape, part, out)
        return _native.random_normal(self, part, mean, std, shape, dtype, out=out)

    def randint(
        self,
        low: int,
        high: int,
        shape: Shape | None = None,
        dtype: DType | None = None,
        part: Part | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """Integers in [low, high), by default int64."""
        try:
            low, high = operator.index(low), operator.index(high)
        except TypeError:
            raise TypeError(f"low is {low!r} and high is {high!r}, expected integers") from None
        if low < -(2**63) or high > 2**63:
            raise ValueError(f"low is {low} and high is {high}, expected -2**63 to 2**63")
        if low >= high:
            raise ValueError(f"the range from low {low} to high {high} is empty")
        if part is not None:
            part, shape = _cut(shape, part, out)
        return _native.random_integers(self, part, low, high - 1, shape, dtype, out=out)

    def bernoulli(
        self,
        p: float | Array,
        shape: Shape | None = None,
        dtype: DType | None = None,
        part: Part | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """1 with probability ``p`` and otherwise 0, by default as float32.

        ``p`` is a number, or an array that broadcasts to the shape and is the default for it. As on
        the GPU, an array takes other words than a number does, even if it has no dimensions.
        """
        if type(p) is float or isinstance(p, numbers.Real):
            if part is not None:
                part, shape = _cut(shape, part, out)
            return _native.random_bernoulli(self, part, float(p), shape, dtype, out)
        each = checked(p, "p")
        if shape is None:
            shape = (each if out is None or part is not None else sliceable(out)).shape
        cut = _probabilities(each, sizes_of(shape), part)
        if part is not None:
            part, shape = _cut(shape, part, out)
            cut = cut if out is None else cut.reshape(sliceable(out).shape)
        p = p if cut is each else cut  # a foreign array decides the kind of the result
        return _native.random_bernoulli(self, part, p, shape, dtype, out)

    def dropout(
        self,
        x: Array,
        p: float,
        shape: Shape | None = None,
        part: Part | None = None,
        *,
        store_mask: bool = True,
        width: int = 8,
        out: Array | None = None,
    ) -> tuple[Array, Array | Replay]:
        """Zero each element with probability ``p`` and scale the rest: (output, bool mask).

        Without ``store_mask`` a small ``Replay`` stands for the mask. With a part, ``x`` holds just
        those elements of an input of that ``shape``. A ``width`` of 4, 2 or 1 imitates an input
        that on the GPU is aligned to only that many elements; one with gaps has 1.
        """
        where = None
        if shape is not None and part is not None:
            start, length, total = _locate(part, sizes_of(shape))
            _check_length(x, "x", length)
            where = start, total
        elif shape is not None or part is not None:
            raise TypeError("shape and part go together")
        result, mask = _native.dropout(
            (self, where), width, x, p, out, None if store_mask else False
        )
        if store_mask:
            return result, mask
        seed, offset = mask
        return result, Replay(seed, offset, self.like, self.profile, width, *_form(result), where)


def dropout_backward(
    grad_out: Array, mask: Array | Replay, p: float, *, out: Array | None = None
) -> Array:
    """The gradient of dropout's input, from the mask or the ``Replay`` that it returned."""
    if not isinstance(mask, Replay):
        if mask is None:
            raise TypeError("mask is None, expected an array or a Replay")
        return _native.dropout_backward(grad_out, p, mask, out=out)
    if _form(grad_out) != (mask.dtype, mask.shape):  # both decide which words an element takes
        raise ValueError(
            f"grad_out is {_form(grad_out)}, but the input was {mask.dtype, mask.shape}"
        )
    generator = Generator(mask.seed, mask.offset, mask.like, profile=mask.profile)
    return _native.dropout_backward(grad_out, p, None, (generator, mask.part), mask.width, out)


def _stateless(method: Callable[..., Any]) -> Callable[..., tuple[Any, int]]:
    def draw(
        seed: int,
        offset: int,
        *args: Any,
        like: Like | None = None,
        device: object = None,
        profile: str = "torch-2.10",
        **options: Any,
    ) -> tuple[Any, int]:
        generator = Generator(seed, offset, like, device, profile=profile)
        _native.generator_make_temporary(generator)
        result = method(generator, *args, **options)
        return result, (generator.offset - operator.index(offset)) % 2**64

    draw.__name__ = draw.__qualname__ = method.__name__
    draw.__doc__ = f"``Generator.{method.__name__}`` at a seed and offset: (its result, increment)."
    return draw


rand = _stateless(Generator.rand)
"""``rand(seed, offset, ...)`` gives what ``Generator.rand`` does, and the increment."""
randn = _stateless(Generator.randn)
"""``randn(seed, offset, ...)`` gives what ``Generator.randn`` does, and the increment."""
randint = _stateless(Generator.randint)
"""``randint(seed, offset, ...)`` gives what ``Generator.randint`` does, and the increment."""
bernoulli = _stateless(Generator.bernoulli)
"""``bernoulli(seed, offset, ...)`` gives what ``Generator.bernoulli`` does, and the increment."""
dropout = _stateless(Generator.dropout)
"""``dropout(seed, offset, ...)`` gives what ``Generator.dropout`` does, and the increment."""
