"""Every kind of array that users have gives the result of a clean one."""

import subprocess
import sys
from pathlib import Path

import array_api_strict
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import LAYOUTS

from bevel.quantized import Linear, QTensor, quantize

X = np.random.default_rng(0).uniform(-9, 9, (3, 70, 130)).astype(np.float32)
CODES = quantize(X, 0.1, 100).values


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_of_inputs(tier, layout):
    assert_array_equal(quantize(layout(X), 0.1, 100).values, CODES)
    scale, zero_point, bias = np.linspace(0.1, 1, 70), np.arange(70), X[0, :, 0]
    clean = Linear(QTensor(CODES[0], scale, zero_point, 0), bias)
    awkward = Linear(QTensor(layout(CODES[0]), layout(scale), layout(zero_point), 0), layout(bias))
    assert_array_equal(awkward(layout(X)), clean(X))


@given(
    st.integers(0, 2**32 - 1),
    st.lists(st.sampled_from([1, 2, 5, 17, 67]), max_size=4),
    st.sampled_from(["float16", "float32", "float64"]),
)
def test_any_strides_in_and_out(tier, seed, shape, dtype):
    random = np.random.default_rng(seed)
    shape = [*shape[:3], *[2] * len(shape[3:])]

    def scrambled(element_type):
        order, steps = random.permutation(len(shape)), random.choice([1, 1, -1, 2], len(shape))
        memory = np.zeros(
            [shape[d] * abs(step) for d, step in zip(order, steps, strict=True)], element_type
        )
        return memory, memory[(*(slice(None, None, step) for step in steps), ...)].transpose(
            order.argsort()
        )

    (_, x), (memory, codes), (_, restored) = scrambled(dtype), scrambled("uint8"), scrambled(dtype)
    x[...] = random.integers(1, 256, shape)
    q = quantize(x, 1.0, 0, out=codes)
    assert q.values is codes
    assert_array_equal(codes, x)
    assert np.count_nonzero(memory) == codes.size
    assert_array_equal(q.dequantize(out=restored), x)


class Producer:
    """Speaks nothing but DLPack, in the form from before version 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self):
        return self.array.__dlpack__()


def test_a_result_is_of_the_kind_that_came_in():
    for x, kind in [
        (torch.tensor(X), torch.Tensor),
        (torch.nn.Parameter(torch.tensor(X)), torch.Tensor),
        (torch.tensor(X).permute(2, 0, 1).contiguous().permute(1, 2, 0), torch.Tensor),
        (torch._neg_view(torch.tensor(-X)), torch.Tensor),
        (array_api_strict.asarray(X), type(array_api_strict.asarray(X))),
        (Producer(X), np.ndarray),
        (X.tolist(), np.ndarray),
        (memoryview(X), np.ndarray),
    ]:
        q = quantize(x, 0.1, 100)
        assert type(q.values) is kind
        assert (q.shape, q.dtype) == (X.shape, "uint8")
        assert_array_equal(np.from_dlpack(q.values), CODES)


def test_bfloat16_from_numpy_and_torch():
    x = X.astype(ml_dtypes.bfloat16)
    expected = quantize(x.astype(np.float32), 0.1, 100).values
    assert_array_equal(quantize(x, 0.1, 100).values, expected)
    assert_array_equal(quantize(torch.tensor(X).bfloat16(), 0.1, 100).values, expected)


def test_parameters_and_types_as_other_libraries_give_them():
    for scale, zero_point, dtype in [
        (np.float32(0.1), np.uint8(100), np.uint8),
        (torch.tensor([0.1]), torch.tensor([100]), torch.uint8),
        (np.array(0.1), np.array(100), np.dtype("uint8")),
    ]:
        assert_array_equal(quantize(X, scale, zero_point, dtype).values, CODES)


def test_writing_to_a_tensor_is_seen_by_autograd():
    out, factor = torch.zeros(3), torch.ones(3, requires_grad=True)
    product = (out * factor).sum()
    QTensor(np.uint8([1, 2, 3]), 1.0, 0).dequantize(out=out)
    assert out.tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (None, TypeError, "x is a NoneType"),
        ("text", TypeError, "x has type"),
        (X.astype(complex), TypeError, "x has type complex128"),
        (X > 0, TypeError, "x has type bool"),
        (np.ma.masked_less(X, 0), ValueError, "masked"),
        (np.zeros([1] * 17), ValueError, "17 dimensions"),
        (torch.zeros([1] * 17), ValueError, "17 dimensions"),
        (torch.zeros(3, device="meta"), TypeError, "x cannot be shared"),
        (torch.eye(3).to_sparse(), TypeError, "x cannot be shared"),
        (np.broadcast_to(np.float32(1), (2**27, 2**27)), MemoryError, "allocate"),
        (torch.ones(1).expand(2**27, 2**27), MemoryError, "allocate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(x, error, words):
    with pytest.raises(error, match=words):
        quantize(x, 1.0, 0)


def test_what_cannot_be_written_is_named():
    q = QTensor(np.uint8([1, 2]), 1.0, 0)
    for out, error, words in [
        (LAYOUTS["read-only"](np.zeros(2)), ValueError, "out is read-only"),
        (LAYOUTS["byte-swapped"](np.zeros(2)), ValueError, "native byte order"),
        (torch.zeros(1).expand(2), ValueError, "overlap"),
        (torch.zeros(2, requires_grad=True), ValueError, "requires a gradient"),
        ([0.0, 0.0], TypeError, "out is a list"),
    ]:
        with pytest.raises(error, match=words):
            q.dequantize(out=out)
    with pytest.raises(TypeError, match="dtype='int8'"):
        quantize(np.zeros(2), 1.0, 0, "int8", out=np.zeros(2, np.uint8))


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor, Producer])
def test_calls_hold_no_references(wrap):
    array = X[0, 0].copy()
    x = wrap(array)
    before = sys.getrefcount(x), sys.getrefcount(array)
    for _ in range(10):
        quantize(x, 1.0, 0)
        with pytest.raises(ValueError, match="scale"):
            quantize(x, 0.0, 0)
    assert (sys.getrefcount(x), sys.getrefcount(array)) == before


def test_our_dlpack_structs_match_the_real_header(root):
    pairs = [
        *(
            ("dlpack_versioned", ours, "DLManagedTensorVersioned", theirs)
            for ours, theirs in [
                ("major", "version.major"),
                ("deleter", "deleter"),
                ("flags", "flags"),
                ("tensor", "dl_tensor"),
            ]
        ),
        ("dlpack_exchange", "older", "DLPackExchangeAPI", "header.prev_api"),
        ("dlpack_exchange", "allocate", "DLPackExchangeAPI", "managed_tensor_allocator"),
        ("dlpack_exchange", "current_stream", "DLPackExchangeAPI", "current_work_stream"),
        (
            "dlpack_exchange",
            "export_object",
            "DLPackExchangeAPI",
            "managed_tensor_from_py_object_no_sync",
        ),
    ]
    source = '#include "dlpack_abi.h"\n#include "ATen/dlpack.h"\n'
    source += "static_assert(DLPACK_READ_ONLY == DLPACK_FLAG_BITMASK_READ_ONLY);\n"
    source += "".join(
        "static_assert(offsetof({}, {}) == offsetof({}, {}));\n".format(*p) for p in pairs
    )
    folders = [root / "include", root / "python/extension", Path(torch.__file__).parent / "include"]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-", *(f"-I{f}" for f in folders)]
    assert subprocess.run(command, input=source, text=True, check=False).returncode == 0
