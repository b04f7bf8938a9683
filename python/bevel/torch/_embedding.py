"""Embedding modules with autograd, on prefaulted memory."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from bevel import memory
from bevel._arguments import choose
from bevel._arrays import Array, DType, dtype_name
from bevel._formats import check_format
from bevel.embedding import Collection, Optimizer, Table
from bevel.embedding._bag import bag_parts
from bevel.embedding._collection import Batch, describe
from bevel.embedding._table import BITS, LAYOUTS
from bevel.jagged import KeyedJagged

_STATE_FORMAT = 1


def _as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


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
        is_read_only = not isinstance(table.rows, Tensor) and not table.rows.flags.writeable
        rows = _as_tensor((table.copy() if is_read_only else table).rows)
        self.num_embeddings, self.embedding_dim = table.shape
        self._identity = table.id, table.first_row
        self._packing = (table.dtype, table.layout) if table.dtype in BITS else None
        state = None
        if self._packing:
            numbers = [_STATE_FORMAT, BITS[table.dtype], LAYOUTS.index(table.layout), table.dim]
            self.register_buffer("weight", rows)
            self.register_buffer("format", torch.tensor(numbers, device="cpu"))
        else:
            self.weight = nn.Parameter(rows)
            if optimizer and (dimensions := optimizer._state_dimensions):
                state = torch.from_numpy(memory.empty(table.shape[:dimensions], "float32"))
                if name in optimizer.state:
                    state.numpy()[...] = np.asarray(optimizer.state[name]).reshape(state.shape)
        self.register_buffer("optimizer_state", state)

    @property
    def table(self) -> Table:
        """The weights as a ``Table``, in the same memory."""
        dtype, layout = self._packing or (str(dtype_name(self.weight.dtype)), "torch")
        return Table.__new__(Table)._adopt(
            self.weight, self.embedding_dim, dtype, layout, *self._identity
        )

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        state = self.optimizer_state
        super()._apply(function, recurse)  # type: ignore[no-untyped-call]
        if self.optimizer_state is not None and self.optimizer_state.dtype != torch.float32:
            self.optimizer_state = state  # half() is for the weights
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        saved, weight = state.get(prefix + "format"), state.get(prefix + "weight")
        if saved is not None:
            check_format(int(saved[0]), _STATE_FORMAT, "table")
        forms = [
            None if form is None else form.tolist() for form in (saved, self._buffers.get("format"))
        ]
        if weight is not None and forms[0] != forms[1]:
            raise ValueError(
                f"{prefix}weight is packed as (format, bits, layout, width) {forms[0]}, "
                f"but this table as {forms[1]}"
            )
        super()._load_from_state_dict(state, prefix, *rest)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, module: "_Lookups", batch: Batch, dtype: Any, weights: Any, *tables: Tensor
    ) -> Tensor:
        context.module, context.batch, context.collection = module, batch, module.collection
        # These are saved only so that autograd notices a change, such as an earlier fused step.
        reads_rows = context.needs_input_grad[3] or "max" in module.collection._modes.values()
        watched = (*batch.parts, *(tables if reads_rows else ()))
        context.save_for_backward(
            *(x for x in watched if isinstance(x, Tensor) and not x.is_inference())
        )
        return _as_tensor(context.collection(batch, dtype=dtype))

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        module, collection, _ = context.module, context.collection, context.saved_tensors
        wants_weights, *wanted = context.needs_input_grad[3:]
        rows = module._rows()
        frozen = {name for name, wants in zip(rows, wanted, strict=True) if not wants}
        if optimizer := module.optimizer:
            step = copy.copy(optimizer)
            step.frozen = step.frozen | frozen
            weights = collection.step(context.batch, grad, step, weights_gradient=wants_weights)
            optimizer.steps = int(module.optimizer_steps.add_(1))
            return None, None, None, weights, *[None] * len(wanted)
        tables, weights = collection.gradients(
            context.batch, grad, weights_gradient=wants_weights, frozen=frozen
        )
        grads = (
            _gradient(each.weight, tables[name], module.sparse) if name in tables else None
            for name, each in rows.items()
        )
        return None, None, None, weights, *grads


def _gradient(weight: Tensor, found: tuple[Array, Array], sparse: bool) -> Tensor:
    ids, values = found
    rows, sums = torch.from_numpy(ids), torch.from_numpy(values).to(weight.dtype)
    if sparse:
        return torch.sparse_coo_tensor(
            rows[None], sums, weight.shape, is_coalesced=True, check_invariants=False
        )
    return torch.zeros_like(weight).index_copy_(0, rows, sums)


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
        if optimizer:
            self.register_buffer("optimizer_steps", torch.tensor(optimizer.steps, device="cpu"))
        self.collection  # noqa: B018  (it checks the settings)

    @property
    def collection(self) -> Collection:
        """With the ``tables``, ``columns``, ``width`` and ``bad_ids``."""
        rows, settings = self._rows(), self._settings()
        signature = [(id(each.weight), each.weight.dtype) for each in rows.values()], settings
        if self._made is None or self._made[0] != signature:
            collection = Collection({name: each.table for name, each in rows.items()}, **settings)
            collection.bad_ids = self._made[1].bad_ids if self._made else 0
            self._made = signature, collection
        return self._made[1]

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that was given, holding this module's state."""
        if optimizer := self._optimizer:
            states = {name: each.optimizer_state for name, each in self._rows().items()}
            optimizer.state = {name: state for name, state in states.items() if state is not None}
            optimizer.steps = int(self.optimizer_steps)
        return optimizer

    def _look_up(self, batch: Batch, weights: Any, dtype: torch.dtype | None) -> Tensor:
        if not torch.is_grad_enabled():
            return _as_tensor(self.collection(batch, dtype=dtype))
        tables = (each.weight for each in self._rows().values())
        out: Tensor = _Lookup.apply(self, batch, dtype, weights, *tables)
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None, "_format": _STATE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.pop("_format"), _STATE_FORMAT, "embedding module")
        super().__setstate__(state)  # type: ignore[no-untyped-call]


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
            table=Table(module.weight, dtype or module.weight.dtype),
        )
        return twin.requires_grad_(module.weight.requires_grad).train(module.training)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool each bag, with the arguments of torch's module."""
        parts = bag_parts(input, offsets, per_sample_weights, self.include_last_offset)
        bags = len(input) if offsets is None else max(offsets.numel() - self.include_last_offset, 0)
        batch = Batch(["input"], parts, [input.numel()], bags)
        return self._look_up(
            batch, per_sample_weights, None if self._packing else self.weight.dtype
        )

    def extra_repr(self) -> str:
        return f"{self.table}, mode={self.mode!r}"


class EmbeddingBagCollection(_Lookups):
    """``bevel.embedding.Collection`` as a module, from a batch to float32 [samples, width].

    A table is a ``Table``, which is used in place, or (rows, width) for new rows in ``dtype``,
    drawn within 1 / sqrt(rows) of 0. The batch is a ``KeyedJagged`` or TorchRec's. ``sparse`` and
    ``optimizer`` are as for ``EmbeddingBag``, and other keywords go to ``Collection``.
    """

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
        **options: Any,
    ) -> None:
        super().__init__()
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
        return self.embedding_bags._modules

    def _settings(self) -> dict[str, Any]:
        return self._options

    def forward(self, batch: Any) -> Tensor:
        """The features' pooled rows, side by side: see ``collection.columns``."""
        if hasattr(batch, "weights_or_none"):
            weights, batch = batch.weights_or_none(), KeyedJagged.from_torchrec(batch)
        else:
            weights = getattr(batch, "weights", None)
        return self._look_up(describe(batch), weights, None)
