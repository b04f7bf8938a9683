"""Regions as the bases of NumPy arrays, and their passage to other processes."""

import os
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from bevel import _native
from bevel._arguments import choose, integers
from bevel._arrays import Array, DType, Handle

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Options: TypeAlias = tuple[int, int, bytes | None, bool, bool, bool, bool, bool]
Extent: TypeAlias = tuple[int, int, int]
"""An address, a size in bytes, and a descriptor or -1."""


def options(
    *,
    pages: str = "auto",
    prefault: bool = True,
    pin: bool = False,
    numa: str | None = None,
    nodes: int | Iterable[int] | None = None,
    shared: bool = False,
    exclude_from_forks: bool = False,
    exclude_from_dumps: bool = False,
) -> Options:
    """The fields of ``bevel_region_options``, as the extension takes them."""
    packed = None
    if nodes is not None:
        numbers = integers("nodes", nodes)
        if any(not 0 <= node < 2**31 for node in numbers):
            raise ValueError(f"nodes is {nodes!r}, expected the numbers of NUMA nodes")
        packed = struct.pack(f"{len(numbers)}i", *numbers)
    return (
        choose("pages", pages, ("auto", "base", "huge")),
        choose("numa", numa, (None, "interleave", "bind")),
        packed,
        prefault,
        pin,
        shared,
        exclude_from_forks,
        exclude_from_dumps,
    )


class Region:
    """The base of every array over a region. It keeps the C object alive."""

    kind = "host"
    device: str | None = None
    """The GPU that can use it, as ``memory.empty`` was told."""

    def __init__(
        self, owner: Handle, extent: Extent, is_file: bool = False, read_only: bool = False
    ) -> None:
        self.owner = owner
        self.address, self.size, self.descriptor = extent
        self.is_file = is_file
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, read_only),
            "shape": (self.size,),
            "typestr": "|u1",
        }
        if self.descriptor >= 0:
            _send_by_descriptor()

    def array(
        self,
        shape: Sequence[int],
        dtype: DType,
        offset: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Array:
        return np.ndarray(shape, dtype, np.asarray(self), offset, strides)


def region_of(array: object) -> Region | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return array if isinstance(array, Region) else None


def _send_by_descriptor() -> None:
    """From now on multiprocessing sends shared arrays by reference. Plain pickle still copies."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(np.ndarray, _reduce_array)
    ForkingPickler.register(Region, _reduce_region)


def _reduce_array(array: Array) -> Any:
    region = region_of(array)
    if region is None or region.descriptor < 0 or array.size == 0:
        return array.__reduce__()
    offset = array.__array_interface__["data"][0] - region.address
    return _view, (region, array.shape, array.dtype, offset, array.strides, array.flags.writeable)


def _view(
    region: Region,
    shape: Sequence[int],
    dtype: DType,
    offset: int,
    strides: Sequence[int],
    writable: bool,
) -> Array:
    array = region.array(shape, dtype, offset, strides)
    array.flags.writeable = writable
    return array


def _reduce_region(region: Region) -> Any:
    from multiprocessing import reduction

    if sys.platform == "win32":
        import _winapi

        access = (
            _winapi.FILE_GENERIC_READ | _winapi.FILE_GENERIC_WRITE
            if region.is_file
            else _winapi.FILE_MAP_ALL_ACCESS
        )
        sent = reduction.DupHandle(region.descriptor, access)
    else:
        sent = reduction.DupFd(region.descriptor)
    return _attach, (sent, region.size, region.is_file)


def _attach(sent: Any, size: int, is_file: bool) -> Region:
    descriptor = sent.detach()
    try:
        return Region(*_native.region_attach(descriptor, size, options(prefault=False)), is_file)
    finally:
        if sys.platform == "win32":
            import _winapi

            _winapi.CloseHandle(descriptor)
        else:
            os.close(descriptor)
