"""Keeps the length of a recurrent layer's input free during an export.

torch finds such a layer's shapes by unrolling it. So a stand-in that only knows the shapes is
traced, and the graph then gets torch's operator back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from bevel.torch._aten.nodes import aten

_KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}

torch.library.define(
    "bevel::recurrence",
    "(str kind, Tensor x, Tensor[] states, Tensor[] parameters, bool has_biases, int layers, "
    "float dropout, bool is_training, bool is_bidirectional, bool is_batch_first) -> Tensor[]",
)


def _shapes(kind: str, x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    *_, is_bidirectional, is_batch_first = rest
    length, (_, batch, size) = x.shape[int(is_batch_first)], states[0].shape
    y = x.new_empty(length, batch, size * (1 + is_bidirectional))
    return [y.transpose(0, 1) if is_batch_first else y, *(s.new_empty(s.shape) for s in states)]


torch.library.register_fake("bevel::recurrence", _shapes)


class StandIns(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _KINDS or kwargs or not isinstance(args[3], bool):  # as when it is packed
            return func(*args, **(kwargs or {}))
        x, states, *rest = args
        states = [states] if isinstance(states, Tensor) else states
        return tuple(torch.ops.bevel.recurrence(_KINDS[func], x, states, *rest))


def restore(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target is torch.ops.bevel.recurrence.default:
            arguments: Any = node.args
            kind, x, states, *rest = arguments
            node.target = getattr(aten, kind).input
            node.args = (x, states if kind == "lstm" else states[0], *rest)
