"""Named arrays in safetensors files, saved in one step and loaded with their checksums."""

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
    path: Path,
    arrays: Mapping[str, Array],
    metadata: Mapping[str, str] | None = None,
    *,
    replace: bool = False,
) -> None:
    """Write these arrays and metadata, and keep the file's others unless ``replace`` is set.

    The file changes in one step, and is on disk on return. After a failure or a crash the old one
    is whole. Arrays may have any strides, and may be mapped from that very file.
    """
    _native.file_save(os.fsencode(path), *flatten(arrays, metadata), replace)


def load(
    path: Path,
    mode: str = "auto",
    *,
    verify: bool | None = None,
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

    ``mode`` is "copy", which reads the file into a new region; "copy_on_write" or "read_only",
    which map it; or "auto", which copies unless that would take over half the memory left. No write
    reaches the file. The arguments from ``pages`` on are those of ``memory.empty``, and only a copy
    takes ``numa`` and ``shared``.

    A damaged file raises ValueError. Checksums are verified if the bytes are copied, prefaulted or
    pinned; with ``verify=True`` always, and with False never.
    """
    _, arrays, metadata = open_file(
        path,
        mode,
        prefault,
        verify,
        pages=pages,
        pin=pin,
        numa=numa,
        nodes=nodes,
        shared=shared,
        exclude_from_forks=exclude_from_forks,
        exclude_from_dumps=exclude_from_dumps,
    )
    return Contents(arrays, metadata)
