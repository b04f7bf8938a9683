from typing import TypeAlias

from bevel._arrays import Array, Handle

# Packed (bits, layout, dim, id, first_row), the rows, and a name. 16 bits mean bfloat16 in uint16.
TableParts: TypeAlias = tuple[bytes, Array, str | None]
# Packed (table, key, pooling, padding, pruned), a name, and a remap.
FeatureParts: TypeAlias = tuple[bytes, str | None, Array | None]
# The fields of bevel_batch.
BatchParts: TypeAlias = tuple[int, Array, Array, Array, Array, Array, Array, Array]
# The fields of bevel_optimizer, up to the step.
OptimizerParts: TypeAlias = tuple[int, float, float, bool, int, int]

# `like` decides the kind of the result, and a `shape` that is not a pair is worked out.
def embedding_lookup(
    tables: tuple[TableParts, ...],
    features: tuple[FeatureParts, ...],
    on_bad_id: int,
    batch: BatchParts,
    like: Array | None,
    shape: tuple[int, ...],
    dtype: str | None,
    out: Array | None,
    /,
) -> tuple[Array, int]: ...
def embedding_step(
    tables: tuple[TableParts, ...],
    features: tuple[FeatureParts, ...],
    on_bad_id: int,
    batch: BatchParts,
    grad_out: Array,
    wants_weights: bool,
    optimizer: OptimizerParts,
    states: tuple[Array | bool | None, ...],
    /,
) -> Array | None: ...
def embedding_backward(
    tables: tuple[TableParts, ...],
    features: tuple[FeatureParts, ...],
    on_bad_id: int,
    batch: BatchParts,
    grad_out: Array,
    wants_weights: bool,
    room: tuple[tuple[Array, Array] | None, ...],
    /,
) -> tuple[Array | None, tuple[int, ...]]: ...
def row_bytes(bits: int, layout: int, dim: int, /) -> int: ...
def table_write(table: TableParts, ids: Array | None, values: Array, /) -> None: ...
def table_read(table: TableParts, dtype: str | None, out: Array | None, /) -> Array: ...
def table_copy(source: TableParts, target: TableParts, /) -> None: ...
def table_initialize(
    table: TableParts, seed: int, initializer: int, first: float, second: float, /
) -> None: ...
def tables_save(
    path: bytes,
    tables: tuple[TableParts, ...],
    names: tuple[str, ...],
    arrays: tuple[Array, ...],
    keys: tuple[str, ...],
    values: tuple[str, ...],
    replace: bool,
    /,
) -> None: ...
def file_tables(file: Handle, /) -> tuple[tuple[str, int, int, int, int, int], ...]: ...
