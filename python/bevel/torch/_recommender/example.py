"""The example of an export, as a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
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

    def select(self, samples: Tensor) -> "Request":
        bags = {
            key: Bags(*index_select(ids, lengths, samples, weights))
            for key, (ids, lengths, weights) in self.bags.items()
        }
        return Request(None if self.dense is None else self.dense[samples], bags)


class Example:
    """The arguments of a model: a batch, and perhaps dense features."""

    def __init__(self, given: Any, signature_fits: Callable[..., bool]) -> None:
        if not isinstance(given, Mapping | tuple | list):
            given = (given,)
        self._arguments = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
        values = self._arguments.values()
        batches = [x for x in values if _is_batch(x)]
        tensors = [x for x in values if hasattr(x, "shape")]
        if len(batches) != 1 or len(tensors) > 1:
            kinds = ", ".join(type(x).__name__ for x in values)
            raise TypeError(f"example is ({kinds}), expected (dense, batch) or (None, batch)")
        self.batch, dense = batches[0], tensors[0] if tensors else None
        if dense is not None and not (
            isinstance(dense, Tensor) and dense.ndim == 2 and dense.dtype == torch.float32
        ):
            raise TypeError(
                f"the example's dense features are a {type(dense).__name__} of {dense.dtype} and "
                f"shape {list(dense.shape)}, expected a float32 Tensor [samples, features]"
            )
        self.dense = dense
        self.request = Request.of(None if dense is None else dense.detach(), self.batch)
        if not self.call(signature_fits, dense, self.batch):  # it may take only the batch
            self._arguments = {
                name: x for name, x in self._arguments.items() if x is not None and x is not dense
            }

    def call(self, function: Callable[..., Any], dense: Tensor | None, batch: Any) -> Any:
        """With these in place of the example's own."""
        arguments = {
            name: batch if x is self.batch else dense if x is self.dense else x
            for name, x in self._arguments.items()
        }
        keywords = {name: x for name, x in arguments.items() if isinstance(name, str)}
        return function(**keywords) if keywords else function(*arguments.values())
