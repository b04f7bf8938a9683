"""What bevel.io and the families' own files share."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bevel import _native, _regions
from bevel._arguments import choose, expect_dicts
from bevel._arrays import Array, Handle, numpy_dtype
from bevel._regions import Path, Region


class MappedFile(Region):
    """A file's mapping, which knows where its arrays lie."""

    starts: list[int]
    names: list[str]


def verify(arrays: Iterable[object]) -> None:
    """Hold the parts of files that these arrays are mapped from to their checksums."""
    sources: dict[tuple[MappedFile, str], None] = {}
    for array in arrays:
        file = _regions.region_of(array)
        if isinstance(file, MappedFile) and isinstance(array, np.ndarray) and array.size > 0:
            sources[file, file.names[bisect_right(file.starts, array.ctypes.data) - 1]] = None
    for file, name in sources:
        _native.file_verify(file.owner, name)


def flatten(
    arrays: Mapping[str, Array], metadata: Mapping[str, str] | None
) -> tuple[tuple[tuple[str, Array], ...], tuple[tuple[str, str], ...]]:
    """The pairs of each, as the extension takes them for a save.

    Mapped arrays are verified, or damage would get a good checksum.
    """
    metadata = {} if metadata is None else metadata
    expect_dicts(arrays=arrays, metadata=metadata)
    verify(arrays.values())
    return tuple(arrays.items()), tuple(metadata.items())


def open_file(
    path: Path, mode: str, prefault: bool = False, verify: bool | None = None, **memory_options: Any
) -> tuple[Handle, dict[str, Array], dict[str, str]]:
    """The open file, its arrays and its metadata."""
    file, extent, is_mapped, tensors, metadata = _native.file_open(
        os.fsencode(path),
        choose("mode", mode, ("read_only", "copy_on_write", "copy", "auto")),
        _regions.options(prefault=prefault, **memory_options),
        choose("verify", verify, (None, True, False)),
    )
    region = (MappedFile if is_mapped else Region)(file, extent, is_mapped, mode == "read_only")
    if isinstance(region, MappedFile):
        places = sorted((offset, name) for name, shape, _, offset in tensors if all(shape))
        region.starts = [region.address + offset for offset, _ in places]
        region.names = [name for _, name in places]
    arrays = {
        name: region.array(shape, numpy_dtype(dtype), offset)
        for name, shape, dtype, offset in tensors
    }
    return file, arrays, dict(metadata)
