"""Embedding modules with autograd, on prefaulted memory."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from bevel import memory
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


def _new_table(shape: tuple[int, int], dtype: DType, **distribution: Any) -> Table:
    """Seeded from torch's generator, so that ``torch.manual_seed`` decides it."""
    seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    return Table.random(*shape, dtype, seed=seed, id=seed % 2**32, **distribution)


class _Rows(nn.Module):
    """A table as ``weight``: a parameter, or a buffer of packed rows with their ``format``."""

    weight: Tensor
    format: Tensor
    optimizer_state: Tensor | None

    def __init__(self, table: Table, optimizer: Optimizer | None) -> None:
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
        self.register_buffer("optimizer_state", state)

    @property
    def table(self) -> Table:
        """The weights as a ``Table``, in the same memory."""
        dtype, layout = self._packing or (str(dtype_name(self.weight.dtype)), "torch")
        return Table.__new__(Table)._adopt(
            self.weight, self.embedding_dim, dtype, layout, *self._identity
        )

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
        context: Any, lookup: "_Lookups", batch: Batch, dtype: Any, weights: Any, *tables: Tensor
    ) -> Tensor:
        context.lookup, context.batch, context.collection = lookup, batch, lookup.collection()
        # These are saved only so that autograd notices a change. A fused step makes one itself.
        watched = (*batch.parts, *(() if lookup.optimizer else tables))
        context.save_for_backward(
            *(x for x in watched if isinstance(x, Tensor) and not x.is_inference())
        )
        return _as_tensor(context.collection(batch, dtype=dtype))

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lookup, collection, _ = context.lookup, context.collection, context.saved_tensors
        wants_weights, *wanted = context.needs_input_grad[3:]
        frozen = {name for name, wants in zip(lookup.rows, wanted, strict=True) if not wants}
        if lookup.optimizer:
            weights = collection.step(
                context.batch, grad, lookup.next_step(frozen), weights_gradient=wants_weights
            )
            lookup.owner.optimizer_steps += 1
            return None, None, None, weights, *[None] * len(wanted)
        tables, weights = collection.gradients(
            context.batch, grad, weights_gradient=wants_weights, frozen=frozen
        )
        grads = (
            lookup.gradient(name, *tables[name]) if name in tables else None for name in lookup.rows
        )
        return None, None, None, weights, *grads


class _Lookups:
    """What both modules do: it keeps a ``Collection`` over their present tensors."""

    def __init__(
        self,
        owner: Any,
        rows: dict[str, _Rows],
        sparse: bool,
        optimizer: Optimizer | None,
        **settings: Any,
    ) -> None:
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(
                "optimizer is not one of bevel.embedding's: give torch's the parameters"
            )
        self.owner, self.rows, self.sparse, self.optimizer, self.settings = (
            owner,
            rows,
            sparse,
            optimizer,
            settings,
        )
        self._made: Collection | None = None
        if optimizer:
            owner.register_buffer("optimizer_steps", torch.tensor(optimizer.steps, device="cpu"))
        self.collection()

    def collection(self) -> Collection:
        made = self._made
        if made is None or any(made.tables[n].rows is not r.weight for n, r in self.rows.items()):
            tables = {name: rows.table for name, rows in self.rows.items()}
            self._made = Collection(tables, **self.settings)
            self._made.bad_ids = made.bad_ids if made else 0
            return self._made
        return made

    def __call__(self, batch: Batch, weights: Any, dtype: torch.dtype | None) -> Tensor:
        if not torch.is_grad_enabled():
            return _as_tensor(self.collection()(batch, dtype=dtype))
        tables = (rows.weight for rows in self.rows.values())
        out: Tensor = _Lookup.apply(self, batch, dtype, weights, *tables)
        return out

    def next_step(self, frozen: set[str]) -> Optimizer:
        """The caller's settings, with the module's own state."""
        assert self.optimizer is not None
        step = copy.copy(self.optimizer)
        step.frozen, step.steps = step.frozen | frozen, int(self.owner.optimizer_steps)
        step.state = {name: rows.optimizer_state for name, rows in self.rows.items()}
        return step

    def gradient(self, name: str, ids: Array, values: Array) -> Tensor:
        weight = self.rows[name].weight
        rows, sums = torch.from_numpy(ids), torch.from_numpy(values).to(weight.dtype)
        if self.sparse:
            return torch.sparse_coo_tensor(
                rows[None], sums, weight.shape, is_coalesced=True, check_invariants=False
            )
        return torch.zeros_like(weight).index_copy_(0, rows, sums)

    def __getstate__(self) -> tuple[Any, ...]:
        return _STATE_FORMAT, self.owner, self.rows, self.sparse, self.optimizer, self.settings

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _STATE_FORMAT, "embedding module")
        self.owner, self.rows, self.sparse, self.optimizer, self.settings = state[1:]
        self._made = None


class EmbeddingBag(_Rows):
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
        dtype: DType = "float32",
        optimizer: Optimizer | None = None,
        table: Table | None = None,
    ) -> None:
        shape, is_new = (num_embeddings, embedding_dim), table is None
        table = _new_table(shape, dtype) if table is None else table
        if table.shape != shape or mode == "none":
            raise ValueError(f"table is {table} and mode is {mode!r}, expected {shape} and pooling")
        super().__init__(table, optimizer)
        self.mode, self.include_last_offset, self.padding_idx = (
            mode,
            include_last_offset,
            padding_idx,
        )
        self._lookups = _Lookups(
            self,
            {"weight": self},
            sparse,
            optimizer,
            features={"input": "weight"},
            mode=mode,
            padding_idx=padding_idx,
        )
        if is_new and padding_idx is not None:
            table.set_rows([padding_idx % num_embeddings], [[0.0] * embedding_dim])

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
        parts = bag_parts(input, offsets, per_sample_weights, self.include_last_offset)
        bags = len(input) if offsets is None else max(offsets.numel() - self.include_last_offset, 0)
        batch = Batch(["input"], parts, [input.numel()], bags)
        return self._lookups(
            batch, per_sample_weights, None if self._packing else self.weight.dtype
        )

    def extra_repr(self) -> str:
        return f"{self.table}, mode={self.mode!r}"


class EmbeddingBagCollection(nn.Module):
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
        rows = {}
        for name, table in tables.items():
            if not isinstance(table, Table):
                bound = max(table[0], 1) ** -0.5
                table = _new_table(table, dtype, uniform=(-bound, bound))
            rows[name] = _Rows(table, optimizer)
        self.embedding_bags = nn.ModuleDict(rows)  # TorchRec's name, so that checkpoints carry over
        self._lookups = _Lookups(
            self,
            rows,
            sparse,
            optimizer,
            features=dict(features),
            mode=mode,
            on_bad_id=on_bad_id,
            **options,
        )

    @property
    def collection(self) -> Collection:
        """With the ``tables``, ``columns``, ``width`` and ``bad_ids``."""
        return self._lookups.collection()

    def forward(self, batch: Any) -> Tensor:
        if hasattr(batch, "weights_or_none"):
            weights, batch = batch.weights_or_none(), KeyedJagged.from_torchrec(batch)
        else:
            weights = getattr(batch, "weights", None)
        return self._lookups(describe(batch), weights, None)
