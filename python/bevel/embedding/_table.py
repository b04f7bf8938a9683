"""One table, and its rows in and out."""

import operator
import struct
import zlib
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bevel import _native, gpu, memory
from bevel._arguments import choose, signed_seed
from bevel._arrays import (
    CPU,
    Array,
    DType,
    as_ids,
    as_numpy,
    checked,
    device_of,
    dtype_name,
    is_on_gpu,
    numpy_dtype,
)
from bevel._device_array import device_name
from bevel._formats import check_format

if TYPE_CHECKING:
    from bevel._native import TableParts

_PICKLE_FORMAT = 1
DTYPES = ("float32", "float16", "bfloat16", "int8", "int4", "int2")
BITS = {"int8": 8, "int4": 4, "int2": 2}
LAYOUTS = ("torch", "fbgemm", "sbhalf")

pack_numbers = struct.Struct("5q").pack
_FLOAT_NUMBERS = pack_numbers(0, 0, 0, 0, 0)


def _matrix(given: Array, name: str) -> Array:
    array = checked(given, name)
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {list(array.shape)}, expected [rows, width]")
    return array


def _row_bytes(dim: int, dtype: str, layout: str) -> int:
    choose("dtype", dtype, DTYPES)
    size = _native.row_bytes(BITS.get(dtype, 8), choose("layout", layout, LAYOUTS), dim)
    return size if dtype in BITS else dim * int(numpy_dtype(dtype).itemsize)


def _place_of(array: Array) -> str:
    return device_name(array.__dlpack_device__()) if is_on_gpu(array) else "cpu"


def _table_id(given: int | str) -> int:
    number = zlib.crc32(given.encode()) if isinstance(given, str) else operator.index(given)
    if not 0 <= number < 2**32:
        raise ValueError(f"id is {given}, expected a name, or 0 to 2**32 - 1")
    return number


class Table:
    """Rows of float32, float16, bfloat16, or row-wise int8, int4 or int2, in prefaulted memory.

    ``layout`` is "torch", "fbgemm" or "sbhalf", for quantized rows. Random numbers follow ``id``,
    which may be a name, and a row's number counted from ``first_row``. Other keywords go to
    ``bevel.memory.empty``. Without any, a copy of rows that are on a GPU is there too.
    """

    rows: Array
    """The memory itself: floats, or uint8 for packed rows."""
    dim: int
    dtype: str
    layout: str
    id: int
    first_row: int
    is_shard = False
    """Whether other ranks hold the rest of its rows."""

    def __init__(
        self,
        weights: Array,
        dtype: DType = "float32",
        *,
        layout: str = "torch",
        id: int | str = 0,
        first_row: int = 0,
        **memory_options: Any,
    ) -> None:
        values = _matrix(weights, "weights")
        if isinstance(weights, list | tuple):
            values = values.astype(np.float64)
        count, dim = values.shape
        self._allocate(count, dim, dtype, layout, id, first_row, **memory_options)
        place = _place_of(values)
        _native.table_fill(
            values if place == "cpu" else gpu.to_device(values, "cpu"), self._parts()
        )
        if place != "cpu" and not memory_options:
            self._adopt(gpu.to_device(self.rows, place), dim, self.dtype, layout, id, first_row)

    def _allocate(
        self,
        count: int,
        dim: int,
        dtype: DType,
        layout: str,
        id: int | str,
        first_row: int,
        **memory_options: Any,
    ) -> Self:
        name = str(dtype_name(dtype))
        size = _row_bytes(dim, name, layout)
        width, element = (size, "uint8") if name in BITS else (dim, name)
        rows = memory.empty((count, width), element, **memory_options)
        return self._adopt(rows, dim, name, layout, id, first_row)

    def _adopt(
        self, rows: Array, dim: int, dtype: str, layout: str, id: int | str, first_row: int
    ) -> Self:
        if not 0 <= operator.index(first_row) <= 2**48 - len(rows):
            raise ValueError(f"first_row is {first_row}, expected the rows to lie in 0 to 2**48")
        fields = {"rows": rows, "dim": operator.index(dim), "dtype": dtype, "layout": layout}
        vars(self).update(fields, id=_table_id(id), first_row=operator.index(first_row))
        bits = BITS.get(dtype, 0)
        if dtype == "bfloat16" and isinstance(rows, np.ndarray):
            bits, rows = 16, rows.view(np.uint16)
        numbers = pack_numbers(bits, LAYOUTS.index(layout), dim, self.id, first_row)
        self._head = numbers, rows
        return self

    def _with_rows(self, rows: Array) -> Self:
        twin = type(self).__new__(type(self))
        return twin._adopt(rows, self.dim, self.dtype, self.layout, self.id, self.first_row)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Table.__annotations__:
            raise AttributeError(f"a table's {name} cannot be replaced")
        super().__setattr__(name, value)

    def _parts(self, name: str | None = None) -> "TableParts":
        return *self._head, name

    @classmethod
    def wrap(cls, weights: Array, *, id: int | str = 0, first_row: int = 0) -> Self:
        """A table that is this float matrix itself, with any strides."""
        rows = _matrix(weights, "weights")
        dtype = str(dtype_name(rows.dtype))
        if dtype not in ("float32", "float16", "bfloat16", "float64"):
            raise TypeError(f"weights has type {dtype}, expected floats: or use from_packed")
        _row_bytes(rows.shape[1], "float32", "torch")
        return cls.__new__(cls)._adopt(rows, rows.shape[1], dtype, "torch", id, first_row)

    @classmethod
    def random(
        cls,
        count: int,
        dim: int,
        dtype: DType = "float32",
        *,
        seed: int,
        uniform: tuple[float, float] | None = None,
        normal: tuple[float, float] | None = None,
        layout: str = "torch",
        id: int | str = 0,
        first_row: int = 0,
        **memory_options: Any,
    ) -> Self:
        """Rows drawn from ``uniform=(low, high)`` or ``normal=(mean, std)``, by default (0, 1).

        A value follows from the seed, the id, the row's number and the column alone. So a shard
        equals those rows of the whole, and tables that should differ need different ids.
        """
        if uniform is not None and normal is not None:
            raise TypeError("give uniform or normal, not both")
        first, second = uniform or normal or (0.0, 1.0)
        table = cls.__new__(cls)._allocate(
            count, dim, dtype, layout, id, first_row, **memory_options
        )
        _native.table_initialize(table._parts(), signed_seed(seed), not uniform, first, second)
        return table

    @classmethod
    def from_packed(
        cls,
        rows: Array,
        dim: int,
        dtype: DType,
        layout: str = "torch",
        *,
        copy: bool = True,
        id: int | str = 0,
        first_row: int = 0,
        **memory_options: Any,
    ) -> Self:
        """From uint8 rows as torch or FBGEMM packs them; without ``copy``, in that very memory.

        FBGEMM's rows may be padded to their ``row_alignment``.
        """
        if memory_options and not copy:
            raise TypeError(f"{list(memory_options)} apply only to a copy")
        name, packed = str(dtype_name(dtype)), _matrix(rows, "rows")
        size, given = _row_bytes(dim, name, layout), packed.shape[1]
        if dtype_name(packed.dtype) != "uint8":
            raise TypeError(f"rows has type {packed.dtype}, expected uint8")
        if given != size and not (layout == "fbgemm" and 0 < given - size < given & -given):
            raise ValueError(
                f"rows have {given} bytes, but {dim} {name} values in layout {layout!r} take {size}"
            )
        view = packed if given == size else packed[:, :size]
        place = _place_of(view)
        if place != "cpu" and name not in BITS:
            if not copy:
                raise ValueError(f"{name} rows on a GPU need copy=True: or use wrap")
            table = cls.from_packed(
                gpu.to_device(view, "cpu"),
                dim,
                name,
                layout,
                copy=False,
                id=id,
                first_row=first_row,
            )
            return table.copy(**memory_options) if memory_options else table.to(place)
        is_tensor = not isinstance(view, np.ndarray)
        if (
            place == "cpu"
            and (view.stride() if is_tensor else view.strides)[1] != 1
            and len(view) > 0
        ):
            if not copy:
                raise ValueError("the bytes of a row are not adjacent, so it needs copy=True")
            view = np.ascontiguousarray(view)
        view = view if name in BITS else np.asarray(view).view(numpy_dtype(name))
        table = cls.__new__(cls)._adopt(view, dim, name, layout, id, first_row)
        return table.copy(**memory_options) if copy else table

    def copy(self, **memory_options: Any) -> Self:
        """The same rows in new memory."""
        if self.device != "cpu":
            rows = gpu.to_device(self.rows, "cpu" if memory_options else self.device)
            moved = self._with_rows(rows)
            return moved.copy(**memory_options) if memory_options else moved
        dtype = "float32" if self.dtype == "float64" else self.dtype
        twin = type(self).__new__(type(self))
        twin._allocate(
            len(self), self.dim, dtype, self.layout, self.id, self.first_row, **memory_options
        )
        if dtype == self.dtype:
            _native.table_copy(self._parts(), twin._parts())
        else:
            _native.table_fill(self.rows, twin._parts())
        return twin

    def to(self, device: str, kind: str | None = None, **memory_options: Any) -> Self:
        """A copy on that GPU, or on "cpu".

        With ``kind`` "host_mapped" or "managed", it is in memory that both the host and that GPU
        can read. Other keywords go to ``bevel.memory.empty``.
        """
        if kind is not None or device_of(device) == CPU:
            return self.copy(kind=kind or "host", device=device, **memory_options)
        if memory_options:
            raise TypeError(f"{list(memory_options)} do not apply to a GPU's own memory")
        return self._with_rows(gpu.to_device(self.rows, device))

    def to_packed(self, layout: str | None = None, row_alignment: int = 1) -> Array:
        """New uint8 rows in a layout, by default the table's, padded with zeros to align."""
        layout = self.layout if layout is None else layout
        size = _row_bytes(self.dim, self.dtype, layout)
        if row_alignment < 1 or row_alignment & (row_alignment - 1):
            raise ValueError(f"row_alignment is {row_alignment}, expected a power of two")
        packed = np.zeros((len(self), size + -size % row_alignment), np.uint8)
        target = Table.from_packed(packed[:, :size], self.dim, self.dtype, layout, copy=False)
        _native.table_copy(self._parts(), target._parts())
        return packed

    def dequantize(self, dtype: DType | None = None, *, out: Array | None = None) -> Array:
        """All the rows as floats, by default float32."""
        return _native.table_read(self._parts(), dtype, out)

    def set_rows(self, ids: Array, values: Array) -> None:
        """Replace these rows in place. Where an id repeats, the last wins. Errors change none."""
        if isinstance(values, list | tuple):
            values = as_numpy(values, "values", np.float64)
        _native.table_write(values, self._parts(), as_ids(ids))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.dim

    @property
    def device(self) -> str:
        """Where ``rows`` is. Host-mapped and managed memory is on "cpu"."""
        return _place_of(self.rows)

    @property
    def nbytes(self) -> int:
        return int(len(self) * self.rows.shape[1] * self.rows.dtype.itemsize)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        layout = f", layout={self.layout!r}" if self.dtype in BITS else ""
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return f"Table({len(self)} x {self.dim}, {self.dtype}{layout}{device})"

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, self.rows, self.dim, self.dtype, self.layout, self.id, self.first_row

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "Table")
        self._adopt(*state[1:])


def parts_of(table: Table | Array) -> "TableParts":
    """Of a table, or of a plain matrix."""
    return table._parts() if isinstance(table, Table) else (_FLOAT_NUMBERS, table, None)
