"""Bevel's own array on a GPU, for callers who have no framework there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from bevel import _native
from bevel._arrays import CPU, Array, Device, DType, Handle, numpy_dtype

_NAMES = {number: name for name, number in _native.gpu_backends()}
_NAMES[13] = "cuda"  # DLPack's type for managed memory
_BASIC_INDICES = (int, slice, type(None), type(...))


def device_name(device: Device) -> str:
    return "cpu" if device == CPU else f"{_NAMES.get(device[0], device[0])}:{device[1]}"


def _dense_steps(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class DeviceArray:
    """What ``to_device`` gives, and what operators give for it. It does no arithmetic.

    Slicing, ``reshape`` and ``transpose`` give views, as NumPy's do.
    """

    _owner: Handle
    _address: int
    _device: Device
    _steps: tuple[int, ...]  # strides, in elements
    shape: tuple[int, ...]
    dtype: DType
    _capsule: object = field(default=None, init=False)

    @property
    def device(self) -> str:
        """A name such as ``"cuda:0"``."""
        return device_name(self._device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_host(self) -> Array:
        """A NumPy copy. This waits, and raises what this thread's calls skipped on the device."""
        return _native.copy_to(self, CPU)

    def reshape(self, *shape: Any) -> "DeviceArray":
        """A view, or a copy if the array is not dense."""
        sizes = self._stand_in().reshape(*shape).shape
        steps = zip(self.shape, self._steps, _dense_steps(self.shape), strict=True)
        is_dense = all(size <= 1 or step == dense for size, step, dense in steps)
        source = self if is_dense else _native.copy_to(self, self._device)
        return replace(source, shape=sizes, _steps=_dense_steps(sizes))

    def transpose(self, *axes: Any) -> "DeviceArray":
        """A view with the axes in this order, by default reversed."""
        self._stand_in().transpose(*axes)
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        order = given or range(self.ndim - 1, -1, -1)
        shape, steps = (tuple(of[d] for d in order) for of in (self.shape, self._steps))
        return replace(self, shape=shape, _steps=steps)

    def broadcast_to(self, shape: Sequence[int]) -> "DeviceArray":
        """A view that repeats elements, by NumPy's rules."""
        sizes = np.broadcast_to(self._stand_in(), shape).shape
        kept = (0 if n == 1 else step for n, step in zip(self.shape, self._steps, strict=True))
        return replace(self, shape=sizes, _steps=(0,) * (len(sizes) - self.ndim) + tuple(kept))

    def __getitem__(self, key: Any) -> "DeviceArray":
        """A view, by integers, slices, None and ``...``."""
        keys = key if isinstance(key, tuple) else (key,)
        if not all(type(k) in _BASIC_INDICES or isinstance(k, np.integer) for k in keys):
            raise TypeError("a DeviceArray takes only integers, slices, None and ... as indices")
        shape = np.shape(self._stand_in()[keys])
        named = sum(k is not None and k is not ... for k in keys)
        dimensions = zip(self.shape, self._steps, strict=True)
        offset = 0
        steps: list[int] = []
        for k in keys:
            if k is None:
                steps.append(0)
            elif k is ...:
                steps += [step for _, step in islice(dimensions, self.ndim - named)]
            else:
                size, step = next(dimensions)
                chosen = range(size)[k]
                offset += step * (chosen.start if isinstance(chosen, range) else chosen)
                steps += [step * chosen.step] if isinstance(chosen, range) else []
        steps += [step for _, step in dimensions]
        address = self._address + (offset * self.dtype.itemsize if math.prod(shape) else 0)
        return replace(self, _address=address, shape=shape, _steps=tuple(steps))

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self._stand_in())

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"the array is on {self.device}: call to_host() for a NumPy copy")

    def __reduce__(self) -> tuple[Any, ...]:
        from bevel.gpu import to_device  # a pickle names only what is public

        return to_device, (self.to_host(), self.device)

    def __dlpack_device__(self) -> Device:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Device | None = None,
        copy: bool | None = None,
    ) -> object:
        """Shares the memory with torch, CuPy or JAX, once this thread's calls are done."""
        if self.device.startswith("opencl"):
            raise BufferError("OpenCL arrays are Bevel's own: call to_host() for a NumPy copy")
        if not max_version or max_version[0] < 1:
            raise BufferError("a DeviceArray needs a consumer of DLPack 1.0 or later")
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("a DeviceArray is only shared in place: to_device() copies it")
        if stream != -1:
            _native.synchronize()
        return self._export()

    def _export(self) -> object:
        return _native.export_tensor(
            self._owner, self._address, self._device, self.dtype.name, self.shape, self._steps
        )

    def _lend(self) -> object:
        """For the extension, which never consumes a capsule."""
        if self._capsule is None:
            object.__setattr__(self, "_capsule", self._export())
        return self._capsule

    def _stand_in(self) -> Array:
        """Has the shape, so that NumPy checks and resolves what is asked of it."""
        return np.broadcast_to(np.uint8(0), self.shape)


def empty(device: Device, shape: tuple[int, ...], dtype: str) -> DeviceArray:
    element = numpy_dtype(dtype)
    size = min(math.prod(shape) * element.itemsize, 2**63 - 1)
    owner, address = _native.buffer_create(device, 0, size, None)
    return DeviceArray(owner, address, device, _dense_steps(shape), shape, element)
