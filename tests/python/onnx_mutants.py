"""Models that are nearly right, made from onnx's node tests. Run as a script, it writes them to a
folder, as the fuzzer's seeds."""

import contextlib
import copy
import random
import sys
from pathlib import Path

import numpy as np
from deep_networks import FAMILIES
from onnx import AttributeProto, helper, numpy_helper
from onnx_cases import OPERATORS, TESTED, cases_of, inputs_of, nodes_of
from onnx_support import declare
from safetensors.numpy import save_file

import bevel

INTEGERS = [0, 1, -1, 2, -2, 3, 5, 17, -100, 2**16, 2**31 - 1, 2**31, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.3, 2.0, 1e-30, 1e9, 1e30, float("inf"), float("-inf"), float("nan")]
DTYPES = ["float32", "float64", "float16", "int64", "int32", "uint8", "bool"]
LARGEST_SEED = 16384  # elements


def _edit_array(rng, x):
    shape = list(x.shape)
    match rng.randrange(6):
        case 0 | 1 if x.size:
            x = x.copy()
            value = rng.choice(INTEGERS if x.dtype.kind in "iub" else FLOATS)
            x.flat[rng.randrange(x.size)] = np.array(value).astype(x.dtype)
            return x
        case 2 | 3 if shape:
            shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 3, 7, 17])
        case 4:
            return x.astype(rng.choice(DTYPES))
        case _:
            shape = rng.choice([shape[1:], shape[:-1], [1, *shape], [*shape, 2]])
    return np.resize(x, shape) if x.size else np.zeros(shape, x.dtype)


def _edit_attribute(rng, a):
    if a.type == AttributeProto.INT:
        a.i = rng.choice(INTEGERS)
    elif a.type == AttributeProto.FLOAT:
        a.f = rng.choice(FLOATS)
    elif a.type == AttributeProto.STRING:
        a.s = bytes(rng.choices(a.s or b"x", k=len(a.s)))
    elif a.type == AttributeProto.INTS and a.ints and rng.random() < 0.8:
        a.ints[rng.randrange(len(a.ints))] = rng.choice(INTEGERS)
    elif a.type == AttributeProto.INTS:
        a.ints[:] = rng.choice([a.ints[1:], [*a.ints, 1]])


def edit(rng, nodes, arrays, relatives):
    n = rng.choice(nodes)
    match rng.randrange(10):
        case 0 | 1 if n.attribute:
            _edit_attribute(rng, rng.choice(n.attribute))
        case 2 if others := [a for r in relatives for a in r.model.graph.node[0].attribute]:
            borrowed = copy.copy(rng.choice(others))
            _edit_attribute(rng, borrowed)
            if all(a.name != borrowed.name for a in n.attribute):
                n.attribute.append(borrowed)
        case 3 if n.input:
            n.input[rng.randrange(len(n.input))] = rng.choice(["", *arrays, *n.input])
        case 4 if not n.attribute:
            n.op_type = rng.choice(sorted(OPERATORS))
        case _ if arrays:
            name = rng.choice(sorted(arrays))
            arrays[name] = _edit_array(rng, arrays[name])


def _mutant(rng, case, relatives, edits):
    """Some inputs become constants, and others get reversed strides from a Slice."""
    proto = copy.deepcopy(case.model)
    graph, arrays, inputs = proto.graph, inputs_of(case), {}
    with np.errstate(all="ignore"):
        for _ in range(edits):
            edit(rng, list(nodes_of(graph)), arrays, relatives)
    graph.ClearField("input")
    for i, (name, x) in enumerate(arrays.items()):
        if rng.random() < (0.1 if i == 0 else 0.5 if x.size > 8 else 0.9):
            graph.initializer.append(numpy_helper.from_array(x, name))
            continue
        if x.ndim and rng.random() < 0.2:
            bounds = {f"{name}/{k}": v for k, v in enumerate([-1, -(2**62), -1, -1])}
            graph.initializer.extend(
                numpy_helper.from_array(np.array([v]), k) for k, v in bounds.items()
            )
            graph.node.append(helper.make_node("Slice", [f"{name}/", *bounds], [name]))
            name += "/"
        graph.input.append(declare(name, x, x.shape))
        inputs[name] = x
    return proto.SerializeToString(), inputs


def mutants(operator, count, seed=0):
    """Each as its bytes and inputs. One in ten has no fault put in."""
    rng = random.Random(f"{operator} {seed}")
    cases = [
        case
        for case in cases_of(operator)
        if sum(x.size for x in inputs_of(case).values()) <= LARGEST_SEED
    ]
    cases += [case for case in cases if "expanded" not in case.name] * 4
    for i in range(count if cases else 0):
        yield _mutant(rng, rng.choice(cases), cases, 0 if i % 10 == 0 else rng.choice([1, 1, 2, 3]))


def _write_in_own_format(source, path):
    """Without checksums, which would keep the fuzzer's mutations from the reader."""
    with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError, MemoryError):
        bevel.Network(source, memory_limit=2 << 20).save(path)
        arrays, metadata = bevel.io.load(path, "copy")
        save_file(arrays, path, metadata)


if __name__ == "__main__":
    for tested in TESTED:
        for index, (contents, _) in enumerate(mutants(tested, 40 + 4 * len(cases_of(tested)))):
            (seed := Path(sys.argv[1], f"{tested}-{index}")).write_bytes(contents)
            if index % 10 == 0:
                _write_in_own_format(seed, seed.with_suffix(".safetensors"))
    for name, family in FAMILIES.items():  # for the passes, which single operators do not reach
        (seed := Path(sys.argv[1], name)).write_bytes(family.model(1).SerializeToString())
        _write_in_own_format(seed, seed.with_suffix(".safetensors"))
    for saved in Path(__file__).parents[1].glob("compatibility/saved/network-*"):
        _write_in_own_format(saved, Path(sys.argv[1], saved.name))
