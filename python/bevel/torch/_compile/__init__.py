"""``torch.compile(model, backend="bevel")``, which torch finds through an entry point.

Dynamo's graph is traced to ATen, translated and partitioned. What comes back is a function that
calls torch's remaining operators and one ``Region`` for each group of Bevel's.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from bevel.torch._aten import Unsupported, nodes
from bevel.torch._aten.partition import Group, partition
from bevel.torch._aten.translation import Translation
from bevel.torch._aten.writes import remove_writes
from bevel.torch._compile import hooks, tracing
from bevel.torch._compile.int8 import Options
from bevel.torch._compile.region import Region, log
from bevel.torch._compile.running import Program
from bevel.torch._dropin import Tally


def _with_torch(module: fx.GraphModule, reason: str) -> Callable[..., Any]:
    tally = Tally([reason])

    def run(*arguments: Any) -> Any:
        tally.fall_back()
        return module(*arguments)

    return run


def _has_layers(group: Group, translation: Translation) -> bool:
    weights = (x for x in group.inputs if x in translation.weights)
    return any(nodes.fake_of(weight).ndim > 1 for weight in weights)


def _compiled(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Any:
    traced, weights = tracing.trace(module, inputs)
    graph = traced.graph
    remove_writes(graph)
    literals = {node: getattr(traced, node.target) for node in graph.find_nodes(op="get_attr")}
    weights = [node for node in (*weights, *literals) if not node.meta.get("is_written")]
    translation = Translation(graph, weights, literals, is_whole=False)
    steps = partition(translation)

    # The errors of regions add up as independent ones do.
    count = sum(isinstance(step, Group) and _has_layers(step, translation) for step in steps)
    options = dataclasses.replace(options, share=1 / math.sqrt(max(count, 1)))
    left = [x for x in translation.refusals if not nodes.is_selection(x)]
    program = Program(graph.find_nodes(op="placeholder"), literals)
    for node in left:
        log.info("torch runs %s", translation.refusal_of(node))
    if left:
        program.count(Tally(map(nodes.operator_name, left)))
    for step in steps:
        if isinstance(step, Group):
            region = Region(translation, step, options)
            program.call(region.run, [region.weights, region.inputs], step.outputs)
        else:
            program.copy(step)
    return program.function()


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """``mode`` chooses among Inductor's settings, and means nothing here."""
    settings = Options.of(options or {})
    tracing.fix_floats(module)
    hooks.guard_against_new_hooks()
    try:
        return _compiled(module, inputs, settings)
    except Unsupported as refusal:
        log.info("torch runs a whole graph, because of %s", refusal, exc_info=refusal.__cause__)
        return _with_torch(module, str(refusal))
