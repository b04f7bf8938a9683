"""What one rank asks of another's shards, as bytes."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel._arrays import Array
from bevel.jagged import Jagged
from bevel.torch._sharded.link import split
from bevel.torch._sharded.plan import ShardingPlan

_MOST_NARROW_ROWS = 2**31
_HEAD = struct.Struct("<qq??6x")  # samples, ids, whether weighted, whether those want a gradient


class Request(NamedTuple):
    samples: int
    wants_gradient: bool
    """Of the weights."""
    bags: Jagged
    """Of the features that the rank serves, one after another."""


def id_type(plan: ShardingPlan, rank: int) -> Any:
    rows = max((stop - start for _, start, stop in plan._held_by(rank).values()), default=0)
    return np.int32 if rows <= _MOST_NARROW_ROWS else np.int64


def pack(requests: Sequence[Request]) -> tuple[Array, list[int]]:
    """The bytes of all, and the size of each."""
    pieces, sizes = [], []
    for samples, wants_gradient, bags in requests:
        head = _HEAD.pack(samples, len(bags.values), bags.weights is not None, wants_gradient)
        own = [np.frombuffer(each, np.uint8) for each in (head, *bags) if each is not None]
        pieces += own
        sizes.append(sum(map(len, own)))
    return np.concatenate(pieces), sizes


def unpack(message: Array, features: int, dtype: Any) -> Request:
    samples, count, is_weighted, wants_gradient = _HEAD.unpack_from(message)
    sizes = _HEAD.size, count * np.dtype(dtype).itemsize, 4 * features * samples, 4 * count
    _, ids, lengths, weights = split(message, sizes)
    weights = weights.view(np.float32) if is_weighted else None
    bags = Jagged(ids.view(dtype), lengths.view(np.int32), weights)
    return Request(samples, wants_gradient, bags)
