"""A message names what the caller passed, also where the library knows it by another name."""

import re

import numpy as np
import pytest

from bevel import deform, embedding, jagged
from bevel import quantized as q


def ones(*shape):
    return np.ones(shape, np.float32)


X = q.quantize(ones(2, 4, 3), 0.1, 0)


@pytest.mark.parametrize(
    ("call", "start"),
    [
        (lambda: q.quantize(ones(2), 0.1, 0, "float32"), "dtype is float32, expected uint8 or"),
        (lambda: q.quantize(ones(2), 0.1, 0, None, out=ones(2)), "out has type float32"),
        (lambda: X.dequantize("int8"), "dtype is int8"),
        (lambda: q.requantize(X, 0.1, 0, "float32"), "dtype "),
        (lambda: jagged.lengths_to_offsets([1], "float32"), "dtype is float32"),
        (lambda: embedding.lookup(ones(2, 2), [0], dtype="int8"), "dtype is int8"),
        (lambda: q.batch_norm(X, ones(3), ones(4), 0.1, 0), "running_mean has shape [3]"),
        (lambda: q.group_norm(X, 3, 0.1, 0), "num_groups is 3"),
        (lambda: q.group_norm(X, None, 0.1, 0), "num_groups is None"),
        (lambda: q.instance_norm(X, 0.1, 0, eps=-1), "eps is -1"),
        (lambda: q.softmax(X, 3, 0.1, 0), "dim is 3"),
        (lambda: q.cat([X, X], 3), "dim is 3"),
        (lambda: q.fake_quantize_backward(ones(2), ones(2), 0.1, 0, out=ones(3)), "out has shape"),
        (
            lambda: deform.dcn_v3(ones(1, 3, 3, 4), ones(1, 2, 1, 18), ones(1, 1, 1, 9)),
            "the offsets have [N, Ho, Wo] = [1, 2, 1], but input and the window give [1, 1, 1]",
        ),
        (
            lambda: deform.dcn_v3(ones(1, 3, 3, 4), ones(1, 1, 1, 18), ones(1, 2, 1, 9)),
            "mask has [N, Ho, Wo] = [1, 2, 1]",
        ),
        (lambda: embedding.Optimizer(0.1), "Optimizer is a base class"),
    ],
)
def test_a_message_begins_with_the_callers_argument(call, start):
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(start)}"):
        call()
