"""The arithmetic of sequence models. Its offsets run from 0 to the number of values."""

from bevel import _native
from bevel._arrays import Array
from bevel.jagged._routing import on_torch, torch_must_see

ADD, MULTIPLY, DENSE_BMM, JAGGED_BMM = range(4)


def _compute(operation: int, values: Array, offsets: Array, other: Array, out: Array) -> Array:
    if out is None and torch_must_see(values, other):
        return on_torch().arithmetic(operation, values, offsets, other)
    return _native.jagged_arithmetic(operation, values, offsets, other, out)


def add_dense(values: Array, offsets: Array, dense: Array, *, out: Array | None = None) -> Array:
    """Each value plus its place in ``dense``, which is ``[segments, max_length, ...]``.

    Past ``max_length``, ``dense`` counts as 0. One that is expanded from ``[max_length, ...]``,
    such as embeddings of positions, is not copied.
    """
    return _compute(ADD, values, offsets, dense, out)


def multiply_dense(
    values: Array, offsets: Array, dense: Array, *, out: Array | None = None
) -> Array:
    """As ``add_dense``, but a product, which is 0 past ``max_length``."""
    return _compute(MULTIPLY, values, offsets, dense, out)


def dense_bmm(values: Array, offsets: Array, dense: Array, *, out: Array | None = None) -> Array:
    """Each segment of ``[total, m]`` times its matrix in ``[segments, m, n]``: ``[total, n]``."""
    return _compute(DENSE_BMM, values, offsets, dense, out)


def jagged_bmm(values: Array, offsets: Array, other: Array, *, out: Array | None = None) -> Array:
    """Each segment of ``[total, m]``, transposed, times that of ``other``, ``[total, n]``.

    The result is ``[segments, m, n]``.
    """
    return _compute(JAGGED_BMM, values, offsets, other, out)


def attention(
    q: Array,
    k: Array,
    v: Array,
    offsets: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """``softmax(scale * q @ k.T) @ v`` within each segment, of ``[total, heads, size]`` arrays.

    One head may be ``[total, size]``, and ``v`` may have another size. ``scale`` is by default
    ``1 / sqrt(size)``. With ``causal`` a position sees only itself and those before it.
    """
    if out is None and torch_must_see(q, k, v):
        return on_torch().attention(q, k, v, offsets, causal, scale)
    return _native.jagged_attention(q, k, v, offsets, causal, scale, out=out)
