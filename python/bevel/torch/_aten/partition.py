"""Splits a translated graph into as few groups for Bevel as the nodes that stay with torch allow.

Each node runs in the earliest stage that it can. Stages alternate between torch, which has the even
ones, and Bevel. Views, and what follows from weights and sizes alone, float: they are repeated
wherever they are needed. So a result that is a view in the model is one here too.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import fx

from bevel.torch._aten import nodes
from bevel.torch._aten.translation import Translation, leaves_of
from bevel.torch._aten.writes import aliased_by


@dataclass(eq=False)
class Group:
    """Nodes for one network, in order. No one writes to its inputs while it runs."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    """All that they need from outside: weights, other tensors, and numbers."""
    outputs: list[fx.Node]
    """Tensors in memory of their own."""


class _Stages:
    def __init__(self, translation: Translation) -> None:
        self._translation = translation
        self.needs: dict[fx.Node, set[fx.Node]] = {}
        self.floating: set[fx.Node] = set()
        self.members: dict[int, list[fx.Node]] = defaultdict(list)
        without_data = set(translation.constants)
        ready: dict[fx.Node, int] = {}
        last_of_torch = last_write = 0
        for node in translation.graph.nodes:
            leaves = list(leaves_of(translation.values.get(node)))
            read = [x for x in leaves if isinstance(x, fx.Node)]
            has_data = node.meta.get("is_written") or not without_data.issuperset(read)
            self.needs[node] = {x if isinstance(x, fx.Node) else x.node for x in leaves}
            self.needs[node].update(node.all_input_nodes)
            stage = max((ready[x] for x in self.needs[node]), default=0)
            if node.op in ("placeholder", "get_attr"):
                pass
            elif self._floats(node, bool(has_data)):
                self.floating.add(node)
                without_data.update([] if has_data else [node])
            elif node in translation.values and not without_data.issuperset(read):
                if nodes.is_selection(node):
                    stage = ready[node.all_input_nodes[0]]
                else:
                    stage = max(stage, last_write) | 1
                self.members[stage].append(node)
            else:
                is_barrier = node.op == "output" or bool(nodes.written_by(node))
                stage = max(stage, last_of_torch, *(self.members if is_barrier else ()))
                stage = last_of_torch = stage + stage % 2
                last_write = stage if is_barrier else last_write
                self.members[stage].append(node)
            ready[node] = stage

    def _floats(self, node: fx.Node, has_data: bool) -> bool:
        if nodes.is_size(node) or node in self._translation.constants:
            return True
        if node not in self._translation.values:
            return False
        if nodes.is_selection(node):
            return node.all_input_nodes[0] in self.floating
        return not has_data or bool(aliased_by(node))

    def closure(self, members: Iterable[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """They and the floating nodes that they need, and what all those need from outside."""
        inside, outside = set(members), set()
        waiting = list(inside)
        while waiting:
            for need in self.needs[waiting.pop()] - inside:
                if need in self.floating:
                    inside.add(need)
                    waiting.append(need)
                else:
                    outside.add(need)
        return sorted(inside), sorted(outside)


def partition(translation: Translation) -> list[fx.Node | Group]:
    """What to run, in order: torch's nodes, which end with the graph's output, and groups."""
    stages = _Stages(translation)
    steps: list[fx.Node | Group] = []
    groups: list[tuple[Group, list[fx.Node]]] = []
    wanted: set[fx.Node] = set()
    done: set[fx.Node] = set()
    for stage, members in sorted(stages.members.items()):
        inside, outside = stages.closure(members)
        wanted.update(outside)
        if stage % 2:
            steps.append(group := Group(inside, outside, []))
            groups.append((group, members))
        else:
            steps += [node for node in inside if node not in done]
            done.update(inside)
    for group, members in groups:
        group.outputs = [node for node in members if node in wanted]
    return [step for step in steps if isinstance(step, fx.Node) or step.outputs]
