"""Calls that a graph must replay on new inputs. They run on the doubles, and on torch's GPU."""

import numpy as np

import bevel
from bevel.embedding import Collection, Table
from bevel.jagged import KeyedJagged


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def offsets(rng, segments, total):
    return np.concatenate([[0], np.sort(rng.integers(0, total, segments - 1)), [total]])


def convolve(*arrays):
    return bevel.deform.conv2d(*arrays, padding=1)


def attend(value, locations, weights):
    return bevel.deform.multi_scale_attention(value, [[3, 4], [2, 2]], locations, weights)


# Each is a function, and what makes its inputs.
CALLS = {
    "convolution": (
        convolve,
        lambda rng: [floats(rng, 2, 8, 5, 6), floats(rng, 2, 18, 5, 6), floats(rng, 8, 8, 3, 3)],
    ),
    "attention": (
        attend,
        lambda rng: [
            floats(rng, 1, 16, 2, 8),
            rng.random((1, 5, 2, 2, 3, 2), np.float32),
            floats(rng, 1, 5, 2, 2, 3),
        ],
    ),
    "segment sum": (
        bevel.jagged.segment_sum,
        lambda rng: [floats(rng, 9000), offsets(rng, 7, 9000)],
    ),
    "offsets": (bevel.jagged.lengths_to_offsets, lambda rng: [rng.integers(0, 9, 5000)]),
    "bags": (
        bevel.embedding.bag,
        lambda rng: [floats(rng, 50, 16), rng.integers(0, 50, 3000), offsets(rng, 3, 3000)[:-1]],
    ),
}


def check_call(gpu, name):
    """`gpu` has put, get, overwrite, and capture, which gives a call's result and its replay."""
    function, make = CALLS[name]
    rng = np.random.default_rng(0)
    inputs = [gpu.put(array) for array in make(rng)]
    result, replay = gpu.capture(lambda: function(*inputs))
    for _ in range(2):
        # What a graph had left in reused memory, these would spoil.
        convolve(*(gpu.put(floats(rng, *s)) for s in [(1, 4, 3, 3), (1, 2, 5, 5), (4, 4, 1, 1)]))
        arrays = make(rng)
        for there, array in zip(inputs, arrays, strict=True):
            gpu.overwrite(there, array)
        bevel.trim()
        replay()
        np.testing.assert_allclose(gpu.get(result), function(*arrays), 1e-4, 1e-3, err_msg=name)


def check_collection(gpu, count):
    """Its table of features is as long as `count` makes it."""
    rng = np.random.default_rng(0)
    rows, keys = floats(rng, count, 20, 8), [str(i) for i in range(count)]
    ids, lengths = rng.integers(0, 20, (2, 4 * count)), np.full(2 * count, 2)

    def look_up(put, values):
        tables = {key: Table.wrap(put(table)) for key, table in zip(keys, rows, strict=True)}
        collection = Collection(tables, dict(zip(keys, keys, strict=True)))
        batch = KeyedJagged(keys, values, put(lengths))
        return lambda: collection(batch)

    there = gpu.put(ids[0])
    call = look_up(gpu.put, there)
    result, replay = gpu.capture(call)
    gpu.overwrite(there, ids[1])
    replay()
    np.testing.assert_array_equal(gpu.get(result), look_up(np.asarray, ids[1])())


def check_step(gpu):
    """Each replay is a step."""
    rng = np.random.default_rng(0)
    rows, grad, lengths = floats(rng, 20, 8), floats(rng, 3, 8), np.array([4, 0, 5])
    ids = rng.integers(0, 20, (2, 9))
    there, rows_there, grad_there = gpu.put(ids[0]), gpu.put(rows), gpu.put(grad)
    ours, twin = (Collection({"t": Table.wrap(x)}, {"a": "t"}) for x in (rows_there, rows))
    batch = KeyedJagged(["a"], there, gpu.put(lengths))
    _, replay = gpu.capture(lambda: ours.step(batch, grad_there, bevel.embedding.SGD(0.1)))
    gpu.overwrite(rows_there, rows)
    for some in ids:
        gpu.overwrite(there, some)
        replay()
        twin.step(KeyedJagged(["a"], some, lengths), grad, bevel.embedding.SGD(0.1))
    np.testing.assert_array_equal(gpu.get(rows_there), rows)


def check_draws(gpu):
    ours, twin = bevel.random.Generator(3), bevel.random.Generator(3)
    x, noise, fixed = (gpu.put(np.ones(1000, np.float32)) for _ in range(3))

    def draw():
        bevel.random.rand(8, 40, out=fixed)
        ours.rand(out=noise)
        return ours.dropout(x, 0.5)[0]

    dropped, replay = gpu.capture(draw)
    for seed in (4, 5):
        ours.manual_seed(seed), twin.manual_seed(seed)
        for _ in range(2):
            replay()
            np.testing.assert_array_equal(gpu.get(noise), twin.rand(1000))
            np.testing.assert_array_equal(gpu.get(dropped), twin.dropout(gpu.get(x), 0.5)[0])
            np.testing.assert_array_equal(gpu.get(fixed), bevel.random.rand(8, 40, 1000)[0])
            assert ours.offset == twin.offset
