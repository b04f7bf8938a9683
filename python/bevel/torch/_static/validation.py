"""What a program from a file must pass before it becomes a model."""

from typing import Any

import torch

from bevel.network import Port
from bevel.torch._static.contents import Operation
from bevel.torch._static.operators import check_operator
from bevel.torch._static.program import LEAVES, Input, Part, Program, Record, Ref, Step, names_in
from bevel.torch._static.signature import FUNCTIONS

_MAX_STEPS = 2**16
_MAX_TERMS = 256


def _expect(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is malformed")


def _is_name(name: Any) -> bool:
    return type(name) is str and name.isprintable()


def _is_list(items: Any, kind: Any) -> bool:
    return type(items) is list and all(isinstance(item, kind) for item in items)


def _is_table(table: Any, key: type) -> bool:
    refs = table.values() if type(table) is dict else [None]
    return all(type(ref) is Ref and _is_name(ref.name) for ref in refs) and _is_list([*table], key)


def _is_argument(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_argument, value))
    return _is_name(value.name if type(value) is Ref else value) or isinstance(value, LEAVES)


def _is_tree(tree: Any) -> bool:
    """What a model takes or returns."""
    if type(tree) is Record:
        if type(tree.items) is not dict or type(tree.module) is not str:
            return False
        is_named = all(type(x) is str and x.isidentifier() for x in (tree.name, *tree.items))
        return is_named and _is_tree(tree.items)
    if isinstance(tree, dict | list | tuple):
        return all(map(_is_tree, tree.values() if isinstance(tree, dict) else tree))
    return type(tree) is str or _is_argument(tree)


def _is_formula(formula: Any, symbols: set[str]) -> bool:
    if type(formula) is list:
        is_call = 1 < len(formula) <= _MAX_TERMS and formula[0] in FUNCTIONS
        return is_call and all(_is_formula(term, symbols) for term in formula[1:])
    return formula in symbols if type(formula) is str else type(formula) in (int, float)


def _check_step(step: Step | Part, symbols: set[str]) -> None:
    if isinstance(step, Part):  # the builder checks what these hold
        has_ports = _is_table(step.inputs, Port) and _is_table(step.outputs, Port)
        is_typed = _is_table(step.constants, str) and _is_list(step.nodes, Operation)
        has_shapes = _is_list(step.shapes, list) and all(
            size is None or _is_formula(size, symbols) for shape in step.shapes for size in shape
        )
        return _expect(has_ports and is_typed and has_shapes, "a network")
    _expect(_is_name(step.name) and _is_name(step.op) and type(step.layer) is str, "a step")
    _expect(
        type(step.args) is list
        and type(step.kwargs) is dict
        and all(map(_is_name, step.kwargs))
        and _is_argument([step.args, *step.kwargs.values()]),
        f"step {step.name}",
    )
    return check_operator(step)


def check_structure(program: Program) -> None:
    """Everything has its type, and every value is made once, before it is read."""
    _expect(_is_list(program.inputs, Input) and program.inputs, "the list of inputs")
    for item in program.inputs:
        is_typed = _is_name(item.name) and isinstance(item.dtype, torch.dtype)
        _expect(is_typed and type(item.sizes) is list, "an input")
        sizes = (_is_name(n) or (type(n) is int and 0 <= n < 2**31) for n in item.sizes)
        _expect(all(sizes), f"the shape of {item.name}")
    arguments, names = program.arguments, [item.name for item in program.inputs]
    _expect(
        type(arguments) is dict
        and all(map(_is_name, arguments))
        and _is_tree(arguments)
        and sorted(names_in(arguments)) == sorted(names)
        and program.positional in range(len(arguments) + 1)
        and type(program.positional) is int,
        "the list of arguments",
    )
    symbols = {size for item in program.inputs for size in item.sizes if type(size) is str}
    _expect(type(program.guards) is list, "the list of guards")
    _expect(all(_is_formula(guard, symbols) for guard in program.guards), "a guard")
    _expect(
        _is_list(program.steps, Step | Part) and len(program.steps) <= _MAX_STEPS,
        "the list of steps",
    )
    _expect(_is_tree(program.result), "the result")

    known = {*program.constants, *names}
    _expect(len(known) == len(program.constants) + len(names), "the list of inputs")
    for step in program.steps:
        _check_step(step, symbols)
        _check_known(step.reads(), known)
        for name in step.makes():
            _expect(name not in known, f"the name of step {name}")
            known.add(name)
    _check_known(names_in(program.result), known)
    read = {*names_in(program.result), *(name for step in program.steps for name in step.reads())}
    if unused := sorted(program.constants.keys() - read):
        raise ValueError(f"it holds {unused}, which nothing reads")


def _check_known(names: list[str], known: set[str]) -> None:
    if absent := sorted(set(names) - known):
        raise ValueError(f"it reads {absent}, which are missing")
