"""Runs the same call on FBGEMM's kernels and on Bevel's."""

import torch
from torch.utils._pytree import tree_flatten

import bevel.torch

LOOKUP = "int_nbit_split_embedding_codegen_lookup_function"


def take_counts():
    """The FBGEMM operators that were served, and those that fell back."""
    counts = bevel.torch.stats(reset=True)
    return [
        {
            name.removeprefix("fbgemm::")
            for name in counts
            if "fbgemm::" in name and counts[name][how]
        }
        for how in ("served", "fell_back")
    ]


def assert_identical(actual, expected):
    (ours, our_form), (theirs, their_form) = tree_flatten(actual), tree_flatten(expected)
    assert our_form == their_form
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert a is None or (
            a.requires_grad == b.requires_grad and a.is_contiguous() >= b.is_contiguous()
        )


def compare(call, fell_back=(), check=assert_identical):
    """Returns the operators that were served."""
    bevel.torch.disable()
    expected = call()
    bevel.torch.enable()
    take_counts()
    check(call(), expected)
    served, declined = take_counts()
    assert declined == set(fell_back)
    return served


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def offsets_of(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0, dtype=lengths.dtype)])
