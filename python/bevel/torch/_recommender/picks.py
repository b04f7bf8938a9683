"""A sequence model that reads one token of each sample needs its last layers for that token alone.
So the pick moves up, past the operators that treat each token alone, as far as the attention."""

from typing import Any

import torch
from torch import fx

from bevel.torch._aten.nodes import base_name, fake_of, in_schema_order, is_size, same
from bevel.torch._aten.translation import faking

aten = torch.ops.aten

_PICKS = aten.select.int, aten.index.Tensor, aten.gather.default
_WEIGHTED = "linear", "layer_norm", "rms_norm"
"""Only their first argument has tokens."""
_PLAIN = "dropout", "contiguous", "clone"


def _shape(node: Any) -> Any:
    return getattr(fake_of(node), "shape", ()) if isinstance(node, fx.Node) else ()


def _picks_tokens(node: fx.Node) -> bool:
    """As ``x[:, -1]``, ``x[samples, tokens]``, or ``x.gather(1, tokens)`` of whole rows."""
    if node.target not in _PICKS or len(_shape(node.args[0])) != 3:
        return False
    x, *rest = in_schema_order(node.target, node.args, node.kwargs)
    if node.target is aten.select.int:
        return bool(rest[0] % 3 == 1)
    if node.target is aten.index.Tensor:
        indices = [each for each in rest[0] if each is not None]
        return len(indices) == len(rest[0]) == 2 and all(
            len(_shape(each)) == 1 and fake_of(each).dtype == torch.int64 for each in indices
        )
    index = fake_of(rest[1])
    is_whole = same(index.shape, [_shape(x)[0], 1, _shape(x)[2]]) and same(index.stride(2), 0)
    return rest[0] % 3 == 1 and is_whole


def _token_operands(node: fx.Node, tokens: Any) -> list[fx.Node] | None:
    """Those that have a row for each token. None unless it treats each token alone."""
    name = base_name(node.target)
    if len(_shape(node)) != 3 or not same(_shape(node)[:2], tokens) or not name:
        return None
    if name in _WEIGHTED:
        mixes_tokens = name != "linear" and len(node.args[1]) != 1  # type: ignore[arg-type]
        operands = None if mixes_tokens else node.all_input_nodes[:1]
    elif torch.Tag.pointwise in node.target.tags or name in _PLAIN:  # type: ignore[union-attr]
        operands = [x for x in node.all_input_nodes if len(_shape(x)) > 1]
    else:
        return None
    fits = operands and all(len(_shape(x)) == 3 and same(_shape(x)[:2], tokens) for x in operands)
    return operands if fits else None


def _hoist(graph: fx.Graph, pick: fx.Node) -> None:
    source: Any = pick.args[0]
    moved: dict[fx.Node, list[fx.Node]] = {}
    for node in reversed([each for each in graph.nodes if each <= source]):
        users = [user for user in node.users if not is_size(user)]
        is_private = all(x is pick or node in moved.get(x, ()) for x in users)
        if users and is_private and (operands := _token_operands(node, _shape(source)[:2])):
            moved[node] = operands
    if source not in moved or not any(base_name(node.target) == "linear" for node in moved):
        return

    def add(target: Any, like: fx.Node, args: Any, kwargs: Any) -> fx.Node:
        node = graph.call_function(target, args, kwargs)
        fakes: Any = fx.node.map_arg((args, kwargs), fake_of)
        node.meta = {**like.meta, "val": target(*fakes[0], **fakes[1])}
        return node

    def picked(x: fx.Node) -> fx.Node:
        if pick.target is not aten.gather.default:
            return add(pick.target, pick, (x, *pick.args[1:]), {})
        first = add(aten.slice.Tensor, pick, (pick.args[2], 2, 0, 1), {})
        index = add(aten.expand.default, pick, (first, [-1, -1, _shape(x)[2]]), {})
        return add(aten.gather.default, pick, (x, 1, index), {})

    twins: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(pick):
        for node, operands in reversed(moved.items()):
            twins |= {x: picked(x) for x in operands if x not in twins}
            own = {x: twins[x] for x in operands}
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: own.get(x, x))  # noqa: B023
            twins[node] = add(node.target, node, args, kwargs)
    # The old nodes stay, since the network leaves out what its outputs do not need.
    pick.replace_all_uses_with(twins[source])


def hoist_picks(graph: fx.Graph) -> None:
    with faking(graph):
        for pick in [node for node in graph.nodes if _picks_tokens(node)]:
            _hoist(graph, pick)
