"""The raw ids of strings and of any 64-bit integers."""

import operator
from typing import Any

import numpy as np

from bevel import _native
from bevel._arrays import Array, as_numpy, sliceable


def raw_id(value: int | str | bytes) -> int:
    """The int64 that stands for an id in requests and id maps.

    An integer from -2**63 to 2**64 - 1 keeps its 64 bits, and so does text that spells one as
    ``str`` would. Other text is the first 8 bytes of the SHA-256 of its UTF-8, little-endian.
    """
    if isinstance(value, str | bytes):
        return _native.raw_id(value.encode() if isinstance(value, str) else value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"an id is {value!r}, expected an integer or text")
    number = operator.index(value)
    if not -(2**63) <= number < 2**64:
        raise OverflowError(f"the id {number} does not fit 64 bits: give it as text")
    return number - 2**64 if number >= 2**63 else number


def raw_ids(values: Any) -> Array:
    """``raw_id`` of each of a list or an array, as a NumPy array of int64."""
    if isinstance(values, str | bytes):
        raise TypeError(f"the ids are {values!r}, expected a list or an array")
    if hasattr(values, "__dlpack__"):
        values = sliceable(values, "the ids")
    if not hasattr(values, "__array__"):  # NumPy would make floats of a list with 2**63 and -1
        return np.fromiter(map(raw_id, values), np.int64)
    array = as_numpy(values, "the ids")
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    return np.fromiter(map(raw_id, array.ravel().tolist()), np.int64).reshape(array.shape)
