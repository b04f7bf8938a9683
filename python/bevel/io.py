"""Named arrays in safetensors files, saved in one step and mapped without a copy."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bevel import _native
from bevel._arrays import Array
from bevel._files import flatten, open_file
from bevel._regions import Path

__all__ = ["Contents", "load", "save"]


class Contents(NamedTuple):
    """What ``load`` returns."""

    arrays: dict[str, Array]
    metadata: dict[str, str]


def save(
    path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    """Replace the file in one step, and return once it is on disk.

    After a failure or a crash the old file is whole. Arrays may have any strides, and may be
    mapped from the file that they replace.
    """
    _native.file_save(os.fsencode(path), *flatten(arrays, metadata))


def load(
    path: Path,
    mode: str = "copy_on_write",
    *,
    pages: str = "auto",
    prefault: bool = False,
    pin: bool = False,
    numa: str | None = None,
    nodes: int | Iterable[int] | None = None,
    shared: bool = False,
    exclude_from_forks: bool = False,
    exclude_from_dumps: bool = False,
) -> Contents:
    """The file's NumPy arrays, which keep their memory alive, and its metadata.

    ``mode`` is "copy_on_write" or "read_only", which map the file, or "copy", which reads it into
    a new region. No write reaches the file. The other arguments are those of ``memory.empty``,
    and only a copy takes ``numa`` and ``shared``. A damaged file raises ValueError.
    """
    _, arrays, metadata = open_file(
        path,
        mode,
        prefault,
        pages=pages,
        pin=pin,
        numa=numa,
        nodes=nodes,
        shared=shared,
        exclude_from_forks=exclude_from_forks,
        exclude_from_dumps=exclude_from_dumps,
    )
    return Contents(arrays, metadata)
