"""int8 layers, spelled in standard ONNX operators.

src/network/passes/rotated_layers.c recognises ``rotated_product`` node for node.
"""

import numpy as np
from numpy.typing import NDArray

from bevel import _native
from bevel.torch._onnx_writer import FLOAT, INT32, UINT8, TypedWriter, Value, Writer, ints

_GROUP = 32
_MOST_NORM = 202  # of the steps in each half of a group, as src/gemm/bounded.h cuts it
_MIDDLE = np.array(128, np.uint8)


def _float(x: float) -> NDArray[np.float32]:
    return np.array(x, np.float32)


def _depth(features: int) -> int:
    return -(-features // _GROUP) * _GROUP


def _rotation(depth: int, step: int) -> NDArray[np.float32]:
    """Every so many rows and columns of the rotation."""
    units = (np.arange(0, depth, step)[:, None] == np.arange(depth)).astype(np.int8)
    terms = np.repeat(np.array([[1], [0], [0]], np.float32), depth, 1)
    rows = _native.unrotate_weights(units, np.ones(len(units), np.float32), terms)
    return np.ascontiguousarray(rows[:, ::step])


def _rotate(op: Writer, z: Value, rank: int, depth: int) -> Value:
    """To ``[..., groups, 32]``. The rotation is the Kronecker product of two small matrices."""
    groups = op("Reshape", z, ints(*[0] * (rank - 1), -1, _GROUP))
    return op("MatMul", _rotation(depth, _GROUP), op("MatMul", groups, _rotation(_GROUP, 1)))


def _join_groups(op: Writer, groups: Value, rank: int) -> Value:
    return op("Reshape", groups, ints(*[0] * (rank - 1), -1))


def _transposed(op: Writer, codes: Value) -> Value:
    """Identity keeps TorchScript's exporter from folding it, and storing a tied table twice."""
    return op("Transpose", op("Identity", codes), perm=[1, 0])


def _unsigned(op: Writer, codes: Value) -> Value:
    """With a zero point of 128. Without VNNI, runtimes sum pairs of uint8 by int8 in 16 bits."""
    return op("BitwiseXor", op("Cast", codes, to=UINT8), _MIDDLE)


def may_saturate(codes: NDArray[np.int8]) -> bool:
    """Whether such a sum could, for rotated codes."""
    return bool((abs(codes[:, ::2].astype(np.int16) + codes[:, 1::2]) > 128).any())


def _split_terms(op: Writer, terms: Value) -> list[Value]:
    return [op("Gather", terms, np.array(i, np.int64)) for i in range(3)]


def _largest(op: Writer, groups: Value) -> Value:
    return op("ReduceMax", groups, ints(-2, -1), keepdims=0)


def rotated_product(
    op: Writer,
    x: Value,
    rank: int,
    features: int,
    codes: Value,
    scale: Value,
    terms: Value,
    saturates: bool,
) -> Value:
    """``saturates`` is what ``may_saturate`` says of the codes. Only others bound their rows."""
    depth, (factors, shifts, means) = _depth(features), _split_terms(op, terms)
    z = op("Add", op("Mul", x, factors), shifts)
    if depth > features:
        z = op("Pad", z, ints(*[0] * (2 * rank - 1), depth - features))
    z = _rotate(op, z, rank, depth)
    least_steps = [op("Mul", _largest(op, op("Abs", z)), _float(1 / 127))]
    if not saturates:
        halves = (np.arange(_GROUP)[:, None] // 2 % 2 == np.arange(2)).astype(np.float32)
        square = _largest(op, op("MatMul", op("Mul", z, z), halves))
        least_steps.append(op("Mul", op("Sqrt", square), _float(1 / _MOST_NORM)))
    step = op("Unsqueeze", op("Max", *least_steps, _float(2.0**-120)), ints(-1))
    steps = op("Round", op("Mul", _join_groups(op, z, rank), op("Reciprocal", step)))
    rounded = op("Cast", op("Add", steps, _float(128)), to=UINT8)
    if saturates:
        sums = op("MatMulInteger", rounded, _transposed(op, _unsigned(op, codes)), _MIDDLE, _MIDDLE)
    else:
        sums = op("MatMulInteger", rounded, _transposed(op, codes), _MIDDLE)
    y = op("Mul", op("Mul", op("Cast", sums, to=FLOAT), scale), step)
    return op("Add", y, op("ReduceSum", op("Mul", x, means), ints(-1)))


def rotated_rows(
    op: Writer, ids: Value, rank: int, features: int, codes: Value, scale: Value, terms: Value
) -> Value:
    """``rank`` is that of the result."""
    depth, (factors, _, means) = _depth(features), _split_terms(op, terms)
    rows = _join_groups(op, _rotate(op, _scaled_rows(op, ids, codes, scale), rank, depth), rank)
    if depth > features:
        rows = op("Slice", rows, ints(0), ints(features), ints(-1))
    return op("Add", op("Mul", rows, factors), means)


def _scaled_rows(op: Writer, ids: Value, codes: Value, scale: Value) -> Value:
    rows = op("Cast", op("Gather", codes, ids), to=FLOAT)
    return op("Mul", rows, op("Unsqueeze", op("Gather", scale, ids), ints(-1)))


def plain_product(op: Writer, x: Value, codes: Value, scale: Value) -> Value:
    """Each row has a zero point, which few runtimes take."""
    low, high = (op(f"Reduce{end}", x, ints(-1)) for end in ("Min", "Max"))
    low, high = op("Min", low, _float(0)), op("Max", high, _float(0))
    step = op("Max", op("Div", op("Sub", high, low), _float(255)), _float(2.0**-126))
    zero_point = op("Round", op("Div", op("Neg", low), step))
    steps = op("Add", op("Round", op("Mul", x, op("Reciprocal", step))), zero_point)
    rounded = op("Cast", op("Clip", steps, _float(0), _float(255)), to=UINT8)
    unsigned = _transposed(op, _unsigned(op, codes))
    sums = op("Cast", op("MatMulInteger", rounded, unsigned, _MIDDLE, _MIDDLE), to=FLOAT)
    totals = op("Cast", op("ReduceSum", op("Cast", codes, to=INT32), ints(1), keepdims=0), to=FLOAT)
    sums = op("Add", sums, op("Mul", op("Sub", _float(128), zero_point), totals))
    nan = op("ReduceSum", op("Sub", x, x), ints(-1))  # where a row is not finite, and otherwise 0
    return op("Mul", op("Mul", sums, scale), op("Add", step, nan))


# ---- The torch operators ----


def linear_dynamic(
    op: TypedWriter,
    x: Value,
    codes: Value,
    scale: Value,
    bias: Value,
    terms: Value = None,
    *,
    saturates: bool,
) -> Value:
    is_float = op.is_float32(x)
    single = x if is_float else op("Cast", x, to=FLOAT)
    if terms is None:
        y = plain_product(op, single, codes, scale)
    else:
        y = rotated_product(
            op, single, op.rank(x), op.size(terms, 1), codes, scale, terms, saturates
        )
    if bias is not None:
        y = op("Add", y, op("Cast", bias, to=FLOAT))
    return y if is_float else op("CastLike", y, x)


def int8_rows(op: TypedWriter, ids: Value, codes: Value, scale: Value, terms: Value) -> Value:
    if terms is None:
        return _scaled_rows(op, ids, codes, scale)
    return rotated_rows(op, ids, op.rank(ids) + 1, op.size(terms, 1), codes, scale, terms)
