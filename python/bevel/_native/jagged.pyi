from bevel._arrays import Array

def segment_reduce(
    reduction: int, values: Array, offsets: Array, batch_size: int, out: Array | None, /
) -> Array: ...
def segment_softmax(values: Array, offsets: Array, out: Array | None, /) -> Array: ...
def lengths_to_offsets(lengths: Array, dtype: str | None, out: Array | None, /) -> Array: ...
def offsets_to_lengths(offsets: Array, out: Array | None, /) -> Array: ...
def segment_positions(offsets: Array, out: Array | None, /) -> Array: ...
def length_per_key(
    lengths: Array,
    keys: int,
    stride_per_key: list[int] | None,
    values: Array,
    weights: Array | None,
    /,
) -> list[int]: ...
def to_padded_dense(
    values: Array, offsets: Array, max_length: int, padding: Array | None, out: Array | None, /
) -> Array: ...
def from_padded_dense(dense: Array, offsets: Array, out: Array | None, /) -> Array: ...
def jagged_select(
    values: Array,
    lengths: Array,
    weights: Array | None,
    indices: Array,
    axis: int,
    stride_per_key: Array | None,
    /,
) -> tuple[Array, Array, Array | None]: ...
def block_bucketize(
    values: Array,
    lengths: Array,
    weights: Array | None,
    block_sizes: Array,
    shards: int,
    inverse: bool,
    positions: bool,
    boundaries: tuple[Array, ...],
    /,
) -> tuple[Array, Array, Array | None, Array | None, Array | None]: ...
def check_bounds(ids: Array, offsets: Array, rows: Array, repair: bool, /) -> int: ...
def regroup(matrices: tuple[Array, ...], blocks: Array, width: int, /) -> Array: ...
