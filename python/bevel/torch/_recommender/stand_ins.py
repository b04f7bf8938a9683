"""Batches and collections' results that are made of a network's inputs.

They fetch an input only when the model asks for it. So a first run finds out which features count,
and a tower that shares its collection with another needs only its own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from bevel._locks import cached_property
from bevel.torch._recommender.tables import Lookup

T = TypeVar("T")


class Bags(NamedTuple):
    """Those of one key."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None


class Inputs(Protocol):
    has_weights: bool

    def pooled(self, lookups: Sequence[Lookup]) -> Tensor:
        """Side by side."""

    def rows(self, lookup: Lookup) -> Tensor: ...

    def of_key(self, field: str, key: str) -> Tensor:
        """One of the fields of ``Bags``."""

    def samples(self) -> int: ...


class LazyDict(Mapping[str, T]):
    def __init__(self, keys: Iterable[str], fetch: Callable[[str], T]) -> None:
        self._keys, self._fetch = dict.fromkeys(keys), cache(fetch)

    def __getitem__(self, key: str) -> T:
        if key not in self._keys:
            raise KeyError(key)
        return self._fetch(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@dataclass(frozen=True)
class Feature:
    """A key of the request, as a batch holds it."""

    inputs: Inputs
    key: str
    computed_weights: Callable[[], Tensor] | None = None
    """In place of the request's."""

    @property
    def values(self) -> Tensor:
        return self.inputs.of_key("ids", self.key)

    @property
    def lengths(self) -> Tensor:
        return self.inputs.of_key("lengths", self.key)

    @property
    def weights(self) -> Tensor | None:
        if self.computed_weights:
            return self.computed_weights()
        return self.inputs.of_key("weights", self.key) if self.inputs.has_weights else None

    def __iter__(self) -> Iterator[Tensor | None]:
        """As Bevel's ``Jagged``."""
        return iter((self.values, self.lengths, self.weights))


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


class Batch:
    """What TorchRec's batch and Bevel's have in common."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self.features = dict(features)

    def permute(self, order: Iterable[int | str], *_: Any, **__: Any) -> Self:
        names = list(self.features)
        chosen = (each if isinstance(each, str) else names[each] for each in order)
        return type(self)({name: self.features[name] for name in chosen})

    def split(self, sizes: Sequence[int]) -> list[Self]:
        ends = zip(sizes, accumulate(sizes), strict=True)
        return [self.permute(range(end - size, end)) for size, end in ends]

    def with_weights(self, compute: Mapping[str, Callable[[], Tensor]]) -> Self:
        features = self.features.items()
        return type(self)({k: replace(f, computed_weights=compute[k]) for k, f in features})

    def _joined(self, field: str) -> Any:
        parts = [getattr(feature, field) for feature in self.features.values()]
        return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts)

    def _samples(self) -> int:
        return next(iter(self.features.values())).inputs.samples()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a batch's {name!r} cannot be exported")


class OwnBatch(Batch):
    """A ``KeyedJagged``."""

    inverse_indices, variable_stride = None, False
    keys = property(lambda self: list(self.features))
    stride = property(Batch._samples)
    values = property(lambda self: self._joined("values"))
    lengths = property(lambda self: self._joined("lengths"))
    weights = property(lambda self: self._joined("weights"))
    offsets = property(lambda self: offsets_of(self.lengths))

    def __getitem__(self, key: str) -> Feature:
        return self.features[key]

    def __contains__(self, key: object) -> bool:
        return key in self.features


class TorchRecBatch(Batch):
    """A ``KeyedJaggedTensor``."""

    stride = Batch._samples

    def __getitem__(self, key: str) -> Any:
        feature = self.features[key]
        return jagged_tensor(feature, lambda: feature.values, lambda: feature.weights, True)

    def to_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {key: self[key] for key in self.features}

    def keys(self) -> list[str]:
        return list(self.features)

    def values(self) -> Any:
        return self._joined("values")

    def lengths(self) -> Any:
        return self._joined("lengths")

    def weights(self) -> Any:
        return self._joined("weights")

    def offsets(self) -> Tensor:
        return offsets_of(self.lengths())

    weights_or_none, lengths_or_none, offsets_or_none = weights, lengths, offsets

    def device(self) -> torch.device:
        return torch.device("cpu")

    def to(self, *_: Any, **__: Any) -> Self:
        return self


@cache
def _lazy(kind: type, *fields: str) -> Any:
    """A subclass that computes those fields when they are first read, by its ``fetchers``."""

    def field(name: str) -> Any:
        return cached_property(lambda self: self.fetchers[name]())

    return type(kind)(kind.__name__, (kind,), {name: field(name) for name in fields})


def jagged_tensor(
    feature: Feature, values: Callable[[], Tensor], weights: Callable[[], Any], is_key: bool = False
) -> Any:
    """TorchRec's ``JaggedTensor``. With ``is_key`` it is the feature itself, and not its rows."""
    from torchrec import JaggedTensor

    made = object.__new__(_lazy(JaggedTensor, "_values", "_weights", "_lengths"))
    made.fetchers = {"_values": values, "_weights": weights, "_lengths": lambda: feature.lengths}
    made._offsets, made.feature = None, feature if is_key else None
    return made


def keyed_tensor(widths: Mapping[str, int], fetch: Callable[[Sequence[str]], Tensor]) -> Any:
    """TorchRec's ``KeyedTensor``, whose features ``fetch`` gives side by side."""
    from torchrec import KeyedTensor

    class Pooled(_lazy(KeyedTensor, "_values")):  # type: ignore[misc]
        def __getitem__(self, key: str) -> Tensor:
            return self.to_dict()[key]

        def to_dict(self) -> Mapping[str, Tensor]:
            return LazyDict(widths, lambda key: fetch([key]))

    made = Pooled(list(widths), list(widths.values()), None)
    del made._values
    made.fetchers = {"_values": lambda: fetch(list(widths))}
    return made
