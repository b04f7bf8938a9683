"""Deformable attention, DCNv3 and DCNv4."""

import deform_oracles
import numpy as np
import pytest
import torch
from deform_oracles import assert_all_close, with_gradients
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import LAYOUTS

import bevel.torch
from bevel import deform

sides = st.tuples(st.integers(1, 9), st.integers(1, 9))
widths = st.sampled_from([1, 5, 8, 16, 32, 75])
dtypes = st.sampled_from([torch.float32, torch.float64])


def doubles(tensors):
    return {name: tensor.double() for name, tensor in tensors.items()}


def attention_case(sizes, batch=2, queries=7, heads=2, dim=8, points=4, dtype=torch.float32):
    torch.manual_seed(0)
    shape = batch, queries, heads, len(sizes), points
    return {
        "value": torch.randn(batch, sum(h * w for h, w in sizes), heads, dim, dtype=dtype),
        # Odd multiples of 1/256: exact in float32, and never on a kink at these sizes.
        "locations": ((2 * torch.randint(-20, 148, (*shape, 2)) + 1) / 256).to(dtype),
        "weights": torch.randn(shape, dtype=dtype),
    }


@given(
    st.lists(sides, min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 90),
    st.integers(1, 3),
    widths,
    st.integers(1, 6),
    dtypes,
)
def test_attention_matches_grid_sample(tier, sizes, batch, queries, heads, dim, points, dtype):
    tensors = attention_case(sizes, batch, queries, heads, dim, points, dtype)
    assert_all_close(
        with_gradients(bevel.torch.multi_scale_attention, tensors, spatial_shapes=sizes),
        with_gradients(deform_oracles.attention, doubles(tensors), sizes=sizes),
    )


def test_attention_has_the_same_bits_with_any_number_of_threads(tier):
    sizes = [(20, 30), (7, 9)]
    tensors = attention_case(sizes, queries=1500, heads=1, dim=64)
    runs = []
    for threads in (1, 2, 5):
        bevel.set_num_threads(threads)
        runs.append(
            with_gradients(bevel.torch.multi_scale_attention, tensors, spatial_shapes=sizes)
        )
        assert all(map(torch.equal, runs[0], runs[-1]))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_attention_takes_any_layout(layout):
    sizes = [(4, 5), (2, 3)]
    arrays = {name: t.numpy() for name, t in attention_case(sizes).items()} | {
        "spatial_shapes": np.int32(sizes)
    }
    expected = deform.multi_scale_attention(**arrays)
    assert_array_equal(
        deform.multi_scale_attention(**{n: layout(a) for n, a in arrays.items()}), expected
    )


@pytest.mark.parametrize("empty", ["batch", "queries", "heads", "dim", "points"])
def test_attention_with_an_empty_size(empty):
    tensors = attention_case([(2, 3)], **{empty: 0})
    for result in with_gradients(
        bevel.torch.multi_scale_attention, tensors, spatial_shapes=[(2, 3)]
    ):
        assert not result.any()


def test_attention_ignores_wild_locations(tier):
    tensors = attention_case([(2, 3)])
    tensors["locations"][..., 0] = torch.tensor([torch.nan, torch.inf, -3e38, 1e9])
    for result in with_gradients(
        bevel.torch.multi_scale_attention, tensors, spatial_shapes=[(2, 3)]
    ):
        assert not result.any()


def test_attention_names_bad_arguments():
    tensors = attention_case([(4, 5), (2, 3)]) | {"spatial_shapes": [(4, 5), (2, 3)]}
    for change, error, words in [
        ({"spatial_shapes": [(4, 5), (2, 2)]}, ValueError, "add up to 24 pixels, but value has 26"),
        ({"spatial_shapes": [(4, 5), (-2, -3)]}, ValueError, r"spatial_shapes\[1\]\[0\] is -2"),
        ({"spatial_shapes": [(2, 13)]}, ValueError, "for each level of locations"),
        ({"spatial_shapes": np.ones((2, 2))}, TypeError, "spatial_shapes has type float64"),
        ({"locations": tensors["locations"][:, :, :1]}, ValueError, "heads.*dimension 2 differs"),
        ({"weights": tensors["weights"][..., :3]}, ValueError, "weights has shape"),
    ]:
        with pytest.raises(error, match=words):
            deform.multi_scale_attention(**tensors | change)


def dcn_case(
    size, kernel, stride, padding, dilation, groups, width, remove_center, dtype=torch.float32
):
    torch.manual_seed(0)
    size = [(k - 1) * d + extra for k, d, extra in zip(kernel, dilation, size, strict=True)]
    out = torch.conv2d(
        torch.ones(1, 1, *size), torch.ones(1, 1, *kernel), None, stride, padding, dilation
    ).shape[2:]
    samples = groups * (kernel[0] * kernel[1] - remove_center)
    return {
        "input": torch.randn(2, *size, groups * width, dtype=dtype),
        "offset": ((2 * torch.randint(-20, 20, (2, *out, 2 * samples)) + 1) / 16).to(dtype),
        "mask": torch.randn(2, *out, samples, dtype=dtype),
    }


def pack_v4(offset, mask, groups):
    packed = torch.cat(
        [offset.unflatten(3, (groups, -1)), mask.unflatten(3, (groups, -1))], 4
    ).flatten(3)
    return torch.nn.functional.pad(packed, (0, -packed.shape[3] % 8), value=torch.nan)


@given(
    sides,
    st.sampled_from([(3, 3), (1, 3), (5, 5), (2, 3)]),
    st.sampled_from([(1, 1), (2, 1)]),
    st.sampled_from([(0, 0), (1, 2)]),
    st.sampled_from([(1, 1), (1, 2)]),
    st.integers(1, 3),
    widths,
    st.sampled_from([1.0, 2.0, 0.5]),
    st.booleans(),
    dtypes,
)
def test_dcn_matches_grid_sample(
    tier, size, kernel, stride, padding, dilation, groups, width, scale, remove_center, dtype
):
    remove_center &= kernel != (2, 3)
    settings = kernel, stride, padding, dilation, groups, scale, remove_center
    tensors = dcn_case(size, *settings[:5], width, remove_center, dtype)
    v3 = with_gradients(lambda **t: bevel.torch.dcn_v3(*t.values(), *settings), tensors)
    assert_all_close(
        v3,
        with_gradients(lambda **t: deform_oracles.dcn(*t.values(), *settings), doubles(tensors)),
        64 if dtype == torch.float64 else 16,
    )

    def as_v4(input, offset, mask):
        return bevel.torch.dcn_v4(input, pack_v4(offset, mask, groups), *settings)

    assert all(map(torch.equal, with_gradients(as_v4, tensors), v3))
    x, offset, mask = (tensor.numpy() for tensor in tensors.values())
    assert_array_equal(deform.dcn_v3(x, offset, mask, *settings), v3[0])
    assert_array_equal(
        deform.dcn_v4(x, pack_v4(tensors["offset"], tensors["mask"], groups).numpy(), *settings),
        v3[0],
    )


def test_dcn_names_bad_arguments():
    tensors = dcn_case((3, 3), (3, 3), (1, 1), (0, 0), (1, 1), 2, 4, False) | {"groups": 2}
    for change, words in [
        ({"groups": 4}, r"offset has shape \[2, 3, 3, 36\], expected \[N, Ho, Wo, 72\]"),
        ({"groups": 0}, "groups is 0"),
        ({"padding": 1}, r"the offsets have .* the window give \[2, 5, 5\]"),
        ({"input": tensors["input"][..., :7]}, "do not divide the 7 channels"),
        ({"offset_scale": np.nan}, "offset_scale is nan"),
        ({"kernel_size": (5, 2), "remove_center": True}, "odd sizes"),
    ]:
        with pytest.raises(ValueError, match=words):
            deform.dcn_v3(**tensors | change)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wanted", [(0, 1, 2), (1,)])
def test_gradcheck_compile_and_partial_gradients(wanted):
    sizes = [(3, 4), (2, 2)]
    for function, tensors in [
        (
            lambda v, *rest: bevel.torch.multi_scale_attention(v, sizes, *rest),
            attention_case(sizes, 1, 3, 2, 3, 2, torch.float64),
        ),
        (
            lambda *t: bevel.torch.dcn_v3(*t, padding=1),
            dcn_case((1, 1), (3, 3), (1, 1), (1, 1), (1, 1), 1, 2, False, torch.float64),
        ),
    ]:
        inputs = [tensor.requires_grad_(i in wanted) for i, tensor in enumerate(tensors.values())]
        assert torch.autograd.gradcheck(function, inputs)
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        gradients = [
            torch.autograd.grad(f(*inputs).sum(), inputs[1])[0] for f in (function, compiled)
        ]
        assert torch.equal(*gradients)


def test_empty_attention_takes_no_time_however_vast_its_other_sizes():
    shapes = (1, 4, 0, 8), (1, 2**40, 0, 1, 2**16, 2), (1, 2**40, 0, 1, 2**16)
    value, locations, weights = (np.empty(shape, np.float32) for shape in shapes)
    arguments = value, np.array([[2, 2]]), locations, weights
    out = deform.multi_scale_attention(*arguments)
    gradients = bevel._native.attention_backward(out, *arguments, (True,) * 3)
    assert tuple(gradient.shape for gradient in gradients) == shapes
