"""Lets torch's learning-rate schedulers drive the fused optimizers."""

from collections.abc import Callable
from typing import Any

import torch

from bevel.embedding import Adam, Optimizer


class _Group(dict[str, Any]):
    """A parameter group whose settings are passed on as they are written, since the update comes
    in the backward pass, before any ``step``."""

    def __init__(self, optimizer: Optimizer, entries: dict[str, Any]) -> None:
        self._optimizer = optimizer
        self.update(entries)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key in ("lr", "eps", "weight_decay", "betas"):
            setattr(self._optimizer, key, value)

    def update(self, *arguments: Any, **keywords: Any) -> None:
        for key, value in dict(*arguments, **keywords).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class FusedOptimizer(torch.optim.Optimizer):
    """One of ``bevel.embedding``'s optimizers as torch's, for schedulers and training loops.

    What is written to its group's ``lr``, ``eps``, ``weight_decay`` or ``betas`` holds from the
    next backward pass. ``step`` changes nothing, since that pass has updated the rows. The
    ``state_dict`` has the settings, and the module's has the moments.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer is {optimizer!r}, expected one of bevel.embedding's")
        names = ["lr", "eps", "weight_decay"] + ["betas"] * isinstance(optimizer, Adam)
        super().__init__([{"params": []}], {name: getattr(optimizer, name) for name in names})
        self.optimizer = optimizer
        self._link()

    def _link(self) -> None:
        self.param_groups = [_Group(self.optimizer, self.param_groups[0])]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused: parameters belong to an optimizer of torch's own."""
        if self.param_groups:
            raise TypeError("a FusedOptimizer trains no parameters: give them to one of torch's")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Only calls the closure."""
        with torch.enable_grad():
            return closure() if closure else None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizer": self.optimizer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # load_state_dict comes here too
        self._link()
