"""GPUs. An operator runs where its inputs live, and only enqueues its work there.

CUDA and ROCm torch tensors need nothing from here: pass them as they are.
"""

import contextlib
from dataclasses import dataclass

from bevel import _native
from bevel._arguments import choose
from bevel._arrays import CPU, Array, device_of
from bevel._device_array import DeviceArray

__all__ = [
    "DeviceArray",
    "DeviceInfo",
    "advise",
    "copy",
    "describe",
    "devices",
    "prefetch",
    "synchronize",
    "to_device",
]


@dataclass(frozen=True)
class DeviceInfo:
    """A device, and the limits that its launches are planned within."""

    model: str
    memory: int
    most_groups: int
    most_threads: int
    local_bytes: int
    wave: int
    multiprocessors: int
    threads_per_multiprocessor: int
    has_float64: bool
    has_host_mapped: bool
    has_managed: bool


def devices() -> list[str]:
    """Names such as ``"cuda:0"``. This starts the drivers, which a forked child cannot then use.

    To learn why a back end is absent, ``describe`` it.
    """
    names: list[str] = []
    for name, backend in _native.gpu_backends():
        with contextlib.suppress(RuntimeError):
            names += [f"{name}:{index}" for index in range(_native.gpu_count(backend))]
    return names


def describe(name: str) -> DeviceInfo:
    """Raises RuntimeError, with the reason, if there is no such device."""
    return DeviceInfo(*_native.gpu_describe(device_of(name)))


def to_device(array: Array, name: str) -> Array:
    """A dense copy on that device: a ``DeviceArray``, or for ``"cpu"`` a NumPy array."""
    device = device_of(name)
    here = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else CPU
    if here[0] != CPU[0] and device not in (CPU, tuple(here)):
        array = _native.copy_to(array, CPU)
    return _native.copy_to(array, device)


def copy(array: Array, out: Array) -> None:
    """Into ``out`` of the same shape and type. It waits unless both are on the device."""
    _native.copy(array, out)


def synchronize() -> None:
    """Wait for this thread's calls, and raise the error of a bad id or offset that they skipped."""
    _native.synchronize()


def advise(array: Array, advice: str, place: str = "cpu", *, undo: bool = False) -> None:
    """Tell the driver how a managed array, or a part of one, will be used.

    ``advice`` is "read_mostly", "preferred" (keep it at ``place``) or "accessed_by" (keep it mapped
    for ``place``, wherever it is). ``undo`` takes that advice back.
    """
    index = choose("advice", advice, ("read_mostly", "preferred", "accessed_by"))
    _native.managed_advise(array, 1 + 2 * index + bool(undo), device_of(place))


def prefetch(array: Array, place: str) -> None:
    """Enqueue a move of a managed array, or a part of one, to its device or to ``"cpu"``."""
    _native.managed_prefetch(array, device_of(place))
