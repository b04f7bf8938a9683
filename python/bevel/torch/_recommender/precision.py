"""Which tables and layers may be int8, as measured on the example."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bevel._arrays import DType
from bevel.embedding import Table, bag
from bevel.network import Network
from bevel.torch._recommender.example import Request
from bevel.torch._recommender.stand_ins import offsets_of
from bevel.torch._recommender.tables import Lookup, Source
from bevel.torch._recommender.tracing import Needs

_MOST_SAMPLES = 4096
_FEWEST_TO_CALIBRATE = 64
"""Fewer samples say too little of a column's scale."""
_PIECES, _MOST_CONVERSIONS = 16, 5
_MOST_TASKS = 8
"""A result with more columns is an embedding, and is measured whole."""
_ROWS_AT_ONCE = 1 << 16


def error_of(scores: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> float:
    """The norm of the difference over that of ``exact`` less its mean, for the worst result.

    Raw features give a few samples huge scores, which would hide the errors of the others. So the
    typical samples are also measured alone.
    """
    errors = [0.0]
    for name, whole in exact.items():
        width = 1 if whole.shape[1] <= _MOST_TASKS else whole.shape[1]
        pairs = zip(
            torch.split(scores[name].double(), width, 1),
            torch.split(whole.double(), width, 1),
            strict=True,
        )
        for ours, theirs in pairs:
            known = theirs.isfinite().all(1)
            ours, theirs = ours[known], theirs[known]
            if len(theirs) == 0:
                continue
            order = (theirs - theirs.median(0).values).norm(dim=1).argsort()
            for chosen in order, order[: len(order) - len(order) // 10]:
                x, y = ours[chosen], theirs[chosen]
                spread = (y - y.mean(0)).norm().clamp(min=0.01 * float(y.norm()) + 1e-30)
                errors.append(float(((x - y).norm() / spread).nan_to_num(np.inf, np.inf)))
    return max(errors)


def _rows_of_ids(source: Source, ids: Tensor) -> Tensor:
    """With -1 for one that is pruned."""
    count = len(source.rows)
    if source.id_map is None:
        rows, is_bad = ids, (ids < 0) | (ids >= count)
    else:
        raw_ids, places, unknown = source.id_map
        raw_ids, order = torch.as_tensor(raw_ids).sort()
        places = torch.cat([torch.as_tensor(places)[order], torch.tensor([-2])])
        at = torch.searchsorted(raw_ids, ids)
        is_known = torch.cat([raw_ids, ids[:1]])[at] == ids
        rows = torch.where(is_known & (at < len(raw_ids)), places[at], -2)
        rows = rows if unknown is None else torch.where(rows == -2, unknown, rows)
        is_bad = rows == -2
    if is_bad.any():
        raise IndexError(
            f"the example has the id {ids[is_bad][0]}, which table {source.name!r} lacks"
        )
    return rows


@dataclass
class _Excerpt:
    """The rows of a table that the example reads."""

    source: Source
    numbers: Tensor
    values: Tensor

    @classmethod
    def of(cls, source: Source, ids: Tensor) -> "_Excerpt":
        numbers = torch.unique(_rows_of_ids(source, ids))
        numbers = numbers[numbers >= 0]
        values = bag(source.rows, numbers, torch.arange(len(numbers)), dtype="float32")
        return cls(source, numbers, torch.as_tensor(values))

    def look_up(self, lookup: Lookup, request: Request, table: Table) -> Tensor:
        ids, lengths, weights = request.bags[lookup.key]
        rows = _rows_of_ids(self.source, ids)
        places = torch.where(rows < 0, -1, torch.searchsorted(self.numbers, rows))
        is_padding = self.numbers == (-1 if lookup.padding_idx is None else lookup.padding_idx)
        padding = int(is_padding.nonzero()) if is_padding.any() else None
        is_pooled = lookup.mode != "none"
        offsets = offsets_of(lengths) if is_pooled else torch.arange(len(ids) + 1)
        weights = None if lookup.weighted is False else weights
        mode = lookup.mode if is_pooled else "sum"
        found = bag(
            table, places, offsets, mode, weights, True, padding, pruned=True, dtype="float32"
        )
        return torch.as_tensor(found)


class Trial:
    """Runs a network on the example, with its tables in any types."""

    def __init__(self, needs: Needs, request: Request) -> None:
        self._needs, self.request = needs, request
        ids: dict[Source, list[Tensor]] = {}
        for each in needs.lookups:
            ids.setdefault(each.source, []).append(request.bags[each.key].ids)
        self._excerpts = {source: _Excerpt.of(source, torch.cat(x)) for source, x in ids.items()}
        self.sources = list(ids)

    def inputs(self, dtypes: Mapping[Source, DType], samples: Tensor | None) -> dict[str, Tensor]:
        """Tables without a type keep their values."""
        request = self.request if samples is None else self.request.select(samples)
        tables = {s: Table(x.values, dtypes.get(s, "float32")) for s, x in self._excerpts.items()}
        return self._needs.inputs(
            request, lambda x: self._excerpts[x.source].look_up(x, request, tables[x.source])
        )

    def scores(
        self, network: Network, dtypes: Mapping[Source, DType], samples: Tensor | None = None
    ) -> dict[str, Tensor]:
        return network.run(self.inputs(dtypes, samples))


def _holds(source: Source, dtype: str) -> bool:
    """Whether every row fits the type, and not only the example's."""
    with suppress(ValueError, OverflowError):
        for rows in torch.split(torch.as_tensor(source.rows), _ROWS_AT_ONCE):
            Table(rows, dtype, prefault=False)
        return True
    return False


class Chooser:
    """Keeps the error against ``exact``, the module's own scores, within ``max_error``."""

    def __init__(self, trial: Trial, exact: Mapping[str, Tensor], max_error: float) -> None:
        are_finite = torch.cat(list(exact.values()), 1).isfinite().all(1)
        self._samples = are_finite.nonzero()[:, 0]
        self._samples = self._samples[:: -(-len(self._samples) // _MOST_SAMPLES) or 1]
        self._exact = {name: x[self._samples] for name, x in exact.items()}
        self._trial, self._max_error = trial, max_error if len(self._samples) else 0

    def _error(self, network: Network, dtypes: Mapping[Source, DType]) -> float:
        return error_of(self._trial.scores(network, dtypes, self._samples), self._exact)

    def tables(self, network: Network, given: Mapping[Source, DType]) -> dict[Source, DType]:
        """Tables get half of the error. Those that cost most for their size go to float16, and
        then to float32. A narrow row would gain little from int8, whose scale takes 8 bytes."""
        free = [s for s in self._trial.sources if isinstance(s.rows, Tensor) and s not in given]
        dtypes: dict[Source, DType] = dict.fromkeys(free, "float32")
        if self._max_error == 0:
            return {**dtypes, **given}
        bound = self._max_error / 2
        halves = [s for s in free if _holds(s, "float16")]
        for dtype, candidates in ("float16", halves), ("int8", [s for s in halves if s.dim > 8]):
            candidates = list(candidates)
            if self._error(network, dtypes | dict.fromkeys(candidates, dtype)) > bound:
                alone = {s: self._error(network, {s: dtype}) for s in candidates}
                candidates = [s for s in candidates if alone[s] <= bound]
                candidates.sort(key=lambda s: alone[s] ** 2 / (1 + len(s.rows) * s.dim))
                while (
                    candidates
                    and self._error(network, dtypes | dict.fromkeys(candidates, dtype)) > bound
                ):
                    candidates.pop()
            dtypes |= dict.fromkeys(candidates, dtype)
        return {**dtypes, **given}

    def _calibrated(
        self, network: Network, dtypes: Mapping[Source, DType], bound: float
    ) -> Network:
        """Conversion has a measure of its own, so its limit is lowered until this one holds."""
        pieces = [self._trial.inputs(dtypes, x) for x in self._samples.chunk(_PIECES)]
        limit = self._max_error
        for _ in range(_MOST_CONVERSIONS):
            converted = network.quantize(pieces, limit, progress=False)
            if (error := self._error(converted, dtypes)) <= bound:
                return converted
            limit = min(limit, max(converted.errors.values())) * 0.9 * bound / error
        return network

    def layers(self, network: Network, dtypes: Mapping[Source, DType]) -> Network:
        """What tables of a type that the caller chose cost comes on top of the error."""
        if self._max_error == 0 or all(node.kind != "Linear" for node in network.nodes):
            return network
        tables = self._error(network, dtypes)
        bound = self._max_error if tables <= self._max_error / 2 else tables + self._max_error / 2
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "every layer stays in float")
            if len(self._samples) >= _FEWEST_TO_CALIBRATE:
                with suppress(ValueError):  # for a NaN that reaches a layer, but no score
                    return self._calibrated(network, dtypes, bound)
            converted = network.quantize(progress=False)
        return converted if self._error(converted, dtypes) <= bound else network
