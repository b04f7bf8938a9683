"""The functions on plain jagged arrays."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from bevel import _native
from bevel._arrays import (
    Array,
    DType,
    as_ids,
    dtype_name,
    expect_plain,
    numpy_dtype,
    refuse_gradient,
    sliceable,
)
from bevel._formats import check_format
from bevel.jagged._routing import on_torch, torch_must_see

_SUM, _MEAN, _MIN, _MAX = range(4)  # bevel_reduction
_PICKLE_FORMAT = 1


class Jagged(NamedTuple):
    """Segments' values and lengths, and the values' weights if there are any."""

    values: Array
    lengths: Array
    weights: Array | None


class Buckets(NamedTuple):
    """What ``block_bucketize`` returns. A part that was not asked for is None."""

    values: Array
    lengths: Array
    """``[shards, keys, samples]``."""
    weights: Array | None
    inverse: Array | None
    """Where each input id went."""
    positions: Array | None
    """Each output id's place in its old segment."""


def segment_sum(
    values: Array, offsets: Array, batch_size: int = 1, *, out: Array | None = None
) -> Array:
    """The sum of each segment of ``values``, which are int32, int64 or floats of shape [n, ...].

    ``batch_size`` multiplies every offset, as in FBGEMM's ``segment_sum_csr``. An integer sum that
    does not fit its type raises OverflowError.
    """
    if out is None and torch_must_see(values):
        return on_torch().segment_reduce(_SUM, values, offsets, batch_size)
    return _native.segment_reduce(_SUM, values, offsets, batch_size, out)


def segment_mean(values: Array, offsets: Array, *, out: Array | None = None) -> Array:
    """The mean of each segment, in float64 for integers. An empty segment gives 0."""
    if out is None and torch_must_see(values):
        return on_torch().segment_reduce(_MEAN, values, offsets, 1)
    return _native.segment_reduce(_MEAN, values, offsets, 1, out)


def segment_min(values: Array, offsets: Array, *, out: Array | None = None) -> Array:
    """The least of each segment. An empty one gives 0, and one with a NaN gives NaN."""
    if out is None and torch_must_see(values):
        return on_torch().segment_reduce(_MIN, values, offsets, 1)
    return _native.segment_reduce(_MIN, values, offsets, 1, out)


def segment_max(values: Array, offsets: Array, *, out: Array | None = None) -> Array:
    """The greatest of each segment. An empty one gives 0, and one with a NaN gives NaN."""
    if out is None and torch_must_see(values):
        return on_torch().segment_reduce(_MAX, values, offsets, 1)
    return _native.segment_reduce(_MAX, values, offsets, 1, out)


def segment_softmax(values: Array, offsets: Array, *, out: Array | None = None) -> Array:
    """The softmax over each segment of floats. The offsets must cover all the values."""
    if out is None and torch_must_see(values):
        return on_torch().segment_softmax(values, offsets)
    return _native.segment_softmax(values, offsets, out)


def lengths_to_offsets(
    lengths: Array, dtype: DType | None = None, *, out: Array | None = None
) -> Array:
    """0, then the running sums of ``lengths``: of their type, unless ``dtype`` is another."""
    if out is None and dtype is None and torch_must_see(lengths):
        return on_torch().lengths_to_offsets(lengths)
    return _native.lengths_to_offsets(lengths, dtype, out)


def offsets_to_lengths(offsets: Array, *, out: Array | None = None) -> Array:
    """The differences of neighbouring offsets, in their type."""
    return _native.offsets_to_lengths(offsets, out)


def segment_positions(offsets: Array, *, out: Array | None = None) -> Array:
    """Each value's position within its segment. The offsets start at 0."""
    return _native.segment_positions(offsets, out)


def _number(value: Any) -> float:
    if hasattr(value, "item"):
        expect_plain(value, "padding_value")
        refuse_gradient(value, "padding_value")
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"padding_value is {value!r}, expected a number")
    return value


def _padding(value: Any, values: Array) -> Array | None:
    if type(value) is int and value == 0:
        return None
    value = _number(value)
    dtype = numpy_dtype(str(dtype_name(sliceable(values, "values").dtype)))
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= value <= high or value != int(value):
            raise ValueError(f"padding_value is {value}, which {dtype} cannot hold")
    return np.array(value, dtype)


def to_padded_dense(
    values: Array,
    offsets: Array,
    max_length: int,
    padding_value: float = 0,
    *,
    out: Array | None = None,
) -> Array:
    """``[segments, max_length, ...]``, with longer segments cut and shorter ones padded."""
    if out is None and torch_must_see(values):
        return on_torch().to_padded_dense(values, offsets, max_length, _number(padding_value))
    return _native.to_padded_dense(
        values, offsets, max_length, _padding(padding_value, values), out
    )


def from_padded_dense(dense: Array, offsets: Array, *, out: Array | None = None) -> Array:
    """The reverse of ``to_padded_dense``. Positions past the width of ``dense`` get zeros."""
    if out is None and torch_must_see(dense):
        return on_torch().from_padded_dense(dense, offsets)
    return _native.from_padded_dense(dense, offsets, out)


def index_select(
    values: Array,
    lengths: Array,
    indices: Array,
    weights: Array | None = None,
    *,
    axis: int = 0,
    stride_per_key: Array | None = None,
) -> Jagged:
    """Gather or permute along an axis of ``lengths``. Indices may repeat and leave some out.

    With one-dimensional ``lengths`` they choose segments, or with ``stride_per_key`` keys that have
    so many segments each. With ``[keys, samples]`` they choose keys, or with ``axis=1`` the same
    samples from every key.
    """
    if torch_must_see(values, weights):

        def select(x: Array, w: Array) -> Any:
            return _native.jagged_select((x, lengths, w), indices, axis, stride_per_key)

        return Jagged(*on_torch().move(select, (values, weights), (0, 2)))
    return Jagged(*_native.jagged_select((values, lengths, weights), indices, axis, stride_per_key))


def block_bucketize(
    values: Array,
    lengths: Array,
    block_sizes: Array,
    shards: int,
    weights: Array | None = None,
    *,
    inverse: bool = False,
    positions: bool = False,
    boundaries: Sequence[Array] | None = None,
) -> Buckets:
    """Deal ids, whose ``lengths`` are ``[keys, samples]``, to row-wise shards in their order.

    With its key's block size ``b``, an id below ``b * shards`` goes to shard ``id // b`` as
    ``id % b``, and any other, taken as unsigned, to shard ``id % shards`` as ``id // shards``.
    For uneven shards, ``boundaries`` has a list for each key: each shard's first id, and the end.
    Then ``b`` only needs to be positive.
    """
    lists = () if boundaries is None else tuple(boundaries)
    if boundaries is not None and (len(lists),) != sliceable(block_sizes, "block_sizes").shape:
        raise ValueError(f"boundaries has {len(lists)} lists, expected one for each block size")

    def deal(w: Array) -> Any:
        batch = as_ids(values, "values"), lengths, w
        return _native.block_bucketize(batch, block_sizes, shards, inverse, positions, lists)

    if torch_must_see(weights):
        return Buckets(*on_torch().move(deal, [weights], [2]))
    return Buckets(*deal(weights))


def check_bounds(ids: Array, offsets: Array, rows: Array, repair: bool = False) -> int:
    """Check ids against the ``rows`` of each key's table. An id of -1 is a pruned row, and passes.

    ``offsets`` has ``keys * samples + 1`` entries, from 0 to the number of ids. A fault raises,
    unless ``repair`` is set: then ids become 0 and offsets are clamped, in place. Returns how many
    entries were repaired.
    """
    if repair:
        return _native.repair_bounds(ids, offsets, rows)
    _native.check_bounds(ids, offsets, rows)
    return 0


def _plan_group(blocks: list[tuple[int, int, int]]) -> tuple[Any, Array, int]:
    """What picks a group's matrices, its blocks among those, and its width.

    The first matrix is always picked, since it decides the kind and type of every result.
    """
    places = {0: 0}
    plan = [(places.setdefault(matrix, len(places)), *columns) for matrix, *columns in blocks]
    pick = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
    return pick, np.array(plan, np.int64).reshape(-1, 3), int(sum(block[2] for block in blocks))


class Regroup:
    """Copies named blocks of columns from some matrices of pooled embeddings into others.

    ``inputs`` has, for each matrix, the widths of its blocks by name and in order. ``groups`` has,
    for each result, the names of its blocks, which may repeat.
    """

    def __init__(
        self, inputs: Sequence[Mapping[str, int]], groups: Sequence[Sequence[str]]
    ) -> None:
        if not inputs:
            raise ValueError("inputs is empty, expected the blocks of at least one matrix")
        if isinstance(groups, str) or any(isinstance(group, str) for group in groups):
            raise TypeError("groups holds a string, expected a list of names for each result")
        self._arguments = [dict(widths) for widths in inputs], [list(group) for group in groups]
        blocks: dict[str, tuple[int, int, int]] = {}
        for matrix, widths in enumerate(inputs):
            for (name, width), column in zip(
                widths.items(), accumulate([0, *widths.values()]), strict=False
            ):
                if name in blocks or width < 0 or width != int(width):
                    problem = "is in two inputs" if name in blocks else f"has the width {width}"
                    raise ValueError(f"the block {name!r} {problem}")
                blocks[name] = matrix, column, width
        if unknown := [name for group in groups for name in group if name not in blocks]:
            raise ValueError(f"groups name {unknown}, which no input has")
        self._widths = [sum(widths.values()) for widths in inputs]
        self._blocks = [[blocks[name] for name in group] for group in groups]
        self._plans = list(map(_plan_group, self._blocks))

    def __call__(self, matrices: Sequence[Array]) -> list[Array]:
        """One ``[samples, width]`` matrix for each group."""
        matrices = tuple(matrices)
        is_seen = torch_must_see(*matrices)
        shapes = [(x if is_seen else sliceable(x, "a matrix")).shape for x in matrices]
        if (widths := [shape[-1] for shape in shapes]) != self._widths:
            raise ValueError(f"the matrices have {widths} columns, expected {self._widths}")
        for matrix, shape in enumerate(shapes):
            if shape[0] != shapes[0][0]:
                raise ValueError(f"matrix {matrix} has {shape[0]} rows, expected {shapes[0][0]}")
        if is_seen:
            return [on_torch().regroup(matrices, blocks) for blocks in self._blocks]
        return [_native.regroup(pick(matrices), plan, width) for pick, plan, width in self._plans]

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, *self._arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "Regroup")
        Regroup.__init__(self, *state[1:])
