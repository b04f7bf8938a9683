"""A recommender without its tables, as a network."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bevel.jagged import KeyedJagged
from bevel.network import Network
from bevel.torch._aten import Call, Capture, Unsupported, Value
from bevel.torch._aten.capture import _explaining_failure, _export, _Flat, _tensors_by_name
from bevel.torch._aten.nodes import fake_of, same
from bevel.torch._aten.values import RULES, Rule
from bevel.torch._recommender.example import Example, Request
from bevel.torch._recommender.picks import hoist_picks
from bevel.torch._recommender.replacements import Collections, exportable, replacing
from bevel.torch._recommender.stand_ins import Feature, Inputs, OwnBatch, TorchRecBatch
from bevel.torch._recommender.tables import Lookup


def scores_of(result: Any, samples: int) -> dict[str, Tensor]:
    """Each of a model's results by its name, as float32 [samples, width]."""

    def opened(x: Any) -> Any:
        if dataclasses.is_dataclass(x):
            return pytree.tree_map(opened, vars(x), is_leaf=is_closed)
        return x.values() if hasattr(x, "key_dim") else x

    def is_closed(x: Any) -> bool:
        return hasattr(x, "key_dim")  # a KeyedTensor

    named = _tensors_by_name(pytree.tree_map(opened, result, is_leaf=is_closed), "output")
    if not named:
        raise ValueError("the model returns no tensor")
    for name, x in named.items():
        if not x.is_floating_point() and x.dtype != torch.bool:
            raise TypeError(f"the model's result {name!r} has {x.dtype}, and scores are floats")
        if x.ndim == 0 and same(samples, 1):  # after squeeze()
            x = x[None]
        if x.ndim == 0 or x.shape[0] != samples:
            raise ValueError(
                f"the model's result {name!r} has shape {list(x.shape)}, expected the "
                f"{samples} samples first"
            )
        named[name] = (x[:, None] if x.ndim == 1 else x.flatten(1)).float()
    return named


@dataclass
class Needs:
    """What a network takes from a request, in the order of its first use."""

    has_dense: bool
    pooled: list[Lookup]
    unpooled: list[Lookup]
    lists: list[tuple[str, str]]
    """A field of ``Bags``, and a key."""

    @property
    def lookups(self) -> list[Lookup]:
        return self.pooled + self.unpooled

    def inputs(self, request: Request, look_up: Callable[[Lookup], Tensor]) -> dict[str, Tensor]:
        """By the network's names."""
        named = {"dense": request.dense} if self.has_dense and request.dense is not None else {}
        if self.pooled:
            named["pooled"] = torch.cat([look_up(each) for each in self.pooled], 1)
        for number, each in enumerate(self.unpooled, len(self.pooled)):
            named[f"rows.{number}"] = look_up(each)
        return named | {f"{f}.{key}": getattr(request.bags[key], f) for f, key in self.lists}


def _zeros(request: Request, lookup: Lookup) -> Tensor:
    bags = request.bags[lookup.key]
    return torch.zeros(len(bags.ids if lookup.mode == "none" else bags.lengths), lookup.source.dim)


class _Recorder:
    """Gives zeros for rows, and notes what it is asked for."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.has_weights = any(bags.weights is not None for bags in request.bags.values())
        has_dense = request.dense is not None and request.dense.shape[1] > 0
        self.needs = Needs(has_dense, [], [], [])

    def pooled(self, lookups: Sequence[Lookup]) -> Tensor:
        self.needs.pooled += [each for each in lookups if each not in self.needs.pooled]
        return torch.cat([_zeros(self._request, each) for each in lookups], 1)

    def rows(self, lookup: Lookup) -> Tensor:
        self.needs.unpooled += [lookup] * (lookup not in self.needs.unpooled)
        return _zeros(self._request, lookup)

    def of_key(self, field: str, key: str) -> Tensor:
        self.needs.lists += [(field, key)] * ((field, key) not in self.needs.lists)
        tensor: Tensor = getattr(self._request.bags[key], field)
        return tensor

    def samples(self) -> int:
        """The network needs some input with a row for each."""
        needs = self.needs
        if not (needs.has_dense or needs.pooled or "lengths" in dict(needs.lists)):
            self.of_key(
                "lengths", next(iter([x.key for x in needs.unpooled] or self._request.bags))
            )
        return self._request.samples


class _Traced:
    """Gives the network's inputs."""

    def __init__(self, needs: Needs, has_weights: bool, tensors: dict[str, Tensor]) -> None:
        self._needs, self.has_weights, self._tensors = needs, has_weights, tensors
        ends = accumulate(each.source.dim for each in needs.pooled)
        self._ends = dict(zip(needs.pooled, ends, strict=True))
        counts: dict[str | None, int] = {}
        for name, x in tensors.items():
            field, _, key = name.partition(".")
            key = needs.lookups[int(key)].key if field == "rows" else key
            is_by_id = field in ("rows", "ids", "weights")
            torch._check(counts.setdefault(key if is_by_id else None, x.shape[0]) == x.shape[0])
        self._samples = counts[None]

    def pooled(self, lookups: Sequence[Lookup]) -> Tensor:
        matrix, ends = self._tensors["pooled"], self._ends
        if list(lookups) == self._needs.pooled:
            return matrix
        parts = [matrix[:, ends[each] - each.source.dim : ends[each]] for each in lookups]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def rows(self, lookup: Lookup) -> Tensor:
        return self._tensors[f"rows.{self._needs.lookups.index(lookup)}"]

    def of_key(self, field: str, key: str) -> Tensor:
        return self._tensors[f"{field}.{key}"]

    def samples(self) -> int:
        return self._samples


def _run(model: Callable[..., Any], example: Example, inputs: Inputs, dense: Any) -> Any:
    kind = OwnBatch if isinstance(example.batch, KeyedJagged) else TorchRecBatch
    batch = kind({key: Feature(inputs, key) for key in example.request.bags})
    return example.call(model, dense, batch)


class _FlatRecommender(_Flat):
    def __init__(
        self, owner: nn.Module, model: Callable[..., Any], example: Example, recorder: _Recorder
    ) -> None:
        request = example.request.few()
        given = recorder.needs.inputs(request, lambda each: _zeros(request, each))
        self.inputs = {k: x if len(x) else x.new_zeros(2, *x.shape[1:]) for k, x in given.items()}
        self.model, self._function, self._example, self._recorder = owner, model, example, recorder

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        named = dict(zip(self.inputs, tensors, strict=True))
        inputs = _Traced(self._recorder.needs, self._recorder.has_weights, named)
        dense = named.get("dense")
        if dense is None and self._example.dense is not None:
            dense = torch.zeros(inputs.samples(), 0)
        scores = scores_of(_run(self._function, self._example, inputs, dense), inputs.samples())
        for name, x in scores.items():
            if not isinstance(x.shape[1], int):
                raise Unsupported(f"the width of the model's result {name!r} depends on the batch")
        self.output_names = list(scores)
        return list(scores.values())


def _admit_small_sizes(captured: Capture) -> None:
    """Drops the conditions that sizes are equal or above 1. A request's sizes are equal where they
    must be, and the export is checked on single samples."""

    def is_kept(condition: Any) -> bool:
        sizes = (dict.fromkeys(condition.free_symbols, size) for size in (2, 3, 2**20))
        return not all(condition.xreplace(each) for each in sizes)

    shapes = [fake_of(node).shape for node in captured.inputs.values()]
    for name, shape in zip(captured.inputs, shapes, strict=True):
        if isinstance(shape[0], int) or shape[0].node.expr.is_Integer:
            raise Unsupported(
                f"the model fixes the first size of {name!r}, as int() or a loop over it would"
            )
    guards = shapes[0][0].node.shape_env.guards
    guards[:] = [guard for guard in guards if is_kept(guard.expr)]
    captured.branches = list(filter(is_kept, captured.branches))


def _matmul(t: Call, a: Value, b: Value) -> Any:
    """TorchRec's cross networks multiply a weight by a column of each sample: a linear layer."""
    if a.ndim == 2 and b.ndim == 3 and same(b.shape[2], 1) and a.origin in t.translation.constants:
        t.expect_float32(a, b)
        return t.unsqueeze(t.node("Gemm", t.squeeze(b, 2), a, transB=1), 2)
    return RULES["aten.matmul"](t, a, b)


def _conv1d(t: Call, x: Value, weight: Value, bias: Value | None, *window: Any) -> Any:
    """SASRec's feed-forward layers are often convolutions of one tap. Linear ones skip padding."""
    stride, padding, _, groups = window
    if x.ndim != 3 or not same([weight.shape[2], *stride, *padding, groups], [1, 1, 0, 1]):
        return RULES["aten.conv1d"](t, x, weight, bias, *window)
    t.expect_float32(x, weight)
    y = t.node("Gemm", t.permute(x, [0, 2, 1]), t.squeeze(weight, 2), bias, transB=1)
    return t.permute(y, [0, 2, 1])


def _dot_interaction(t: Call, first: Value, others: Value) -> Value:
    return t.node("DotInteraction", first, others)


_RULES: dict[str, Rule] = {
    "aten.matmul": _matmul,
    "aten.conv1d.default": _conv1d,
    "bevel.dot_interaction": _dot_interaction,
}


def trace(owner: nn.Module, model: Callable[..., Any], example: Example) -> tuple[Network, Needs]:
    """``model`` is the module ``owner``, which is in evaluation mode, or one of its methods."""
    recorder, dense = _Recorder(example.request), example.request.dense
    with replacing(Collections(owner)):
        result = _run(model, example, recorder, None if dense is None else dense.clone())
        scores_of(result, recorder.samples())
        if not recorder.needs.lookups:
            raise ValueError(
                "the model reads no embedding collection of TorchRec's or Bevel's: export a "
                "network without tables by to_network"
            )
        flat = _FlatRecommender(owner, model, example, recorder)
        with _explaining_failure(), exportable(owner):
            captured = _export(flat, list(flat.inputs.values()), 1)
    _admit_small_sizes(captured)
    hoist_picks(captured.graph)
    results: Any = captured.graph.output_node().args[0]
    captured.outputs = dict(zip(captured.outputs, results, strict=True))
    return captured.network(_RULES), recorder.needs
