"""The settings and the state of fused updates."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from bevel import memory
from bevel._arguments import signed_seed
from bevel._arrays import Array
from bevel._formats import check_format
from bevel.embedding._table import BITS, Table

if TYPE_CHECKING:
    from bevel._native import OptimizerParts

_PICKLE_FORMAT = 1


class Optimizer:
    """What ``Collection.step`` takes. ``lr`` and ``frozen``, a set of tables' names, may change.

    16-bit tables round up or down by chance, so that small updates count. The chance follows from
    ``seed``, ``steps``, the table's id, the row's number and the column.
    """

    _kind: ClassVar[int]
    _state_dimensions: ClassVar[int]

    def __init__(
        self,
        lr: float,
        eps: float = 1e-8,
        *,
        stochastic_rounding: bool = True,
        seed: int = 0,
        frozen: Iterable[str] = (),
    ) -> None:
        if type(self) is Optimizer:
            raise TypeError("Optimizer is a base class: use SGD, Adagrad or RowwiseAdagrad")
        if not 0 <= lr < float("inf") or not eps > 0:
            raise ValueError(f"lr is {lr} and eps is {eps}, expected at least 0 and more than 0")
        if isinstance(frozen, str):
            raise TypeError(f"frozen is the string {frozen!r}, expected a list of names")
        self.lr, self.eps = lr, eps
        self.stochastic_rounding, self.seed = stochastic_rounding, signed_seed(seed)
        self.frozen = set(frozen)
        self.steps = 0
        self.state: dict[str, Array] = {}
        """The sums of squared gradients, by table. One that is missing is made when needed."""

    def _parts(self) -> "OptimizerParts":
        return self._kind, self.lr, self.eps, self.stochastic_rounding, self.seed, self.steps

    def _make_state(self, name: str, table: Table) -> None:
        if table.dtype not in BITS:
            self.state[name] = memory.empty(table.shape[: self._state_dimensions], "float32")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lr={self.lr}, steps={self.steps})"

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, vars(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "optimizer")
        vars(self).update(state[1])


class SGD(Optimizer):
    """``w -= lr * g``"""

    _kind, _state_dimensions = 0, 0


class Adagrad(Optimizer):
    """``h += g * g; w -= lr * g / (sqrt(h) + eps)``"""

    _kind, _state_dimensions = 1, 2


class RowwiseAdagrad(Optimizer):
    """Adagrad with one ``h`` for each row, which adds the mean of ``g * g``."""

    _kind, _state_dimensions = 2, 1
