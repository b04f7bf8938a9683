"""Memory for large tables: a page policy, and prefaulting that really makes it resident.

An array keeps its memory alive, and so do its views and the tensors made from it.
"""

import math
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bevel import _native, _regions, gpu
from bevel._arguments import choose, sizes_of
from bevel._arrays import CPU, Array, Device, DType, device_of, dtype_name, numpy_dtype
from bevel._regions import Path, Region

__all__ = ["Report", "available", "empty", "flush", "map_file", "prefault", "report", "residency"]


class Report(NamedTuple):
    """Shares of an array's pages, from 0 to 1."""

    resident: float
    huge: float
    pinned: float


def _layout(shape: int | Sequence[int], dtype: DType) -> tuple[tuple[int, ...], DType, int]:
    """The checked shape and type, and the bytes that they need."""
    sizes, name = sizes_of(shape), dtype_name(dtype)
    element = None if name is None else numpy_dtype(name)
    if element is None or (element.kind not in "fiub" and name != "bfloat16"):
        raise TypeError(f"dtype is {dtype!r}, expected a float, an integer or bool")
    size = math.prod(sizes) * element.itemsize
    if size >= 2**63:
        raise MemoryError(f"shape {sizes} needs {size} bytes, more than any machine has")
    return sizes, element, size


def empty(
    shape: int | Sequence[int],
    dtype: DType,
    pages: str = "auto",
    prefault: bool = True,
    pin: bool = False,
    kind: str = "host",
    device: str | None = None,
    *,
    numa: str | None = None,
    nodes: int | Iterable[int] | None = None,
    shared: bool = False,
    exclude_from_forks: bool = False,
    exclude_from_dumps: bool = False,
) -> Array:
    """A NumPy array of zeros in a region of its own.

    ``pages`` is "auto", "base" or "huge"; ``report`` says what was granted. ``pin`` prefaults the
    array and locks it in RAM. ``numa`` is "interleave", over ``nodes`` or all of them, or "bind".
    Forked children see the writes to a ``shared`` array, and ``multiprocessing`` sends it and its
    views without a copy. A forked child must not touch an array that is excluded from forks.

    ``kind`` "host_mapped" or "managed" lets calls on ``device``, by default the first GPU that has
    that kind, use the array where it is. Host-mapped memory is always prefaulted.

    Raises MemoryError, before any page is touched, if the machine, the cgroup or the lock limit
    has too little left.
    """
    number = choose("kind", kind, ("host", "host_mapped", "managed"))
    if kind == "host" and device is not None and device_of(device) != CPU:
        raise ValueError(f"device is {device!r}, which needs kind 'host_mapped' or 'managed'")
    if kind != "host" and shared:
        raise ValueError(f"shared is set, but {kind} memory belongs to one process")
    if kind == "managed" and (pin or numa or nodes is not None or pages != "auto"):
        raise ValueError("the driver places managed memory, so it takes no pages, pin or numa")
    sizes, element, size = _layout(shape, dtype)
    options = _regions.options(
        pages=pages,
        prefault=prefault,
        pin=pin,
        numa=numa,
        nodes=nodes,
        shared=shared,
        exclude_from_forks=exclude_from_forks,
        exclude_from_dumps=exclude_from_dumps,
    )
    if kind == "host":
        return Region(*_native.region_create(size, options)).array(sizes, element)
    owner, address = _native.buffer_create(_gpu_for(kind, device), number, size, options)
    region = Region(owner, (address, size, -1))
    region.kind, region.device = kind, device
    return region.array(sizes, element)


def _gpu_for(kind: str, device: str | None) -> Device:
    if device is not None:
        return device_of(device)
    for name in gpu.devices():
        if getattr(gpu.describe(name), f"has_{kind}"):
            return device_of(name)
    raise RuntimeError(f"no GPU here has {kind} memory: `bevel info` says why")


def map_file(
    path: Path,
    shape: int | Sequence[int],
    dtype: DType,
    pages: str = "auto",
    prefault: bool = False,
    pin: bool = False,
    *,
    exclude_from_forks: bool = False,
    exclude_from_dumps: bool = False,
) -> Array:
    """A NumPy array whose bytes are a file's, and which may be larger than RAM.

    A file that is missing or empty is given zeros and their disk space. Any other must have the
    array's size, and keeps its contents. Workers get the array as they get a shared one.
    """
    sizes, element, size = _layout(shape, dtype)
    options = _regions.options(
        pages=pages,
        prefault=prefault,
        pin=pin,
        exclude_from_forks=exclude_from_forks,
        exclude_from_dumps=exclude_from_dumps,
    )
    region = Region(*_native.region_map_file(os.fsencode(path), size, options), is_file=True)
    return region.array(sizes, element)


def flush(array: Array) -> None:
    """Return once the writes to an array from ``map_file``, or to a view of one, are on disk."""
    region = _regions.region_of(array)
    if region is None or not region.is_file or region.descriptor < 0:
        raise ValueError("array is not a NumPy array from map_file, or a view of one")
    _native.region_flush(region.owner)


def _same_pages(array: Array) -> Array:
    """Something that the extension takes without a copy, whatever the array's type and strides."""
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            raise TypeError("array holds Python objects, whose memory lies elsewhere")
        return np.asarray(array)[..., None].view(np.uint8)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"array is a {type(array).__name__}, expected an array")
    return array


def prefault(array: Array, write: bool | None = None) -> None:
    """Make an existing array resident, on all threads, and keep its contents.

    ``write`` readies the pages for writing, which copies those of a copy-on-write file and marks
    those of a shared file as changed. It is the default, except for NumPy arrays that are
    read-only or are mapped by ``map_file``, ``io.load`` or ``np.memmap``.
    """
    read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    if write and read_only:
        raise ValueError("array is read-only")
    if write is None:
        region = _regions.region_of(array)
        write = not (read_only or isinstance(array, np.memmap) or (region and region.is_file))
    _native.prefault(_same_pages(array), write)


def residency(array: Array) -> float:
    """The share of the pages from the array's first byte to its last that is in RAM, 0 to 1."""
    return _native.residency(_same_pages(array))


def report(array: Array) -> Report:
    """What the system really granted. For a part of a region, ``huge`` is the region's average."""
    return Report(*_native.memory_report(_same_pages(array)))


def available() -> int:
    """The bytes that the machine and the cgroup have left without swapping."""
    return _native.memory_available()
