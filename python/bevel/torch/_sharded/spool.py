"""Tables in temporary files, for those that need not fit in memory."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bevel import _native
from bevel._arrays import Array, DType, dtype_name
from bevel._regions import Path
from bevel.embedding import Table
from bevel.torch._sharded.plan import Form

BLOCK_BYTES = 8 << 20
"""Of a table, that are moved at a time. A smaller table stays in memory."""
_SECONDS_MAPPED = 0.01
_MAPPINGS: "weakref.WeakValueDictionary[int, mmap.mmap]" = weakref.WeakValueDictionary()


def blocks(form: Form, start: int, stop: int) -> list[tuple[int, int]]:
    step = max(BLOCK_BYTES // form.row_bytes(None), 1)
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]


def table_of(form: Form, packed: Array) -> Table:
    return Table.from_packed(packed, form.dim, form.dtype, form.layout, copy=False)


def empty_rows(form: Form, folder: Path) -> Array:
    """As bytes. The file has no name, so it goes with the array, also after a crash."""
    shape = form.rows, form.row_bytes(None)
    if (size := shape[0] * shape[1]) <= BLOCK_BYTES:
        return np.zeros(shape, np.uint8)
    try:
        with tempfile.TemporaryFile(dir=os.fsdecode(folder)) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # a full disk is then no SIGBUS
            mapping = mmap.mmap(file.fileno(), size)
    except OSError as error:
        reason = f"{error.strerror}, for a temporary table of {size:,} bytes"
        raise OSError(error.errno, reason, folder) from None
    _MAPPINGS[id(mapping)] = mapping
    return np.frombuffer(mapping, np.uint8).reshape(shape)


def converted(name: str, rows: Array, dtype: DType, folder: Path) -> Table:
    """A float matrix as a table of that type."""
    form = Form(len(rows), rows.shape[1], str(dtype_name(dtype)), "torch")
    if form.dtype == dtype_name(rows.dtype):
        return Table.wrap(rows)
    try:
        table = table_of(form, empty_rows(form, folder))
        _native.table_fill(rows, table._parts())
    except (TypeError, ValueError) as error:
        raise type(error)(f"table {name!r}: {error}") from None
    return table


@contextmanager
def unmapping_pages() -> Iterator[None]:
    """Keeps handing the files' pages back to the page cache, whichever call has touched them.

    They would count as resident otherwise, and schedulers such as Slurm end a job by that size.
    """
    is_over = threading.Event()

    def unmap() -> None:
        while not is_over.wait(_SECONDS_MAPPED):
            for reference in _MAPPINGS.valuerefs():
                if (mapping := reference()) is not None:
                    mapping.madvise(mmap.MADV_DONTNEED)

    thread = threading.Thread(target=unmap, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
