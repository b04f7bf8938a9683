"""The settings and the state of fused updates."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bevel import gpu, memory
from bevel._arguments import signed_seed
from bevel._arrays import Array
from bevel._formats import check_format
from bevel._regions import region_of
from bevel.embedding._table import BITS, Table

if TYPE_CHECKING:
    from bevel._native import OptimizerParts

_PICKLE_FORMAT = 2


def state_beside(table: Table, shape: tuple[int, ...]) -> Array:
    """Float32 zeros in the kind of memory that the table is in."""
    if table.device == "cpu":
        if region := region_of(table.rows):
            return memory.empty(shape, "float32", kind=region.kind, device=region.device)
        return memory.empty(shape, "float32")
    if hasattr(table.rows, "new_zeros"):  # so that it comes from torch's allocator
        return table.rows.new_zeros(()).float().new_zeros(shape)
    zero = gpu.to_device(np.zeros((), np.float32), table.device)
    return gpu.to_device(zero.broadcast_to(shape), table.device)


class Optimizer:
    """What ``Collection.step`` takes. ``lr`` and ``frozen``, a set of tables' names, may change.

    ``weight_decay`` acts on the rows of each batch: ``g += weight_decay * w``, or if it is
    ``decoupled``, as in AdamW, ``w -= lr * weight_decay * w``.

    16-bit tables round up or down by chance, so that small updates count. The chance follows from
    ``seed``, ``steps``, the table's id, the row's number and the column.
    """

    _kind: ClassVar[int]
    weight_decay: float = 0
    decoupled: bool = False
    betas: tuple[float, float] = 0.9, 0.999

    def __init__(
        self,
        lr: float,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0,
        decoupled: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        frozen: Iterable[str] = (),
    ) -> None:
        if type(self) is Optimizer:
            raise TypeError("Optimizer is a base class: use one such as SGD, Adagrad or Adam")
        if not 0 <= lr < float("inf") or not eps > 0:
            raise ValueError(f"lr is {lr} and eps is {eps}, expected at least 0 and more than 0")
        if isinstance(frozen, str):
            raise TypeError(f"frozen is the string {frozen!r}, expected a list of names")
        if not 0 <= weight_decay < float("inf"):
            raise ValueError(f"weight_decay is {weight_decay}, expected a finite number from 0")
        self.lr, self.eps = lr, eps
        self.weight_decay, self.decoupled = weight_decay, decoupled
        self.stochastic_rounding, self.seed = stochastic_rounding, signed_seed(seed)
        self.frozen = set(frozen)
        self.steps = 0
        self.state: dict[str, Array] = {}
        """The moments of the gradients, by table. A missing one is made where its table is."""

    def _parts(self) -> "OptimizerParts":
        rounding = self.stochastic_rounding, self.seed, self.steps
        decay = self.weight_decay, self.decoupled
        return self._kind, self.lr, self.eps, *rounding, *decay, *self.betas

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON takes them."""
        return {
            **{name: float(getattr(self, name)) for name in ("lr", "eps", "weight_decay")},
            "decoupled": bool(self.decoupled),
            "stochastic_rounding": bool(self.stochastic_rounding),
            "seed": self.seed,
            "frozen": sorted(self.frozen),
        }

    @staticmethod
    def _state_shape(rows: int, dim: int) -> tuple[int, ...]:
        """Empty if there is no state."""
        return ()

    def _make_state(self, name: str, table: Table) -> None:
        if table.dtype not in BITS and (shape := self._state_shape(*table.shape)):
            self.state[name] = state_beside(table, shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lr={self.lr}, steps={self.steps})"

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, vars(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "optimizer")
        vars(self).update(state[1])


class SGD(Optimizer):
    """``w -= lr * g``"""

    _kind = 0


class Adagrad(Optimizer):
    """``h += g * g; w -= lr * g / (sqrt(h) + eps)``"""

    _kind = 1

    @staticmethod
    def _state_shape(rows: int, dim: int) -> tuple[int, ...]:
        return rows, dim


class RowwiseAdagrad(Optimizer):
    """Adagrad with one ``h`` for each row, which adds the mean of ``g * g``."""

    _kind = 2

    @staticmethod
    def _state_shape(rows: int, dim: int) -> tuple[int, ...]:
        return (rows,)


class Adam(Optimizer):
    """torch's ``SparseAdam``: only the rows of a batch, and their moments, change.

    A row of the state has the first moments ``m``, and then the second ones ``h``.
    """

    _kind = 3

    def __init__(
        self,
        lr: float = 1e-3,
        eps: float = 1e-8,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        **options: Any,
    ) -> None:
        super().__init__(lr, eps, **options)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas is {betas}, expected two numbers from 0 to less than 1")
        self.betas = betas[0], betas[1]

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"betas": [float(beta) for beta in self.betas]}

    @staticmethod
    def _state_shape(rows: int, dim: int) -> tuple[int, ...]:
        return rows, 2 * dim


class RowwiseAdam(Adam):
    """Adam with one ``h`` for each row, which follows the mean of ``g * g``."""

    _kind = 4

    @staticmethod
    def _state_shape(rows: int, dim: int) -> tuple[int, ...]:
        return rows, dim + 1
