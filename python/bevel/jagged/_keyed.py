"""A batch of named jagged features."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from bevel import _native, gpu
from bevel._arrays import (
    Array,
    DType,
    as_ids,
    checked,
    concatenate,
    dtype_name,
    expect_plain,
    is_on_gpu,
    sliceable,
)
from bevel._formats import check_format
from bevel._locks import cached_property
from bevel.jagged import _interop
from bevel.jagged._operators import Jagged, index_select

_PICKLE_FORMAT = 1
_SHOWN = 6  # keys, segments and values in a repr


def _on_host(array: Any, name: str = "the batch") -> Any:
    expect_plain(array, name)
    return gpu.to_device(array, "cpu") if is_on_gpu(array) else array


def _take(matrix: Array, key: Any) -> Array:
    """By lists of indices, which a DeviceArray does not take."""
    if isinstance(matrix, gpu.DeviceArray):
        return gpu.to_device(matrix.to_host()[key], matrix.device)
    return matrix[key]


def _read_strides(given: Any) -> tuple[list[int], list[list[int]] | None]:
    """The stride of each key, and its parts by rank if those were given."""
    if type(given) is list and given and type(given[0]) is int:
        return given.copy(), None  # the extension checks each entry as it reads it
    given = _on_host(given, "stride_per_key")
    strides = given.tolist() if hasattr(given, "tolist") else list(given)
    if not strides or not hasattr(strides[0], "__len__"):
        return strides, None
    per_rank = [list(map(operator.index, parts)) for parts in strides]
    for key, parts in enumerate(per_rank):
        if len(parts) != len(per_rank[0]) or min(parts, default=0) < 0:
            raise ValueError(f"stride_per_key[{key}] is {parts}, not {len(per_rank[0])} counts")
    return list(map(sum, per_rank)), per_rank


class KeyedJagged:
    """The segments of several keys, key after key, as in TorchRec's ``KeyedJaggedTensor``.

    Give ``lengths`` or ``offsets``. Every key has the same number of segments, one for each sample,
    unless ``stride_per_key`` gives a count for each key, or its counts by rank. Then row ``k``
    of ``inverse_indices`` may say which of key ``k``'s segments each sample takes. The arrays are
    checked, not copied: do not change the lengths afterwards.
    """

    def __init__(
        self,
        keys: Sequence[str],
        values: Array,
        lengths: Array | None = None,
        weights: Array | None = None,
        stride_per_key: Any = None,
        inverse_indices: Any = None,
        *,
        offsets: Array | None = None,
    ) -> None:
        if isinstance(keys, str):
            raise TypeError(f"keys is the string {keys!r}, expected a list of names")
        if (lengths is None) == (offsets is None):
            raise TypeError("give either lengths or offsets")
        if offsets is not None:
            self.offsets = offsets = as_ids(offsets, "offsets")
            lengths = _native.offsets_to_lengths(offsets)
            if (first := int(_on_host(offsets[0]))) != 0:
                raise ValueError(f"offsets[0] is {first}, expected 0")
        self.keys = list(keys)
        self.values = as_ids(values, "values")
        self.lengths = as_ids(lengths, "lengths")
        if self.lengths.ndim == 2 and self.lengths.shape[0] == len(self.keys):
            self.lengths = checked(self.lengths, "lengths").reshape(-1)
        self.weights = None if weights is None else sliceable(weights, "weights")
        self._strides: list[int] | None
        self._ranks: list[list[int]] | None
        self._strides, self._ranks = (
            (None, None) if stride_per_key is None else _read_strides(stride_per_key)
        )
        self.length_per_key = _native.length_per_key(
            (self.values, self.lengths, self.weights),
            len(self.keys),
            self._strides is not None,
            tuple(self._strides) if self._strides else (),
        )
        self.inverse_indices = (
            None if inverse_indices is None else self._read_inverse(inverse_indices)
        )

    def _read_inverse(self, given: Any) -> Array:
        """A matrix in the order of the keys, also from TorchRec's pair of names and matrix."""
        names = None
        if (
            isinstance(given, tuple)
            and len(given) == 2
            and all(isinstance(n, str) for n in given[0])
        ):
            names, given = list(given[0]), given[1]
        matrix = checked(given, "inverse_indices")
        rows = len(self.keys if names is None else names)
        if matrix.ndim != 2 or matrix.shape[0] != rows:
            raise ValueError(
                f"inverse_indices has shape {list(matrix.shape)}, expected [{rows}, samples]"
            )
        if names is not None and names != self.keys:
            row_of = {name: row for row, name in enumerate(names)}
            if missing := [key for key in self.keys if key not in row_of]:
                raise ValueError(f"inverse_indices has no row for {missing}")
            matrix = _take(matrix, [row_of[key] for key in self.keys])
        if is_on_gpu(matrix):  # where a lookup checks it
            return matrix
        indices = np.asarray(matrix)
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"inverse_indices has type {indices.dtype}, expected integers")
        strides = self.stride_per_key
        for key, sample in np.argwhere((indices < 0) | (indices >= np.reshape(strides, (-1, 1))))[
            :1
        ]:
            raise IndexError(
                f"inverse_indices[{key}][{sample}] is {indices[key, sample]}, "
                f"but {self.keys[key]!r} has {strides[key]} segments"
            )
        return matrix

    @classmethod
    def from_lists(
        cls,
        features: Mapping[str, Sequence[Sequence[Any]]],
        weights: Mapping[str, Sequence[Sequence[float]]] | None = None,
        dtype: DType = "int64",
    ) -> "KeyedJagged":
        """From ``{key: [[ids of sample 0], [ids of sample 1], ...]}``, and weights alike."""
        return cls(**_interop.parts_of_lists(features, weights, str(dtype_name(dtype))))

    @classmethod
    def from_arrow(cls, features: Any, weights: Any = None) -> "KeyedJagged":
        """From a table, record batch or dict of Arrow list arrays. A null list is an empty one."""
        return cls(**_interop.parts_of_arrow(features, weights))

    @classmethod
    def from_torchrec(cls, batch: Any) -> "KeyedJagged":
        """From a ``KeyedJaggedTensor``, sharing its memory."""
        return cls(**_interop.parts_of_torchrec(batch))

    def to_torchrec(self) -> Any:
        """A ``KeyedJaggedTensor`` that shares this memory, unless torch cannot, as if read-only."""
        return _interop.to_torchrec(self)

    @cached_property
    def offsets(self) -> Array:
        """Where each segment starts in ``values``, and then the end."""
        wide = self.values.shape[0] >= 2**31
        return _native.lengths_to_offsets(self.lengths, "int64" if wide else None)

    @cached_property
    def offset_per_key(self) -> list[int]:
        """Where each key starts in ``values``, and then the end."""
        return list(accumulate(self.length_per_key, initial=0))

    @property
    def variable_stride(self) -> bool:
        """Whether ``stride_per_key`` was given."""
        return self._strides is not None

    @property
    def stride_per_key(self) -> list[int]:
        """How many segments each key has."""
        if self._strides is not None:
            return list(map(int, self._strides))
        return [self.lengths.shape[0] // len(self.keys) for _ in self.keys]

    @property
    def stride_per_key_per_rank(self) -> list[list[int]]:
        """Each key's counts of segments by rank, or a list of its one count."""
        return [
            list(parts) for parts in self._ranks or ([stride] for stride in self.stride_per_key)
        ]

    @cached_property
    def stride(self) -> int:
        """The number of samples: the width of ``inverse_indices``, or else the largest stride."""
        if self.inverse_indices is not None:
            return int(self.inverse_indices.shape[1])
        return max(self.stride_per_key, default=0)

    @cached_property
    def _first_segments(self) -> list[int]:
        return list(accumulate(self.stride_per_key, initial=0))

    @cached_property
    def _positions(self) -> dict[str, int]:
        """-1 for a name that several keys have."""
        positions: dict[str, int] = {}
        for position, key in enumerate(self.keys):
            positions[key] = -1 if key in positions else position
        return positions

    def _position(self, key: str) -> int:
        if self._positions[key] < 0:
            raise ValueError(f"several keys are called {key!r}: choose one by its position")
        return self._positions[key]

    def _slice(self, first: int, end: int) -> Jagged:
        span = slice(self.offset_per_key[first], self.offset_per_key[end])
        lengths = self.lengths[self._first_segments[first] : self._first_segments[end]]
        return Jagged(
            self.values[span], lengths, None if self.weights is None else self.weights[span]
        )

    def __getitem__(self, key: str) -> Jagged:
        """Views of one key's values, lengths and weights."""
        position = self._position(key)
        return self._slice(position, position + 1)

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def _with_keys(self, positions: Sequence[int], parts: Jagged) -> "KeyedJagged":
        strides = self._ranks or self._strides
        return KeyedJagged(
            [self.keys[p] for p in positions],
            *parts,
            None if strides is None else [strides[p] for p in positions],
            None if self.inverse_indices is None else _take(self.inverse_indices, list(positions)),
        )

    def _lengths_by_key(self) -> Array:
        return self.lengths.reshape(len(self.keys), self.lengths.shape[0] // max(len(self.keys), 1))

    def permute(self, order: Sequence[int | str] | Array) -> "KeyedJagged":
        """The keys at these positions, or of these names. They may repeat and leave some out."""
        order = _on_host(order, "order")
        entries = order.tolist() if hasattr(order, "tolist") else order
        if isinstance(order, str) or any(isinstance(entry, bool) for entry in entries):
            raise TypeError("order is a string or a mask, expected a list of names or positions")
        positions = [
            self._position(e) if isinstance(e, str) else operator.index(e) for e in entries
        ]
        lengths = self.lengths if self.variable_stride else self._lengths_by_key()
        parts = index_select(
            self.values, lengths, positions, self.weights, stride_per_key=self._strides
        )
        return self._with_keys(positions, parts)

    def split(self, sizes: Sequence[int]) -> list["KeyedJagged"]:
        """Views of consecutive groups of keys."""
        if min(sizes, default=0) < 0 or sum(sizes) != len(self.keys):
            raise ValueError(
                f"sizes is {list(sizes)}, expected counts that add up to {len(self.keys)} keys"
            )
        bounds = pairwise(accumulate(map(operator.index, sizes), initial=0))
        return [
            self._with_keys(range(first, end), self._slice(first, end)) for first, end in bounds
        ]

    def select(self, samples: Array) -> "KeyedJagged":
        """The same samples from every key. With inverse indices, only those are selected from."""
        samples = checked(as_ids(samples, "samples"), "samples")
        if self.inverse_indices is not None:
            chosen = np.asarray(_on_host(samples))
            if chosen.ndim != 1 or chosen.dtype.kind not in "iu":
                raise TypeError(
                    f"samples has type {chosen.dtype} and shape {list(chosen.shape)}, "
                    "expected a list of integers"
                )
            for at in np.flatnonzero((chosen < 0) | (chosen >= self.stride))[:1]:
                raise IndexError(
                    f"indices[{at}] is {chosen[at]}, but there are {self.stride} to choose from"
                )
            parts = self.values, self.lengths, self.weights, self._ranks or self._strides
            return KeyedJagged(
                self.keys, *parts, _take(self.inverse_indices, np.s_[:, chosen.tolist()])
            )
        if len(set(self.stride_per_key)) > 1:
            raise ValueError(
                "the keys have different strides, and no inverse_indices to define a sample"
            )
        return KeyedJagged(
            self.keys,
            *index_select(self.values, self._lengths_by_key(), samples, self.weights, axis=1),
        )

    @staticmethod
    def concat(batches: Sequence["KeyedJagged"]) -> "KeyedJagged":
        """The keys of all the batches, in order."""
        if not batches:
            raise ValueError("there are no batches to concatenate")
        batches = [batch for batch in batches if batch.keys] or batches[:1]
        first = batches[0]
        traits = first._traits()
        for other in batches:
            for what, ours, theirs in zip(_TRAITS, traits, other._traits(), strict=True):
                if ours != theirs:
                    raise ValueError(
                        f"{what} is {ours} for {first.keys[0]!r} and {theirs} for {other.keys[0]!r}"
                    )

        def joined(name: str) -> Array:
            arrays = [getattr(batch, name) for batch in batches]
            return None if arrays[0] is None else concatenate(arrays)

        strides = [parts for batch in batches for parts in batch.stride_per_key_per_rank]
        return KeyedJagged(
            [key for batch in batches for key in batch.keys],
            joined("values"),
            joined("lengths"),
            joined("weights"),
            strides if first.variable_stride else None,
            joined("inverse_indices"),
        )

    def _traits(self) -> tuple[Any, ...]:
        """What batches must share to be joined, as _TRAITS names it."""
        has_samples = self.inverse_indices is not None or not self.variable_stride
        return (
            f"{self.values.dtype}{list(self.values.shape[1:])}",
            type(self.lengths).__name__,
            len(self._ranks[0]) if self._ranks else 1,
            None if self.weights is None else str(self.weights.dtype),
            self.variable_stride,
            self.inverse_indices is not None,
            self.stride if has_samples else None,
        )

    def __repr__(self) -> str:
        def listed(items: list[str], total: int) -> str:
            return "[" + ", ".join(items + ["..."] * (total > len(items))) + "]"

        lines = []
        for position, key in enumerate(self.keys[:_SHOWN]):
            values, lengths, _ = self._slice(position, position + 1)
            segments = [
                listed(
                    [repr(v) for v in _on_host(values[start : min(end, start + _SHOWN)]).tolist()],
                    end - start,
                )
                for start, end in pairwise(
                    accumulate(_on_host(lengths[:_SHOWN]).tolist(), initial=0)
                )
            ]
            lines.append(f"    {key!r}: {listed(segments, lengths.shape[0])},\n")
        if len(self.keys) > _SHOWN:
            lines.append(f"    ... {len(self.keys) - _SHOWN} more keys\n")
        notes = [f"stride={self.stride}", f"dtype={dtype_name(self.values.dtype)}"]
        notes += ["weighted"] * (self.weights is not None) + [
            "variable stride"
        ] * self.variable_stride
        return "KeyedJagged({\n" + "".join(lines) + "}, " + ", ".join(notes) + ")"

    def __getstate__(self) -> tuple[Any, ...]:
        strides = self._ranks or self._strides
        return (
            _PICKLE_FORMAT,
            self.keys,
            self.values,
            self.lengths,
            self.weights,
            strides,
            self.inverse_indices,
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "KeyedJagged")
        KeyedJagged.__init__(self, *state[1:])


_TRAITS = (
    "the type of values",
    "the kind of lengths",
    "the number of ranks",
    "the type of weights",
    "variable_stride",
    "having inverse_indices",
    "stride",
)
