"""Embedding modules with autograd, on prefaulted memory."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

from bevel import gpu
from bevel._arguments import choose
from bevel._arrays import DType, as_numpy, dtype_name, is_on_gpu
from bevel._formats import check_format
from bevel.embedding import Collection, Optimizer, Table
from bevel.embedding._collection import Batch, describe
from bevel.embedding._optimizers import state_beside
from bevel.embedding._table import BITS, LAYOUTS
from bevel.jagged import KeyedJagged
from bevel.torch import _fused
from bevel.torch._embedding_operator import (
    as_tensor,
    batch_of,
    call_uncompiled,
    embedding_bag,
    is_tracing,
    rows_gradient,
)

_STATE_FORMAT = 1


def read_batch(batch: Any, weighted: bool | None) -> KeyedJagged:
    """A ``KeyedJagged`` or TorchRec's batch, with the weights that count."""
    if is_tracing():
        raise RuntimeError(
            "a collection cannot be traced, since the trace would keep this batch's result: "
            "use torch.compile, or an EmbeddingBag for each table"
        )
    if hasattr(batch, "weights_or_none"):
        if weighted is None and batch.weights_or_none() is not None:
            raise ValueError(
                "the batch has weights, which TorchRec ignores unless is_weighted=True: make "
                "this module with weighted=True to apply them, or weighted=False to ignore them"
            )
        batch = KeyedJagged.from_torchrec(batch)
    if not isinstance(batch, KeyedJagged):
        raise TypeError(f"batch is a {type(batch).__name__}, expected a KeyedJagged")
    if weighted is None or (batch.weights is not None) == weighted:
        return batch
    if weighted:
        raise ValueError("this module has weighted=True, but the batch has no weights")
    plain = copy.copy(batch)
    plain.weights = None
    return plain


def _new_draw(rows: int | None = None) -> dict[str, Any]:
    """``Table.random``'s keywords, which ``torch.manual_seed`` decides.

    Values are normal, or with ``rows`` within 1 / sqrt(rows) of 0.
    """
    seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    bound = None if rows is None else max(rows, 1) ** -0.5
    return {"seed": seed, "id": seed % 2**32, "uniform": bound and (-bound, bound)}


class _Rows(nn.Module):
    """A table as ``weight``: a parameter, or a buffer of packed rows with their ``format``."""

    weight: Tensor
    format: Tensor
    optimizer_state: Tensor | None

    def __init__(self, name: str, table: Table, optimizer: Optimizer | None) -> None:
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError("optimizer is not one of bevel.embedding's: give torch's the weights")
        super().__init__()
        is_read_only = isinstance(table.rows, np.ndarray) and not table.rows.flags.writeable
        rows = as_tensor((table.copy() if is_read_only else table).rows)
        self.num_embeddings, self.embedding_dim = table.shape
        self._identity = table.id, table.first_row
        self._packing = (table.dtype, table.layout) if table.dtype in BITS else None
        state = None
        if self._packing:
            self.register_buffer("weight", rows)
            self.register_buffer("format", torch.tensor(self._packed_format(), device="cpu"))
        else:
            self.weight = nn.Parameter(rows)
            if optimizer and (shape := optimizer._state_shape(*table.shape)):
                state = as_tensor(state_beside(table, shape))
                if name in optimizer.state:
                    given = optimizer.state[name]
                    given = gpu.to_device(given, "cpu") if is_on_gpu(given) else given
                    values = np.require(
                        as_numpy(given, "the optimizer's state"), np.float32, ["C", "W"]
                    )
                    state.copy_(torch.from_numpy(values).reshape(shape))
        self.register_buffer("optimizer_state", state)

    @property
    def table(self) -> Table:
        """The weights as a ``Table``, in the same memory."""
        return self._table_of(self.weight)

    def _weight(self) -> Tensor:
        """``weight``, without the microsecond that ``nn.Module.__getattr__`` takes to find it."""
        parameter = self._parameters.get("weight")
        return self.weight if parameter is None else parameter

    def _table_of(self, weight: Tensor) -> Table:
        dtype, layout = self._packing or (str(dtype_name(weight.dtype)), "torch")
        dim = self.embedding_dim if self._packing else weight.shape[-1]
        return Table.__new__(Table)._adopt(weight, dim, dtype, layout, *self._identity)

    def _packed_format(self) -> list[int] | None:
        if not self._packing:
            return None
        dtype, layout = self._packing
        return [_STATE_FORMAT, BITS[dtype], LAYOUTS.index(layout), self.embedding_dim]

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        state = self.optimizer_state
        super()._apply(function, recurse)  # type: ignore[no-untyped-call]
        moved = self.optimizer_state
        if state is not None and moved is not None and moved.dtype != torch.float32:
            self.optimizer_state = state.to(moved.device)  # half() is for the weights
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        saved, weight = state.get(prefix + "format"), state.get(prefix + "weight")
        if saved is not None:
            check_format(int(saved[0]), _STATE_FORMAT, "table")
        forms = None if saved is None else saved.tolist(), self._packed_format()
        if weight is not None and forms[0] != forms[1]:
            raise ValueError(
                f"{prefix}weight is packed as (format, bits, layout, width) {forms[0]}, "
                f"but this table as {forms[1]}"
            )
        super()._load_from_state_dict(state, prefix, *rest)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        module: "_Lookups",
        collection: Collection,
        batch: Batch,
        dtype: Any,
        weights: Any,
        *tables: Tensor,
    ) -> Tensor:
        context.module, context.batch, context.collection = module, batch, collection
        # These are saved only so that autograd notices a change, such as an earlier fused step.
        reads_rows = context.needs_input_grad[4] or "max" in collection._modes.values()
        watched = (*batch.parts, *(tables if reads_rows else ()))
        context.save_for_backward(
            *(x for x in watched if isinstance(x, Tensor) and not x.is_inference())
        )
        return as_tensor(collection(batch, dtype=dtype))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_weights, *wanted = context.needs_input_grad[4:]
        if torch.is_grad_enabled() and wants_weights and any(wanted):
            raise RuntimeError("create_graph=True is not covered if weights and rows both learn")
        return None, None, None, None, *_pass_back(context, grad)


@once_differentiable
def _pass_back(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of the batch's weights and of each table."""
    module, collection, _ = context.module, context.collection, context.saved_tensors
    wants_weights, *wanted = context.needs_input_grad[4:]
    if optimizer := module.optimizer:
        nodes = context.next_functions[len(context.next_functions) - len(wanted) :]
        wanted = [
            name not in optimizer.frozen and _fused.will_accumulate(node)
            for name, (node, _) in zip(collection.tables, nodes, strict=True)
        ]
    frozen = {name for name, wants in zip(collection.tables, wanted, strict=True) if not wants}
    if optimizer and any(wanted):
        step = copy.copy(optimizer)
        step.frozen = frozen | set(step.frozen)
        weights = collection.step(context.batch, grad, step, weights_gradient=wants_weights)
        optimizer.steps = int(module.optimizer_steps.add_(1))
        module._surroundings.has_stepped = True
        return weights, *[None] * len(wanted)
    found, weights = collection.gradients(
        context.batch, grad, weights_gradient=wants_weights, frozen=frozen
    )
    grads = (
        rows_gradient(table.rows, found[name], module.sparse) if name in found else None
        for name, table in collection.tables.items()
    )
    return weights, *grads


class _Lookups(nn.Module):
    """What both modules do. It keeps a ``Collection`` over their present tensors and settings."""

    optimizer_steps: Tensor

    def _rows(self) -> Mapping[str, _Rows]:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _start(self, sparse: bool, optimizer: Optimizer | None) -> None:
        self.sparse, self._optimizer = sparse, optimizer
        self._made: tuple[Any, Collection] | None = None
        self._surroundings = _fused.Surroundings()
        if optimizer:
            self.register_buffer("optimizer_steps", torch.tensor(optimizer.steps, device="cpu"))
            self.register_load_state_dict_post_hook(_refresh_optimizer)  # type: ignore[no-untyped-call]
        self.collection  # noqa: B018  (it checks the settings)

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        steps = self._buffers.get("optimizer_steps")
        super()._apply(function, recurse)  # type: ignore[no-untyped-call]
        if steps is not None and self.optimizer_steps.is_cuda:
            self.optimizer_steps = steps  # each step reads it, which would wait for the GPU
        return self

    @property
    def collection(self) -> Collection:
        """With the ``tables``, ``columns``, ``width`` and ``bad_ids``."""
        return self._collection_of([each.weight for each in self._rows().values()])

    def _collection_of(self, weights: list[Tensor]) -> Collection:
        """A parametrization makes a new tensor on each access, so a call takes each just once."""
        settings = self._settings()
        signature = [(id(each), each.dtype, each.shape) for each in weights], settings
        made = self._made
        if made is None or made[0] != signature:
            pairs = zip(self._rows().items(), weights, strict=True)
            tables = {name: rows._table_of(weight) for (name, rows), weight in pairs}
            collection = Collection(tables, **settings)
            collection.bad_ids = made[1].bad_ids if made else 0
            self._made = made = signature, collection
        return made[1]

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that was given, holding this module's state."""
        if optimizer := self._optimizer:
            states = {name: each.optimizer_state for name, each in self._rows().items()}
            optimizer.state = {name: state for name, state in states.items() if state is not None}
            optimizer.steps = int(self.optimizer_steps)
        return optimizer

    def _check_fused(self, optimizer: Optimizer, tables: list[Tensor]) -> None:
        """Refuses an update that would be lost, or that would reach only one replica."""
        for (name, rows), weight in zip(self._rows().items(), tables, strict=True):
            if not weight.requires_grad or name in optimizer.frozen:
                continue
            if self._surroundings.replicas(weight) or _fused.is_under_fsdp(rows):
                raise RuntimeError(
                    f"with optimizer=, each rank would train its own table {name!r}: use "
                    "ShardedEmbeddingBagCollection, or give the rows to one of torch's optimizers"
                )
            if not weight.is_leaf:
                raise RuntimeError(
                    f"table {name!r} is computed from other tensors, which optimizer= cannot "
                    "update: give those to one of torch's optimizers"
                )
            if weight._backward_hooks or weight._post_accumulate_grad_hooks:
                raise RuntimeError(
                    f"table {name!r} has a hook on its gradient, but with optimizer= it gets none"
                )

    def _look_up(
        self, tables: list[Tensor], batch: Batch, weights: Any, dtype: torch.dtype | None
    ) -> Tensor:
        collection, learns = self._collection_of(tables), torch.is_grad_enabled()
        if self._optimizer:
            self._surroundings.enter()
            if learns:
                self._check_fused(self._optimizer, tables)
        if not learns and forward_ad._current_level < 0:  # no_grad() leaves tangents on
            return as_tensor(collection(batch, dtype=dtype))
        out: Tensor = _Lookup.apply(self, collection, batch, dtype, weights, *tables)
        return out

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_surroundings"]
        return {**state, "_made": None, "_format": _STATE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.pop("_format"), _STATE_FORMAT, "embedding module")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._surroundings = _fused.Surroundings()


def _refresh_optimizer(module: _Lookups, _: Any) -> None:
    """After a load, so that the object that the user holds has the loaded steps and state."""
    module.optimizer  # noqa: B018


class EmbeddingBag(_Rows, _Lookups):
    """``torch.nn.EmbeddingBag``, with the same ``state_dict``, in any of ``Table``'s types.

    With one of ``bevel.embedding``'s optimizers, the backward pass updates the rows itself and
    leaves no gradient. Quantized rows are not trained. ``table`` stands in for new normal rows.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: DType | None = None,
        optimizer: Optimizer | None = None,
        table: Table | None = None,
    ) -> None:
        shape, is_new = (num_embeddings, embedding_dim), table is None
        table = Table.random(*shape, dtype or "float32", **_new_draw()) if table is None else table
        if table.shape != shape:
            raise ValueError(f"table is {table}, expected the shape {shape}")
        super().__init__("weight", table, optimizer)
        self.mode, self.include_last_offset = mode, include_last_offset
        self.padding_idx = padding_idx
        self._start(sparse, optimizer)
        if is_new and padding_idx is not None:
            table.set_rows([padding_idx % num_embeddings], [[0.0] * embedding_dim])

    def _rows(self) -> Mapping[str, _Rows]:
        return {"weight": self}

    def _settings(self) -> dict[str, Any]:
        choose("mode", self.mode, ("sum", "mean", "max"))
        return {"features": {"input": "weight"}, "mode": self.mode, "padding_idx": self.padding_idx}

    @classmethod
    def from_torch(
        cls, module: nn.EmbeddingBag, dtype: DType | None = None, optimizer: Optimizer | None = None
    ) -> Self:
        """A copy of torch's module, by default in its own type."""
        if module.max_norm is not None or module.scale_grad_by_freq:
            raise ValueError("max_norm and scale_grad_by_freq are not covered")
        twin = cls(
            module.num_embeddings,
            module.embedding_dim,
            mode=module.mode,
            sparse=module.sparse,
            include_last_offset=module.include_last_offset,
            padding_idx=module.padding_idx,
            optimizer=optimizer,
            table=Table(module.weight.detach(), dtype or module.weight.dtype),
        )
        return twin.requires_grad_(module.weight.requires_grad).train(module.training)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool each bag, with the arguments of torch's module."""
        weight, closed = self._weight(), self.include_last_offset
        is_compiling = torch.compiler.is_dynamo_compiling()
        if is_compiling or is_tracing() or weight.is_meta:
            learns = torch.is_grad_enabled() and weight.requires_grad
            if learns and is_compiling and (self._optimizer or self.sparse):
                return call_uncompiled(
                    EmbeddingBag.forward, self, input, offsets, per_sample_weights
                )
            if learns and self._optimizer:
                raise RuntimeError("optimizer= cannot be traced: trace under torch.no_grad()")
            return self._call_operator(weight, input, offsets, per_sample_weights)
        batch = batch_of(input, offsets, per_sample_weights, closed)
        dtype = None if self._packing else weight.dtype
        return self._look_up([weight], batch, per_sample_weights, dtype)

    def _call_operator(self, *tensors: Any) -> Tensor:
        if forward_ad._current_level >= 0:
            raise RuntimeError("EmbeddingBag has no forward-mode derivative")
        packing = " ".join(self._packing or ())
        settings = self.mode, bool(self.include_last_offset), self.padding_idx
        out: Tensor = embedding_bag(*tensors, self.embedding_dim, packing, *settings)
        return out

    def extra_repr(self) -> str:
        return f"{self.table}, mode={self.mode!r}"


class EmbeddingBagCollection(_Lookups):
    """``bevel.embedding.Collection`` as a module, from a batch to float32 [samples, width].

    A table is a ``Table``, which is used in place, or (rows, width) for new rows in ``dtype``,
    drawn within 1 / sqrt(rows) of 0. The batch is a ``KeyedJagged`` or TorchRec's. ``sparse`` and
    ``optimizer`` are as for ``EmbeddingBag``, and other keywords go to ``Collection``.

    With ``weighted`` a batch must have weights, and with False they are ignored. By default those
    of a ``KeyedJagged`` apply, and TorchRec's batch must have none.
    """

    weighted: bool | None = None

    def __init__(
        self,
        tables: Mapping[str, Table | tuple[int, int]],
        features: Mapping[str, str],
        mode: str | Mapping[str, str] = "sum",
        on_bad_id: str = "error",
        *,
        dtype: DType = "float32",
        sparse: bool = False,
        optimizer: Optimizer | None = None,
        weighted: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.weighted = None if weighted is None else bool(weighted)
        if len({id(t) for t in tables.values() if isinstance(t, Table)}) < sum(
            isinstance(t, Table) for t in tables.values()
        ):
            raise ValueError("a table has several names: let the features share one")
        self.embedding_bags = nn.ModuleDict()  # TorchRec's name, so that checkpoints carry over
        for name, table in tables.items():
            if isinstance(table, tuple | list):
                table = Table.random(*table, dtype, **_new_draw(table[0]))
            elif not isinstance(table, Table):
                table = Table.wrap(table)
            # Not through the dict's own methods, which refuse such names as "items".
            self.embedding_bags._modules[name] = _Rows(name, table, optimizer)
        self._options = {
            "features": dict(features),
            "mode": mode,
            "on_bad_id": on_bad_id,
            **options,
        }
        self._start(sparse, optimizer)

    def _rows(self) -> Any:
        bags: Any = self._modules["embedding_bags"]
        return bags._modules

    def _settings(self) -> dict[str, Any]:
        return self._options

    def forward(self, batch: Any) -> Tensor:
        """The features' pooled rows, side by side: see ``collection.columns``."""
        if torch.compiler.is_dynamo_compiling():
            return call_uncompiled(EmbeddingBagCollection.forward, self, batch)
        batch = read_batch(batch, self.weighted)
        tables = [each._weight() for each in self._rows().values()]
        return self._look_up(tables, describe(batch), batch.weights, None)
