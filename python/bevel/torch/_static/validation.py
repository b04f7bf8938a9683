"""What a program from a file must pass before it becomes a model."""

import math
import random
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from bevel.torch._static.limits import Budget, TooLargeError, elements
from bevel.torch._static.operators import CHECK_VALUES, SIZED_BY_VALUES, check_operator
from bevel.torch._static.program import Input, Program, Record, Ref, Step, names_in
from bevel.torch._static.runner import Runner
from bevel.torch._static.signature import FUNCTIONS, guards_hold

_MAX_STEPS = 2**16
_MAX_TERMS = 256
_MAX_TRIAL_INPUT = 2**24
_LEAVES = type(None), bool, int, float, torch.dtype, torch.layout, torch.memory_format, torch.device


def _expect(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is malformed")


def _is_name(name: Any) -> bool:
    return type(name) is str and name.isprintable()


def _is_list(items: Any, kind: Any, container: type = list) -> bool:
    is_container: bool = type(items) is container
    return is_container and all(isinstance(item, kind) for item in items)


def _is_argument(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_argument, value))
    return _is_name(value.name if type(value) is Ref else value) or isinstance(value, _LEAVES)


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


def _check_step(step: Step) -> None:
    _expect(_is_name(step.name) and _is_name(step.op) and type(step.layer) is str, "a step")
    _expect(
        type(step.args) is list
        and type(step.kwargs) is dict
        and all(map(_is_name, step.kwargs))
        and _is_argument([step.args, *step.kwargs.values()])
        and (step.clamp is None or (_is_list(step.clamp, float, tuple) and len(step.clamp) == 2))
        and (step.shape is None or _is_list(step.shape, str, tuple))
        and _is_list(step.fused, str, tuple),
        f"step {step.name}",
    )
    check_operator(step)


def check_structure(program: Program) -> None:
    """Every part has its type, every value is made before it is read, and nothing is left over."""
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
    _expect(_is_list(program.steps, Step) and len(program.steps) <= _MAX_STEPS, "the list of steps")
    _expect(_is_tree(program.result), "the result")

    known = {*program.constants, *names}
    _expect(len(known) == len(program.constants) + len(names), "the list of inputs")
    for step in program.steps:
        _check_step(step)
        _check_known(step.reads(), known)
        _expect(step.name not in known, f"the name of step {step.name}")
        known.add(step.name)
    _check_known(names_in(program.result), known)
    program.prune()
    needed = {*program.constants, *names, *(step.name for step in program.steps)}
    if unused := sorted(known - needed):
        raise ValueError(f"it holds {unused}, which nothing reads")


def _check_known(names: list[str], known: set[str]) -> None:
    if absent := sorted(set(names) - known):
        raise ValueError(f"it reads {absent}, which are missing")


def _trial_shapes(program: Program) -> Iterator[list[list[int]]]:
    """Small shapes for the inputs that the guards accept, each at least twice the last."""
    symbols = sorted({n for item in program.inputs for n in item.sizes if type(n) is str})
    batches = {item.sizes[0] for item in program.inputs if item.sizes}
    draw = random.Random(0).uniform
    squares = ({s: 2 if s in batches else n for s in symbols} for n in range(2, 1025))
    cubes = (dict.fromkeys(symbols, n) for n in range(3, 257))
    others = ({s: int(2 ** draw(1, 3 if s in batches else 9)) for s in symbols} for _ in range(999))
    least = 0
    for sizes in chain(squares, cubes, others):
        shapes = [[sizes.get(size, size) for size in item.sizes] for item in program.inputs]
        total = sum(map(math.prod, shapes))
        if least <= total <= _MAX_TRIAL_INPUT and guards_hold(program.guards, sizes):
            least = 2 * total + 1
            yield shapes


def _note(done: list[str], name: str, value: Any) -> None:
    done.append(name)


def _may_be_the_values(steps: list[Step]) -> bool:
    """Whether the last of these steps may have failed only because the inputs were made up."""
    names = [step.op.split(".")[1] for step in steps]
    return names[-1] in CHECK_VALUES or not {*SIZED_BY_VALUES, "nms", "roi_align"}.isdisjoint(names)


def try_out(runner: Runner) -> None:
    """Run a program on made-up inputs, unless none fit its guards."""
    program = runner.program
    failure = None
    for shapes in islice(_trial_shapes(program), 8):
        inputs = {
            item.name: torch.ones(shape, dtype=item.dtype, device="cpu")
            for item, shape in zip(program.inputs, shapes, strict=True)
        }
        weights, given = elements(list(program.constants.values())), elements([*inputs.values()])
        budget = Budget(2**28 + 4 * weights + 2**8 * given)
        done: list[str] = []
        try:
            with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
                runner.finish(program.constants | inputs, partial(_note, done), budget)
            return
        except TooLargeError:
            raise
        except FloatingPointError:  # a NaN, from inputs that the model was not meant for
            return
        except (ValueError, RuntimeError, IndexError) as error:
            if _may_be_the_values(program.steps[: len(done) + 1]):
                return
            failure = failure or error
    if failure is not None:
        raise failure
