"""Turns in-place operators into pure ones, wherever no one outside the graph can tell.

torch's own functionalization would trace the graph again, and take whole layers apart.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from bevel.torch._aten import nodes
from bevel.torch._aten.nodes import aten, base_name, fake_of, pure_twin, same, written_by
from bevel.torch._aten.translation import faking

DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"
# Views that keep the elements and their order.
_RESHAPES = (
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze alias contiguous to "
    f"type_as {DROPOUTS}"
).split()
_INVERTIBLE = {*_RESHAPES, "slice", "select", "permute", "transpose", "t"}


def _storages(fake: Any) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(fake) if isinstance(x, Tensor))
    return {x.untyped_storage()._cdata for x in tensors if x.layout == torch.strided}


def _run(target: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = fx.node.map_arg((args, kwargs), fake_of)
    return target(*args, **kwargs)


def _drops_nothing(dropout: fx.Node) -> bool:
    _, probability, is_training = dropout.args
    return bool(not is_training or probability == 0)


def aliased_by(node: fx.Node) -> list[fx.Node]:
    """The arguments whose memory its result shares."""
    if node.op != "call_function":
        return []
    if nodes.is_selection(node):
        return node.all_input_nodes if aliased_by(node.all_input_nodes[0]) else []
    # The trace takes these for copies.
    if base_name(node.target) in DROPOUTS.split():
        return node.all_input_nodes[:1] if _drops_nothing(node) else []
    if base_name(node.target) == "type_as":
        return [_source(node)] if fake_of(node).dtype == fake_of(_source(node)).dtype else []
    if (
        isinstance(node.target, OpOverload)
        and node.target.is_view
        and not node.target._can_decompose()
    ):
        return node.all_input_nodes[:1]
    own = _storages(fake_of(node))
    shared = [x for x in node.all_input_nodes if own & _storages(fake_of(x))]
    return shared[:1] if isinstance(fake_of(node), Tensor) else shared


def _changes_contents(node: fx.Node) -> bool:
    return bool(written_by(node)) and torch.Tag.inplace_view not in getattr(node.target, "tags", ())


def _roots(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """For each node, those that made its memory."""
    roots: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        roots[node] = {root for source in aliased_by(node) for root in roots[source]} or {node}
    return roots


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def _can_remove(write: fx.Node, root: fx.Node) -> bool:
    node = write
    while node is not root:
        if written_by(node):
            if written_by(node) != [_source(node)] or not pure_twin(node.target):
                return False
        elif base_name(node.target) not in _INVERTIBLE or node.target is aten.view.dtype:
            return False
        # In place, an operator under no_grad leaves a tensor's history as it was.
        if node.meta.get("no_grad") != root.meta.get("no_grad") or not aliased_by(node):
            return False
        node = _source(node)
    return True


class _Rewriter:
    """Keeps each written tensor's latest value, and takes its views again from that."""

    def __init__(self, graph: fx.Graph, roots: dict[fx.Node, fx.Node]) -> None:
        self._graph, self._roots = graph, roots
        self._latest = {root: root for root in roots.values()}
        self._views: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self._recipes: dict[fx.Node, Any] = {node: (node.args, node.kwargs) for node in roots}
        self._sources = {node: _source(node) for node, root in roots.items() if node is not root}
        for node in list(graph.nodes):
            with graph.inserting_before(node):
                self._at = node
                if node in self._sources and written_by(node):
                    self._write(node)
                elif any(x in roots for x in node.all_input_nodes):
                    node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), self._now)
                    if node in self._sources:
                        self._views[node, self._latest[roots[node]]] = node

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta = self._at.meta | {"val": _run(target, args, kwargs)}
        return node

    def _now(self, node: fx.Node) -> fx.Node:
        if node not in self._sources:
            return self._latest.get(node, node)
        if written_by(node):
            return self._now(self._sources[node])
        key = node, self._latest[self._roots[node]]
        if key not in self._views:
            args, kwargs = fx.node.map_arg(self._recipes[node], self._now)
            self._views[key] = self._add(node.target, *args, **kwargs)
        return self._views[key]

    def _like(self, old: fx.Node, new: fx.Node) -> fx.Node:
        """With the type and the layout of ``old``."""
        a, b = fake_of(old), fake_of(new)
        fits = a.dtype == b.dtype and same(a.shape, b.shape) and same(a.stride(), b.stride())
        return new if fits else self._add(aten.copy.default, old, new)

    def _write(self, write: fx.Node) -> None:
        root, view = self._roots[write], self._sources[write]
        args, kwargs = fx.node.map_arg((write.args, write.kwargs), self._now)
        value = self._add(pure_twin(write.target), *args, **kwargs)
        if fake_of(value).dtype != fake_of(view).dtype:
            value = self._like(self._now(view), value)
        while view is not root:
            value, view = self._put_back(view, value), self._sources[view]
        self._latest[root] = self._like(self._latest[root], value)
        write.meta["is_removed"] = True

    def _put_back(self, view: fx.Node, value: fx.Node) -> fx.Node:
        """What the view was taken from, once it holds that value."""
        name, source = base_name(view.target), self._sources[view]
        if written_by(view):
            return value
        args, kwargs = self._recipes[view]
        if name in _RESHAPES:
            is_same = same(fake_of(source).shape, fake_of(value).shape)
            return (
                value if is_same else self._add(aten.reshape_as.default, value, self._now(source))
            )
        if name in ("slice", "select"):
            scatter = getattr(aten, f"{name}_scatter").default
            return self._add(scatter, self._now(source), value, *args[1:], **kwargs)
        if name == "permute":
            order = [axis % len(args[1]) for axis in args[1]]
            return self._add(view.target, value, [order.index(i) for i in range(len(order))])
        return self._add(view.target, value, *args[1:], **kwargs)


def remove_writes(graph: fx.Graph, *, may_copy_inputs: bool = False) -> None:
    """What is still written to afterwards, and each view of that, has ``meta["is_written"]``.

    ``may_copy_inputs`` lets a write to a placeholder go unseen, but for ``meta["is_weight"]``.
    """
    for node in graph.nodes:
        if (name := base_name(node.target).removesuffix("_")) in DROPOUTS.split():
            node.target = getattr(aten, name).default if _drops_nothing(node) else node.target
        changes_view = written_by(node) and not _changes_contents(node)
        if changes_view and _source(node).op == "call_function" and pure_twin(node.target):
            node.target = pure_twin(node.target)
    if not any(map(written_by, graph.nodes)):
        return
    roots = _roots(graph)
    writes: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for root in {root for written in written_by(node) for root in roots[written]}:
            writes[root].append(node)

    def is_own(root: fx.Node) -> bool:
        is_copy = may_copy_inputs and root.op == "placeholder" and not root.meta.get("is_weight")
        return is_copy or root.op == "call_function"

    # A view that is not of its first argument cannot be taken again.
    tangled = {
        r for n in graph.nodes if aliased_by(n) not in ([], n.all_input_nodes[:1]) for r in roots[n]
    }
    removed = {
        root
        for root in writes.keys() - tangled
        if is_own(root) and all(_changes_contents(x) and _can_remove(x, root) for x in writes[root])
    }
    for node, own in roots.items():
        node.meta["is_written"] = any(root in writes for root in own - removed)
    with faking(graph):
        _Rewriter(graph, {node: min(own) for node, own in roots.items() if own <= removed})
    for node in reversed(graph.nodes):
        is_stale = nodes.is_selection(node) or (aliased_by(node) and not written_by(node))
        if not node.users and (node.meta.get("is_removed") or is_stale):
            graph.erase_node(node)
