"""Each family at ten times its usual size, and past 2^31 elements where its own file has no such
test. None needs more than 6 GB."""

import ctypes
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bevel
from bevel import deform, embedding, jagged, memory
from bevel import quantized as q

pytestmark = pytest.mark.large


def floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def integers(limit, count):
    return np.random.default_rng(0).integers(limit, size=count)


def codes(*shape):
    return q.QTensor(np.random.default_rng(0).integers(-50, 50, shape, np.int8), 0.1, 0)


def attention(n):
    samples = (1, 4000 * n, 8, 1, 16)
    value = floats(1, 4000 * n, 8, 32)
    arguments = value, np.array([[50, 80 * n]]), floats(*samples, 2), floats(*samples)
    return partial(deform.multi_scale_attention, *arguments)


def training(n):
    rows, bags = 200_000 * n, 8192 * n
    table = embedding.Table.random(rows, 64, seed=0)
    batch = jagged.KeyedJagged(["f"], integers(rows, 20 * bags), np.full(bags, 20))
    collection = embedding.Collection({"t": table}, {"f": "t"})
    return partial(collection.step, batch, floats(bags, 64), embedding.RowwiseAdagrad(0.1))


def lookup(n):
    table = embedding.Table.random(500_000 * n, 64, "int8", seed=0)
    ids = integers(500_000 * n, 400_000 * n)
    return partial(embedding.bag, table, ids, np.arange(0, len(ids), 20))


def selection(n):
    lengths = integers(20, 400_000 * n)
    return partial(
        jagged.index_select, floats(lengths.sum()), lengths, integers(len(lengths), len(lengths))
    )


def bucketizing(n):
    lengths = integers(20, 100_000 * n).reshape(10, -1)
    ids = integers(8000, lengths.sum())
    return partial(jagged.block_bucketize, ids, lengths, np.full(10, 1000), 8)


JOBS = {
    "linear": lambda n: partial(q.Linear(codes(1024, 1024)), floats(512 * n, 1024)),
    "conv": lambda n: partial(q.Conv2d(codes(64, 64, 3, 3)), codes(2, 64, 112 * n, 112), 1.0, 0),
    "softmax": lambda n: partial(q.softmax, codes(64, 100_000 * n), 1, 0.01, 0),
    "topk": lambda n: partial(q.topk, codes(4, 1_000_000 * n), 100_000 * n),
    "deformable conv": lambda n: partial(
        deform.conv2d, floats(1, 64, 100 * n, 100), floats(1, 18, 100 * n, 100),
        floats(64, 64, 3, 3), padding=1,
    ),
    "attention": attention,
    "selection": selection,
    "bucketizing": bucketizing,
    "random": lambda n: partial(bevel.random.Generator(0).randn, 10_000_000 * n),
    "lookup": lookup,
    "training": training,
    "memory": lambda n: partial(memory.empty, 50_000_000 * n, "uint8"),
}  # fmt: skip


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def cost(call):
    """The least processor time of three calls, and how far they raise the peak of memory."""
    bevel.trim()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would use pages that are counted already
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, times = status_bytes("VmRSS"), []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times), status_bytes("VmHWM") - before


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_size_costs_in_proportion(name):
    """The bound on time allows for leaving the caches. Quadratic growth would give 100."""
    bevel.set_num_threads(1)
    (seconds, peak), (more_seconds, higher_peak) = cost(JOBS[name](1)), cost(JOBS[name](10))
    print(f"{name}: {seconds:.3f} to {more_seconds:.3f} s, {peak >> 20} to {higher_peak >> 20} MiB")
    assert more_seconds < 30 * seconds
    assert higher_peak < 12 * peak + (16 << 20)


# The results below have ROWS x 1024 elements, and only the last row differs from the first.
ROWS = 2**21 + 1


def assert_rows(result, usual, last):
    assert result.shape == (ROWS, 1024)
    assert result[:-1].min() == result[:-1].max() == usual
    assert_array_equal(result[-1], last)


def ones_then_threes(width, dtype):
    x = np.ones((ROWS, width), dtype)
    x[-1] = 3
    return x


def test_layers_write_past_2_31_elements():
    x = q.QTensor(ones_then_threes(4, np.uint8), 1.0, 0)
    weight = np.ones((1024, 4), np.int8)
    assert_rows(q.Linear(q.QTensor(weight, 1.0, 0))(x, 1.0, 0).values, 4, 12)
    assert_rows(q.matmul(x, q.QTensor(weight.T, 1.0, 0), 1.0, 0).values, 4, 12)
    conv = q.Conv1d(q.QTensor(weight[..., None], 1.0, 0))
    assert_rows(conv(q.QTensor(x.values.T[None], 1.0, 0), 1.0, 0).values[0].T, 4, 12)


def test_layers_read_past_2_31_elements():
    x = ones_then_threes(1024, np.uint8)
    linear = q.Linear(q.QTensor(np.ones((1, 1024), np.int8), 1.0, 0))
    assert_array_equal(linear(q.QTensor(x, 1.0, 0), 1024.0, 0).values[:, 0], x[:, 0])
    depthwise = q.Conv1d(q.QTensor(np.full((1024, 1, 1), 2, np.int8), 1.0, 0), groups=1024)
    assert_rows(depthwise(q.QTensor(x.T[None], 1.0, 0), 1.0, 0).values[0].T, 2, 6)


def bits(value):
    return np.float16(value).view(np.uint16)  # since NumPy is slow on float16


def test_deformable_operators_write_past_2_31_elements():
    x = ones_then_threes(1, np.float16)
    out = np.empty((ROWS, 1024), np.float16)
    offset, weight = np.zeros((1, 2, 1, ROWS), np.float16), np.full((1024, 1, 1, 1), 2, np.float16)
    deform.conv2d(x.T[None, :, None], offset, weight, out=out.T[None, :, None])
    assert_rows(out.view(np.uint16), bits(2), bits(6))
    value, centres = np.ones((1, 1, 1, 1024), np.float16), np.full((1, ROWS, 1, 1, 1, 2), 0.5)
    weights = x.reshape(1, ROWS, 1, 1, 1)
    deform.multi_scale_attention(value, [[1, 1]], np.float16(centres), weights, out=out[None])
    assert_rows(out.view(np.uint16), bits(1), bits(3))


def test_a_lookup_writes_past_2_31_elements():
    table = np.repeat(np.arange(4, dtype=np.float16), 1024).reshape(4, 1024)
    out = np.empty((ROWS, 1024), np.float16)
    embedding.bag(table, ones_then_threes(1, np.int32), out=out)
    assert_rows(out.view(np.uint16), bits(1), bits(3))


def test_a_region_and_a_file_past_2_31_elements(tmp_path):
    x = memory.empty((ROWS, 1024), "uint8")
    assert memory.residency(x) == 1
    x[0] = 3
    bevel.io.save(tmp_path / "large", {"x": x[::-1]})
    del x
    try:
        assert_rows(bevel.io.load(tmp_path / "large", "copy").arrays["x"], 0, 3)
    finally:
        (tmp_path / "large").unlink()
