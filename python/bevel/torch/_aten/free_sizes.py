"""What keeps sizes free during an export, and what gives up on that."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LIBRARIES = "torch.", "bevel."
_MOST_GUARDS = 96
_MOST_OCCURRENCES = 8  # of one symbol in a size


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim > 0 else len(x)


@contextmanager
def symbolic_len(model: nn.Module) -> Iterator[None]:
    """The built-in ``len`` returns an int, and so would fix the size of the batch."""
    with ExitStack() as stack:
        for module in model.modules():
            names = getattr(inspect.unwrap(type(module).forward), "__globals__", {})
            if "len" not in names and not names.get("__name__", "torch.").startswith(_LIBRARIES):
                names["len"] = _length
                stack.callback(names.pop, "len")
        yield


class TooCostly(BaseException):
    """No handler in the model's own code is to catch it."""


class Budget(TorchFunctionMode):
    """Stops an export whose formulas for an image's sides get out of hand.

    With windows, or with TensorFlow's padding, they double at each stage, and torch would spend
    many minutes on guards that admit few other sizes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for size in result.shape if isinstance(result, Tensor) else ():
            if isinstance(size, torch.SymInt) and size.node.expr not in self._seen:
                self._check(size.node)
        return result

    def _check(self, size: Any) -> None:
        self._seen.add(size.expr)
        symbols = Counter(x for x in sympy.preorder_traversal(size.expr) if x.is_Symbol)
        is_long = max(symbols.values(), default=0) > _MOST_OCCURRENCES
        if is_long or len(size.shape_env.guards) > _MOST_GUARDS:
            raise TooCostly
