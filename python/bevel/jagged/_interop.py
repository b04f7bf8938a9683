"""KeyedJagged's arguments from Python lists, Arrow and TorchRec."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bevel._arrays import Array, as_numpy, numpy_dtype

_Flatten = Callable[[str, Any], tuple[Array, Array]]
"""From a key and its column to the values and the lengths."""


_UNTYPED = np.zeros(0)  # the values of a column of Arrow's null type


def _parts(
    features: Mapping[str, Any],
    flatten: _Flatten,
    weights: Mapping[str, Any] | None,
    flatten_weights: _Flatten,
) -> dict[str, Any]:
    columns = {key: flatten(key, column) for key, column in features.items()}
    strides = [len(lengths) for _, lengths in columns.values()]
    parts = {
        "keys": list(columns),
        "values": _join({key: values for key, (values, _) in columns.items()}),
        "lengths": _join({key: lengths for key, (_, lengths) in columns.items()}),
        "stride_per_key": strides if len(set(strides)) > 1 else None,
    }
    if weights is not None:
        if weights.keys() != features.keys():
            raise ValueError(f"weights has the keys {list(weights)}, expected {list(features)}")
        flat = {key: flatten_weights(key, weights[key]) for key in features}
        for key, (_, lengths) in flat.items():
            if not np.array_equal(lengths, columns[key][1]):
                raise ValueError(f"the weights of {key!r} do not have the lengths of its values")
        parts["weights"] = _join({key: values for key, (values, _) in flat.items()})
    return parts


def _join(arrays: Mapping[str, Array]) -> Array:
    """In a type that holds them all exactly, which NumPy's choice for int64 and floats does not."""
    filled = {key: array for key, array in arrays.items() if array is not _UNTYPED}
    if not filled:
        return np.zeros(0, np.int64)
    dtype = np.result_type(*filled.values())
    for key, array in filled.items():
        if array.dtype.kind in "iu" and dtype.kind not in "iu":
            raise TypeError(f"{key!r} holds {array.dtype}, which cannot join the other keys' types")
    return (
        next(iter(filled.values())) if len(filled) == 1 else np.concatenate(list(filled.values()))
    )


def _list_flattener(dtype: str) -> _Flatten:
    def flatten(key: str, segments: Sequence[Sequence[Any]]) -> tuple[Array, Array]:
        try:
            lengths = np.array([len(segment) for segment in segments], np.int64)
            flat = [value for segment in segments for value in segment]
            for position, value in enumerate(flat):
                if value is None or isinstance(value, str | bytes):
                    raise TypeError(f"its value {position} is {value!r}")
            values = as_numpy(flat, "it", numpy_dtype(dtype))
            if values.ndim > 1 or (values.dtype.kind in "iub" and values.tolist() != flat):
                raise ValueError(f"{dtype} cannot hold them all")
        except (TypeError, ValueError, OverflowError) as error:
            raise type(error)(f"{key!r} is not a list of lists of {dtype}: {error}") from None
        return values, lengths

    return flatten


def parts_of_lists(
    features: Mapping[str, Any], weights: Mapping[str, Any] | None, dtype: str
) -> dict[str, Any]:
    return _parts(features, _list_flattener(dtype), weights, _list_flattener("float32"))


def _flatten_arrow(key: str, column: Any) -> tuple[Array, Array]:
    arrow, compute = importlib.import_module("pyarrow"), importlib.import_module("pyarrow.compute")
    kind = getattr(column, "type", type(column).__name__)
    inner = getattr(kind, "value_type", None)
    holds_numbers = inner is not None and (
        arrow.types.is_integer(inner)
        or arrow.types.is_floating(inner)
        or arrow.types.is_null(inner)
    )
    if not holds_numbers or arrow.types.is_dictionary(kind):
        raise TypeError(f"{key!r} has type {kind}, expected an Arrow list of numbers")
    values = compute.list_flatten(column)
    if values.null_count:
        position = compute.index(compute.is_null(values), True).as_py()
        raise ValueError(f"{key!r} has a null at position {position} of its values")
    lengths = np.asarray(compute.list_value_length(column).fill_null(0))
    return _UNTYPED if arrow.types.is_null(inner) else np.asarray(values), lengths


def _arrow_columns(table: Any) -> Mapping[str, Any]:
    if isinstance(table, Mapping):
        return table
    if not hasattr(table, "column_names"):
        raise TypeError(
            f"got a {type(table).__name__}, expected an Arrow table or a dict of arrays"
        )
    if len(set(table.column_names)) < len(table.column_names):
        raise ValueError(f"the table's column names repeat: {table.column_names}")
    return dict(zip(table.column_names, table.columns, strict=True))


def parts_of_arrow(features: Any, weights: Any) -> dict[str, Any]:
    weights = None if weights is None else _arrow_columns(weights)
    return _parts(_arrow_columns(features), _flatten_arrow, weights, _flatten_arrow)


def parts_of_torchrec(batch: Any) -> dict[str, Any]:
    lengths = batch.lengths_or_none()
    return {
        "keys": batch.keys(),
        "values": batch.values(),
        "lengths": lengths,
        "offsets": batch.offsets() if lengths is None else None,
        "weights": batch.weights_or_none(),
        "stride_per_key": batch.stride_per_key_per_rank()
        if batch.variable_stride_per_key() and batch.keys()
        else None,
        "inverse_indices": batch.inverse_indices_or_none(),
    }


def _tensor(array: Array | None) -> Any:
    torch = importlib.import_module("torch")
    if not isinstance(array, np.ndarray):
        return array
    if not (
        array.flags.writeable
        and array.flags.aligned
        and array.dtype.isnative
        and array.flags.c_contiguous
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_torchrec(batch: Any) -> Any:
    inverse = batch.inverse_indices
    return importlib.import_module("torchrec").KeyedJaggedTensor(
        keys=list(batch.keys),
        values=_tensor(batch.values),
        weights=_tensor(batch.weights),
        lengths=_tensor(batch.lengths),
        stride_per_key_per_rank=batch.stride_per_key_per_rank
        if batch.variable_stride or inverse is not None
        else None,
        length_per_key=list(batch.length_per_key),
        offset_per_key=list(batch.offset_per_key),
        inverse_indices=None if inverse is None else (list(batch.keys), _tensor(inverse)),
    )
