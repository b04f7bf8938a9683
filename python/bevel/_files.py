"""What bevel.io and the families' own files share."""

import os
from collections.abc import Mapping
from typing import Any

from bevel import _native, _regions
from bevel._arguments import choose, expect_dicts
from bevel._arrays import Array, Handle, numpy_dtype
from bevel._regions import Path, Region


def flatten(
    arrays: Mapping[str, Array], metadata: Mapping[str, str] | None
) -> tuple[tuple[str, ...], tuple[Array, ...], tuple[str, ...], tuple[str, ...]]:
    """Names, arrays, keys and values, as the extension takes them."""
    metadata = {} if metadata is None else metadata
    expect_dicts(arrays=arrays, metadata=metadata)
    return tuple(arrays), tuple(arrays.values()), tuple(metadata), tuple(metadata.values())


def open_file(
    path: Path, mode: str, prefault: bool = False, **memory_options: Any
) -> tuple[Handle, dict[str, Array], dict[str, str]]:
    """The open file, its arrays and its metadata."""
    mode_code = choose("mode", mode, ("read_only", "copy_on_write", "copy"))
    options = _regions.options(prefault=prefault or mode == "copy", **memory_options)
    file, extent, tensors, metadata = _native.file_open(os.fsencode(path), mode_code, options)
    region = Region(file, extent, is_file=mode != "copy", read_only=mode == "read_only")
    arrays = {
        name: region.array(shape, numpy_dtype(dtype), offset)
        for name, shape, dtype, offset in tensors
    }
    return file, arrays, dict(metadata)
