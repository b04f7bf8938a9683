"""Jagged arrays: segments of different lengths, one after another along the first axis.

Segment ``i`` is ``values[offsets[i]:offsets[i + 1]]``, so there is one more offset than there are
segments. Offsets, lengths and indices are int32 or int64. An operator's cost follows the number of
values and segments, not how they are distributed. Given torch tensors that require gradients, the
functions pass them.
"""

from bevel._formats import publish
from bevel.jagged._arithmetic import add_dense, attention, dense_bmm, jagged_bmm, multiply_dense
from bevel.jagged._keyed import KeyedJagged
from bevel.jagged._operators import (
    Buckets,
    Jagged,
    Regroup,
    block_bucketize,
    check_bounds,
    from_padded_dense,
    index_select,
    lengths_to_offsets,
    offsets_to_lengths,
    segment_max,
    segment_mean,
    segment_min,
    segment_positions,
    segment_softmax,
    segment_sum,
    to_padded_dense,
)

__all__ = [
    "Buckets",
    "Jagged",
    "KeyedJagged",
    "Regroup",
    "add_dense",
    "attention",
    "block_bucketize",
    "check_bounds",
    "dense_bmm",
    "from_padded_dense",
    "index_select",
    "jagged_bmm",
    "lengths_to_offsets",
    "multiply_dense",
    "offsets_to_lengths",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_positions",
    "segment_softmax",
    "segment_sum",
    "to_padded_dense",
]

publish(__name__)
