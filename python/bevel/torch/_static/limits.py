"""Bounds the memory that torch's operators ask for, before they allocate it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bevel.torch._static.operators import overload


class TooLargeError(ValueError):
    pass


def elements(tree: Any) -> int:
    return sum(leaf.numel() for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))


def _asked(op: str, args: list[Any], given: dict[str, Any]) -> int:
    """The size of a result, from a run without data, or from the values that decide it."""
    name, x = op.split(".")[1], args[0] if args else None
    if name in ("one_hot", "bincount") and isinstance(x, Tensor) and x.numel():
        classes: int = max(int(x.max()) + 1, given.get("num_classes", 0), given.get("minlength", 0))
        return classes * (x.numel() if name == "one_hot" else 1)
    if name == "repeat_interleave" and isinstance(counts := given.get("repeats", x), Tensor):
        return elements(x) * int(counts.abs().max()) if counts.numel() else 0
    function = overload(op)
    args, given = pytree.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, given))
    if any(formal.name == "device" for formal in function._schema.arguments[len(args) :]):
        given = {**given, "device": torch.device("meta")}
    try:
        return elements(function(*args, **given))
    except (RuntimeError, NotImplementedError):  # it selects by value, or is about to fail
        return elements((args, given))


class Budget:
    """The elements that the values of one run may hold at a time."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def check(self, op: str, args: list[Any], given: dict[str, Any], held: Any) -> None:
        if op.count(".") == 2 and (total := elements(held) + _asked(op, args, given)) > self._limit:
            raise TooLargeError(
                f"the graph asks for {total:.3g} elements at once, and the limit for an input of "
                f"this size is {self._limit}"
            )
