"""The example of an export, as a request."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from bevel._arrays import as_numpy
from bevel.jagged import KeyedJagged, index_select
from bevel.torch._recommender.stand_ins import Bags


def _is_batch(given: Any) -> bool:
    return isinstance(given, KeyedJagged) or hasattr(given, "stride_per_key_per_rank")


def _tensor(array: Any, dtype: torch.dtype) -> Tensor:
    array = array.detach() if isinstance(array, Tensor) else array
    return torch.tensor(as_numpy(array, "the example"), dtype=dtype)


@dataclass
class Request:
    """Each of its keys has a bag for each sample."""

    dense: Tensor | None
    bags: dict[str, Bags]

    @classmethod
    def of(cls, dense: Tensor | None, batch: Any) -> "Request":
        batch = batch if isinstance(batch, KeyedJagged) else KeyedJagged.from_torchrec(batch)
        samples = batch.stride if dense is None else len(dense)
        bags = {}
        for position, key in enumerate(batch.keys):
            ids, lengths, weights = batch[key]
            if batch.inverse_indices is not None:
                chosen = batch.inverse_indices[position]
                ids, lengths, weights = index_select(ids, lengths, chosen, weights)
            if len(lengths) == samples:
                weights = None if weights is None else _tensor(weights, torch.float32)
                bags[key] = Bags(_tensor(ids, torch.int64), _tensor(lengths, torch.int64), weights)
        if not bags or samples == 0:
            raise ValueError(f"the example has {samples} samples, and no key with a bag for each")
        return cls(dense, bags)

    @property
    def samples(self) -> int:
        return len(next(iter(self.bags.values())).lengths)

    def few(self) -> "Request":
        """For tracing, which a loop over many samples would stall. It has ids of each key that has
        any, and every sample twice, since torch.export fixes a size of 0 or 1."""
        firsts = [bags.lengths.nonzero()[:1, 0] for bags in self.bags.values()]
        chosen = {*range(min(self.samples, 5)), *torch.cat(firsts).tolist()}
        return self.select(torch.tensor(2 * sorted(chosen)))

    def select(self, samples: Tensor) -> "Request":
        bags = {
            key: Bags(*index_select(ids, lengths, samples, weights))
            for key, (ids, lengths, weights) in self.bags.items()
        }
        return Request(None if self.dense is None else self.dense[samples], bags)


def _fields(given: Any) -> dict[Any, Any] | None:
    """Those of a container, such as TorchRec's ``Batch``."""
    if isinstance(given, Mapping):
        return dict(given)
    if isinstance(given, tuple | list):
        return dict(enumerate(given))
    return vars(given) if is_dataclass(given) and not _is_batch(given) else None


def _leaves(given: Any) -> list[Any]:
    fields = _fields(given)
    return [given] if fields is None else [x for each in fields.values() for x in _leaves(each)]


def _mapped(function: Callable[[Any], Any], given: Any) -> Any:
    if (fields := _fields(given)) is None:
        return function(given)
    fields = {name: _mapped(function, x) for name, x in fields.items()}
    if isinstance(given, Mapping):
        return fields
    if isinstance(given, tuple | list):
        return getattr(given, "_make", type(given))(fields.values())
    made = copy.copy(given)
    vars(made).update(fields)
    return made


def _dense_among(arguments: list[Any]) -> Tensor | None:
    """A container may also hold labels, which are not a matrix or come later."""
    arrays = [x for x in arguments if hasattr(x, "shape")]
    held = [
        x
        for x in _leaves(arguments)
        if isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()
    ]
    dense = next(iter(arrays + held), None)
    if dense is None or (
        isinstance(dense, Tensor) and dense.ndim == 2 and dense.dtype == torch.float32
    ):
        return dense
    raise TypeError(
        f"the example's dense features are a {type(dense).__name__} of {dense.dtype} and "
        f"shape {list(dense.shape)}, expected a float32 Tensor [samples, features]"
    )


class _Absent:
    """For a tensor that a request lacks, whose values in the example must not become constants."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise ValueError("the model reads a tensor of the example beside its dense features")

    __getitem__ = __getattr__ = __torch_function__


class Example:
    """The arguments of a model: a batch, and perhaps dense features, bare or in a container."""

    def __init__(self, given: Any, signature_fits: Callable[..., bool]) -> None:
        if not isinstance(given, Mapping | tuple | list):
            given = (given,)
        self._arguments = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
        values = list(self._arguments.values())
        batches = [x for x in _leaves(values) if _is_batch(x)]
        if len(batches) != 1 or sum(hasattr(x, "shape") for x in values) > 1:
            kinds = ", ".join(type(x).__name__ for x in values)
            raise TypeError(
                f"example is ({kinds}), expected (dense, batch) or (None, batch): a request has "
                "one matrix of dense features, and one batch with all the keys"
            )
        self.batch, self.dense = batches[0], (dense := _dense_among(values))
        self.request = Request.of(None if dense is None else dense.detach(), self.batch)
        alone = {k: x for k, x in self._arguments.items() if x is not None and x is not dense}
        forms = self._arguments, alone, {0: dense, 1: self.batch}, {0: self.batch}
        for form in forms:
            self._arguments = form
            if self.call(signature_fits, dense, self.batch):
                return
        raise TypeError("example does not fit the arguments of the model's forward")

    def call(self, function: Callable[..., Any], dense: Tensor | None, batch: Any) -> Any:
        """With these in place of the example's own."""

        def swapped(x: Any) -> Any:
            if x is self.batch or x is self.dense:
                return batch if x is self.batch else dense
            return _Absent() if isinstance(x, Tensor) else x

        arguments = _mapped(swapped, self._arguments)
        keywords = {name: x for name, x in arguments.items() if isinstance(name, str)}
        return function(**keywords) if keywords else function(*arguments.values())
