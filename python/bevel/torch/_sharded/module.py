"""The module: the order of the rounds, and their place in autograd."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NoReturn, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

from bevel._arguments import integers
from bevel._arrays import DType, dtype_name
from bevel._regions import Path
from bevel.embedding import Optimizer, Table
from bevel.embedding._table import BITS
from bevel.torch import _fused
from bevel.torch._embedding import _new_draw, read_batch
from bevel.torch._embedding_operator import call_uncompiled
from bevel.torch._sharded import checkpoint
from bevel.torch._sharded.holder import Holder, Served, checksum_share
from bevel.torch._sharded.link import Link
from bevel.torch._sharded.messages import pack
from bevel.torch._sharded.plan import ShardingPlan, memory_pools, share_memory
from bevel.torch._sharded.routing import Router, Sent, UnpooledRouter


class _Attach(torch.autograd.Function):
    """Gives a finished lookup its backward pass. ``anchor`` stands for the rows of all ranks."""

    @staticmethod
    def forward(context: Any, out: Any, backward: Any, anchor: Tensor, weights: Any) -> Tensor:
        context.run = backward
        context.save_for_backward(torch.empty(0))  # so that a second pass needs retain_graph
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run, _ = context.run, context.saved_tensors
        return None, None, None, run(grad, context.next_functions[0][0])


class ShardedEmbeddingBagCollection(nn.Module):
    """``EmbeddingBagCollection`` with its tables spread over the ranks of ``group``.

    Each rank gives its own batch and gets float32 [its samples, width], or with mode "none" a row
    for each of its values. All ranks must make the
    same calls in the same order, backward passes included, and then an error on one is raised on
    all. A rank that dies, or is silent for ``timeout`` seconds, gives the others a RuntimeError.

    New rows are those that one process would draw with rank 0's ``torch.manual_seed``. Of a
    ``Table``, each rank copies its own rows. ``memory`` is this rank's bytes for rows and state, by
    default its share of what the host has left. ``placement`` is "auto", "table" or "row", or a
    dict of those by table.

    The rows are trained by ``optimizer`` alone, with the sum of the ranks' gradients, or with
    ``average_gradients`` their mean. They are not parameters, so a model around them may be wrapped
    in ``DistributedDataParallel``. One parameter, ``trainable``, stands in for them: freezing it
    freezes them. ``save`` keeps the rows. The ``state_dict`` only identifies them, and refuses to
    load over others. ``weighted`` is as for ``EmbeddingBagCollection``.
    """

    plan: ShardingPlan
    trainable: nn.Parameter | None
    width: int
    columns: dict[str, slice]
    """Each feature's columns of the result."""
    bad_ids: int
    """How many of this rank's ids have been skipped or sent to row 0. It may be reset."""

    def __init__(
        self,
        tables: Mapping[str, Table | tuple[int, int]],
        features: Mapping[str, str],
        mode: str | Mapping[str, str] = "sum",
        on_bad_id: str = "error",
        *,
        dtype: DType = "float32",
        optimizer: Optimizer | None = None,
        padding_idx: int | Mapping[str, int] | None = None,
        weighted: bool | None = None,
        average_gradients: bool = False,
        placement: str | Mapping[str, str] = "auto",
        memory: int | None = None,
        group: Any = None,
        timeout: float = 300,
    ) -> None:
        super().__init__()
        self.weighted = None if weighted is None else bool(weighted)
        self._link = link = Link(group, timeout)
        with link.round("the survey of memory") as survey:
            if memory is not None and len(integers("memory", memory)) != 1:
                raise TypeError(f"memory is {memory}, expected the bytes of this rank alone")
            own = None if memory is None else integers("memory", memory)[0]
            survey.announce([memory_pools(), own, secrets.token_hex(4)])
        pools, given, names = zip(*survey.announcements(), strict=True)
        link.name = names[0]

        with link.round("planning") as planning:
            shares = zip(given, share_memory(pools), strict=True)
            self.plan = plan = ShardingPlan(
                tables,
                features,
                mode,
                memory=[share if own is None else own for own, share in shares],
                dtype=dtype,
                optimizer=optimizer,
                placement=placement,
            )
            self._router = router = (UnpooledRouter if plan._unpooled_width else Router)(
                plan, on_bad_id, padding_idx
            )
            draws = {
                name: _new_draw(plan._forms[name].rows)
                for name, table in tables.items()
                if isinstance(table, tuple | list)
            }
            settings = {
                "tables": [[name, *form, name in draws] for name, form in plan._forms.items()],
                "features": list(plan.features.items()),
                "mode": plan._modes,
                "optimizer": optimizer and [optimizer._kind, optimizer.steps],
                "weighted": self.weighted,
                "average_gradients": bool(average_gradients),
                "placement": plan.shards,
            }
            planning.announce([settings, draws])
        all_settings, all_draws = zip(*planning.announcements(), strict=True)
        _check_alike(all_settings)

        with link.round("the making of the rows") as making:
            sources = {
                name: all_draws[0].get(name) or (t if isinstance(t, Table) else Table.wrap(t))
                for name, t in tables.items()
            }
            self._holder = Holder(plan, link.rank, sources, optimizer)
            whole = (table for table in sources.values() if isinstance(table, Table))
            making.announce([checksum_share(table, link.rank, link.ranks) for table in whole])
        given_rows = [sum(shares) for shares in zip(*making.announcements(), strict=True)]
        self._holder.origin = _digest([settings["tables"], all_draws[0], given_rows])
        switch = nn.Parameter(torch.zeros(1, device="cpu")) if optimizer else None
        self.register_parameter("trainable", switch)
        self._surroundings = _fused.Surroundings()
        self.width, self.bad_ids = router.width, 0
        self.columns = {route.key: route.columns for route in router.routes}
        self._divisor = link.ranks if average_gradients else 1
        self._lookups = 0

    @property
    def shards(self) -> Mapping[str, Table]:
        """This rank's rows, of the tables of which it has any. See their ``first_row``."""
        return self._holder.collection.tables

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that was given, holding the state of this rank's rows."""
        return self._holder.optimizer

    @property
    def bytes_sent(self) -> int:
        """To other ranks, so far."""
        return self._link.bytes_sent

    def forward(self, batch: Any) -> Tensor:
        """The rows of this rank's batch, a ``KeyedJagged`` or TorchRec's."""
        if torch.compiler.is_dynamo_compiling():
            return call_uncompiled(ShardedEmbeddingBagCollection.forward, self, batch)
        with self._link.round("a lookup") as ids:
            self._holder.check_whole()
            batch = read_batch(batch, self.weighted)
            trains = self._check_training()
            ids.purpose += "" if trains else " that trains no rows"
            learns = torch.is_grad_enabled() and getattr(batch.weights, "requires_grad", False)
            requests, sent = self._router.deal(batch, learns)
            ids.send(*pack(requests))
        with self._link.round("the replies to a lookup") as replies:
            rows, counts, served = self._holder.look_up(ids.parts())
            replies.send(rows, [count * rows.shape[1] for count in counts])
        self.bad_ids += sent.bad_ids
        self._lookups = number = self._lookups + 1
        out = self._router.combine(replies.data.view(np.float32), sent)
        if not trains and not any(served.wants_gradient):
            return torch.from_numpy(out)

        weights = batch.weights if learns else None

        def backward(grad: Tensor, node: Any) -> Tensor | None:
            return self._backward(number, sent, served, weights, grad, node if trains else None)

        # A rank whose own weights do not learn must still serve the backward pass of the others.
        anchor = self.trainable if trains else torch.empty(0, device="cpu", requires_grad=True)
        attached: Tensor = _Attach.apply(out, backward, anchor, weights)
        return attached

    def _check_training(self) -> bool:
        """Whether this lookup's backward pass would update the rows."""
        if forward_ad._current_level >= 0:
            raise RuntimeError("a sharded collection has no forward-mode derivative")
        if (switch := self.trainable) is None:
            return False
        self._surroundings.enter()
        if not (torch.is_grad_enabled() and switch.requires_grad):
            return False
        replicas = self._surroundings.replicas(switch)
        if _fused.is_under_fsdp(self):
            replicas = set(range(dist.get_world_size()))
        if replicas and (apart := replicas - self._link.members()):
            raise RuntimeError(
                f"the model has replicas on the ranks {sorted(apart)}, which would train rows of "
                "their own: make the collection after init_process_group, with all their ranks"
            )
        return True

    def _backward(
        self,
        number: int,
        sent: Sent,
        served: Served,
        weights: Tensor | None,
        grad: Tensor,
        node: Any,
    ) -> Tensor | None:
        holder = self._holder
        with self._link.round(f"the backward pass of lookup {number}") as gradients:
            trains = _fused.will_accumulate(node)
            holder.check_step(served, trains)
            if trains and (optimizer := holder.optimizer):
                settings = optimizer._settings()
                del settings["seed"], settings["stochastic_rounding"]
                gradients.purpose += " with " + ", ".join(f"{k}={v}" for k, v in settings.items())
            grad = grad if self._divisor == 1 else grad / self._divisor
            gradients.send(*self._router.scatter(grad.numpy(force=True), sent))
        if trains:
            holder.origin = _digest([self._link.name, holder.version])
            self._surroundings.has_stepped = True
        can_tear = trains and self._link.ranks > 1  # one rank's step is all or nothing
        guard = holder.changing() if can_tear else nullcontext()
        with guard, self._link.round("an update") as update:
            update.send(*holder.step(served, gradients.data.view(np.float32), trains))
        if weights is None:
            return None
        origins = torch.from_numpy(np.concatenate(sent.origins))
        found = torch.from_numpy(update.data.view(np.float32))
        # What made the weights is averaged by its own wrapper.
        return found.new_zeros(len(weights)).index_add_(0, origins, found, alpha=self._divisor)

    def save(self, path: Path, extra: Any = None) -> None:
        """Replace the checkpoint in a folder that all ranks share, in one step.

        It has the rows, the optimizer's state and steps, and rank 0's ``extra``, such as the
        ``state_dict`` of the rest of the model. After a failure or a crash the old one is whole.
        A save that would drop a part of the old one, such as another table, is refused.
        """
        checkpoint.save(self._link, self._holder, path, extra)

    def load(self, path: Path) -> Any:
        """Read a checkpoint of any number of ranks, and return its ``extra``.

        One that is damaged or has other tables is refused on all ranks, and changes nothing.
        """
        return checkpoint.load(self._link, self._holder, path)

    def get_extra_state(self) -> Tensor:
        """What identifies the rows. The checksum notices writes through ``shards``."""
        holder = self._holder
        own = _digest(sorted(holder.held.items())), holder.checksum()
        return torch.tensor([holder.steps, holder.origin, *own], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        saved, own = state.reshape(-1).tolist(), self.get_extra_state().tolist()
        if len(saved) == 1:  # the steps alone, as saved beside a checkpoint that has no origin
            is_same = saved == own[:1] and self._holder.was_loaded
        else:  # only a rank that holds the same rows can compare the checksum
            is_same = saved[:2] == own[:2] and (saved[2] != own[2] or saved[3] == own[3])
        if not is_same:
            raise ValueError(
                f"the state_dict does not hold the sharded tables, and is of other rows than these "
                f"(it is of step {saved[0]}, and they are at step {own[0]}): call their load() "
                "first, or to keep these rows, leave out its '_extra_state' and pass strict=False"
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The switch has no value to load, and a module without an optimizer has none.
        state.pop(prefix + "trainable", None)
        if self.trainable is not None:
            state[prefix + "trainable"] = self.trainable
        super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        """The rows stay on the host. A conversion that would be meant for them is refused."""
        for name, form in self.plan._forms.items():
            if form.dtype not in BITS:
                probe = function(torch.zeros(1, dtype=getattr(torch, form.dtype), device="cpu"))
                if dtype_name(probe.dtype) != form.dtype or (probe.is_cpu and probe.is_shared()):
                    raise TypeError(
                        f"the sharded table {name!r} cannot be converted or shared: make it with "
                        "dtype=, and convert only the rest of the model"
                    )
        return super()._apply(function, recurse)  # type: ignore[no-untyped-call,no-any-return]

    def __getstate__(self) -> NoReturn:
        raise TypeError("a sharded collection cannot be pickled or copied: use save() and load()")

    def extra_repr(self) -> str:
        return f"rank {self._link.rank} of {self.plan!r}"


def _digest(value: Any) -> int:
    """Fits an int64."""
    return int(hashlib.sha256(json.dumps(value).encode()).hexdigest()[:15], 16)


def _check_alike(settings: tuple[dict[str, Any], ...]) -> None:
    for rank, own in enumerate(settings):
        for what, first in settings[0].items():
            if own[what] != first:
                raise ValueError(
                    f"the ranks differ in {what}: rank 0 has {first}, and rank {rank} {own[what]}"
                )
