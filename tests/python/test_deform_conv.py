import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from deform_oracles import assert_all_close, conv_case, with_gradients
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, onnx_node_cases, run_onnx
from torchvision.ops import deform_conv2d

import bevel.torch
from bevel import deform


def through_bevel(tensors, window):
    bevel.torch.enable()
    bevel.torch.stats(reset=True)
    results = with_gradients(deform_conv2d, tensors, **window)
    for name in ("deform_conv2d", "_deform_conv2d_backward"):
        assert bevel.torch.stats()[f"torchvision::{name}"] == {"served": 1, "fell_back": 0}
    bevel.torch.disable()
    return results


def through_stock(tensors, window):
    return with_gradients(
        deform_conv2d, {name: t.double() for name, t in tensors.items()}, **window
    )


@st.composite
def layers(draw):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    groups, offset_groups = (
        draw(st.sampled_from([1, 1, 2, 3, 6])),
        draw(st.sampled_from([1, 1, 2, 3])),
    )
    channels = np.lcm(groups, offset_groups) * draw(st.sampled_from([1, 1, 3, 8, 16, 21]))
    kernel, dilation = pair(1, 3), pair(1, 2)
    return conv_case(
        int(channels),
        groups * draw(st.sampled_from([1, 2, 17, 70])),
        [(k - 1) * d + extra for k, d, extra in zip(kernel, dilation, pair(1, 9), strict=True)],
        kernel,
        groups,
        offset_groups,
        batch=draw(st.integers(1, 3)),
        masked=draw(st.booleans()),
        seed=draw(st.integers(0, 999)),
        dtype=draw(st.sampled_from([torch.float32, torch.float64])),
        stride=pair(1, 3),
        padding=pair(0, 3),
        dilation=dilation,
    )


@given(layers())
def test_values_and_all_gradients_match_torchvision(tier, case):
    assert_all_close(through_bevel(*case), through_stock(*case))


BIG_CASES = {
    "several waves": lambda: conv_case(16, 20, (30, 41), batch=2, padding=1),
    "many taps": lambda: conv_case(8, 9, (14, 14), (7, 7), offset_groups=2, padding=3),
    "wide planes": lambda: conv_case(400, 8, (9, 9), padding=1),
    "many outputs": lambda: conv_case(40, 600, (8, 9), padding=1),
    "narrow groups": lambda: conv_case(128, 32, (20, 21), offset_groups=16, padding=1),
    "depthwise": lambda: conv_case(120, 120, (35, 33), groups=120, offset_groups=2, padding=1),
    "depthwise, two outputs": lambda: conv_case(70, 140, (12, 12), (5, 5), groups=70),
}


@pytest.mark.parametrize("make", BIG_CASES.values(), ids=BIG_CASES)
def test_bits_are_the_same_with_any_number_of_threads(tier, make):
    case = make()
    first = through_bevel(*case)
    assert_all_close(first, through_stock(*case))
    for threads in (1, 2, 3, 8):
        bevel.set_num_threads(threads)
        assert all(map(torch.equal, through_bevel(*case), first))


def test_an_image_does_not_depend_on_its_batch(tier):
    tensors, window = conv_case(16, 20, (9, 11), batch=5, padding=1)
    one = tensors | {name: tensors[name][3:4] for name in ("input", "offset", "mask")}
    for alone, together in zip(
        through_bevel(one, window)[:1], through_bevel(tensors, window), strict=False
    ):
        assert torch.equal(alone, together[3:4])


def test_gradcheck():
    tensors, window = conv_case(
        6, 4, (4, 5), (2, 3), 2, 3, dtype=torch.float64, padding=1, stride=(1, 2)
    )
    tensors["offset"] += 0.01  # away from the kinks at whole positions
    bevel.torch.enable()
    assert torch.autograd.gradcheck(
        lambda *values: deform_conv2d(**dict(zip(tensors, values, strict=True)), **window),
        [tensor.requires_grad_() for tensor in tensors.values()],
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("groups", [1, 24])
def test_half_floats_round_only_at_the_end(tier, dtype, groups):
    case = conv_case(24, 48, (9, 10), groups=groups, offset_groups=3, dtype=dtype, padding=1)
    assert_all_close(through_bevel(*case), through_stock(*case), roundings=1)


def as_numpy(case):
    return {name: tensor.numpy() for name, tensor in case[0].items()} | case[1]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_give_the_same_bits(layout):
    arguments = as_numpy(conv_case(16, 10, (9, 11), offset_groups=2, batch=2, padding=1))
    awkward = {name: layout(a) if isinstance(a, np.ndarray) else a for name, a in arguments.items()}
    assert_array_equal(deform.conv2d(**awkward), deform.conv2d(**arguments))


def test_channels_last_stays_channels_last(tier):
    tensors, window = conv_case(16, 10, (9, 11), batch=2, padding=1)
    last = {
        n: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t
        for n, t in tensors.items()
    }
    y = deform.conv2d(**last, **window)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(y, deform.conv2d(**tensors, **window))
    assert deform.conv2d(**as_numpy((last, window))).strides[1] == 4
    assert all(map(torch.equal, through_bevel(last, window), through_bevel(tensors, window)))


@pytest.mark.parametrize("name", ["input", "offset", "mask", "cropped"])
def test_out_may_be_an_input_or_a_crop(name):
    arguments = as_numpy(conv_case(18, 9, (30, 31), padding=1))
    expected = deform.conv2d(**arguments)
    out = (
        np.zeros((1, 9, 32, 33), np.float32)[..., 1:-1, 1:-1]
        if name == "cropped"
        else arguments[name][:, -9:]
    )
    assert deform.conv2d(**arguments, out=out) is out
    assert_array_equal(out, expected)


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (12, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_packed_layer_gives_the_same_bits(tier, groups, offset_groups, dtype):
    tensors, window = conv_case(
        12, 24, (9, 8), (3, 2), groups, offset_groups, dtype=dtype, stride=2, padding=(2, 1)
    )
    expected = deform.conv2d(**tensors, **window)
    layer = deform.Conv2d(
        tensors["weight"], tensors["bias"], groups=groups, offset_groups=offset_groups, **window
    )
    tensors["weight"].zero_()
    assert torch.equal(
        copy.deepcopy(layer)(tensors["input"], tensors["offset"], tensors["mask"]), expected
    )
    with pytest.raises(ValueError, match="expected the layer's 12"):
        layer(tensors["input"][:, :6], tensors["offset"])
    arguments = tensors["input"], tensors["offset"]
    assert torch.equal(pickle.loads(pickle.dumps(layer))(*arguments), layer(*arguments))


@pytest.mark.parametrize("pads", [(0, 1, 2, 0), (3, 0, 0, 2)])
def test_asymmetric_padding_matches_onnxruntime(tier, pads):
    a = as_numpy(
        conv_case(8, 6, (7 + pads[0] + pads[2], 8 + pads[1] + pads[3]), groups=2, offset_groups=4)
    )
    a["input"] = a["input"][..., :7, :8].copy()
    inputs = [a[name] for name in ("input", "weight", "offset", "bias", "mask")]
    [expected] = run_onnx("DeformConv", inputs, ["float32"], pads=pads, group=2, offset_group=4)
    assert_allclose(deform.conv2d(**a, padding=pads), expected, atol=2e-5)


def test_the_cases_that_ship_with_onnx(tier, onnx_cases):
    import onnx

    assert len(onnx_cases) >= 4
    for case in onnx_cases:
        settings = {
            a.name: onnx.helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute
        }
        for inputs, [expected] in case.data_sets:
            arguments = dict(
                zip(["input", "weight", "offset", "bias", "mask"], inputs, strict=False)
            )
            assert_allclose(
                deform.conv2d(**arguments, padding=settings.get("pads", 0)), expected, rtol=1e-6
            )


@pytest.fixture(scope="module")
def onnx_cases():
    return onnx_node_cases("DeformConv")


def test_empty_sizes():
    tensors, window = conv_case(4, 3, (5, 5), batch=0, padding=1)
    y, _, _, grad_weight, grad_bias, _ = through_bevel(tensors, window)
    assert y.shape == (0, 3, 5, 5)
    assert grad_weight.abs().max() == grad_bias.abs().max() == 0
    a = as_numpy(conv_case(4, 3, (4, 4)))
    assert deform.conv2d(**a | {"weight": a["weight"][:0], "bias": None}).shape == (1, 0, 2, 2)
    only_padding = deform.conv2d(**a | {"input": a["input"][..., :0, :0]}, padding=2)
    assert_array_equal(only_padding[0, :, 0, 0], a["bias"])


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (
            {"input": zeros(4, 5, 5)},
            ValueError,
            r"input has shape \[4, 5, 5\], expected 4 dimensions",
        ),
        ({"input": zeros(1, 5, 5, 5)}, ValueError, "input has 5 channels in dimension 1"),
        ({"input": zeros(1, 8, 5, 5)}, ValueError, "2 groups, which do not divide the 3 outputs"),
        ({"input": zeros(1, 4, 2, 5), "stride": 2}, ValueError, "height of 2 with its padding"),
        ({"input": zeros(2, 4, 5, 5)}, ValueError, "offset has shape .* dimension 0 differs"),
        ({"offset": zeros(1, 17, 3, 3)}, ValueError, "offset has 17 channels"),
        ({"offset": zeros(1, 54, 3, 3)}, ValueError, "3 offset groups, which do not divide the 4"),
        ({"offset": zeros(1, 18, 3, 4)}, ValueError, "Ho, Wo.*dimension 3 differs"),
        ({"mask": zeros(1, 18, 3, 3)}, ValueError, "mask has shape .* dimension 1 differs"),
        ({"bias": zeros(4)}, ValueError, r"bias has shape \[4\], expected \[3\]"),
        ({"weight": zeros(3, 4, 0, 3)}, ValueError, "the kernel is 0 along the height"),
        ({"weight": zeros(3, 0, 3, 3)}, ValueError, "no input channels"),
        ({"out": zeros(1, 3, 3, 2)}, ValueError, "out has shape"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": (1, 1, 1)}, ValueError, "padding has 3 entries"),
        ({"padding": "same"}, TypeError, "padding is 'same'"),
        ({"stride": (1, 0)}, ValueError, "stride is 0 along the width"),
        ({"stride": 1.5}, TypeError, "stride is 1.5"),
        ({"dilation": 2**30}, ValueError, "dilation"),
        ({"offset": zeros(1, 18, 3, 3, dtype=float)}, TypeError, "offset has type float64"),
        ({"input": zeros(1, 4, 5, 5, dtype=np.uint8)}, TypeError, "input has type uint8"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    with pytest.raises(error, match=words):
        deform.conv2d(**as_numpy(conv_case(4, 3, (5, 5))) | change)


def test_too_many_pixels_are_refused_at_once():
    image = np.broadcast_to(np.float32(1), (1, 1, 2**16, 2**16))
    with pytest.raises(OverflowError, match="over 2\\^31 pixels"):
        deform.conv2d(image, zeros(1, 2, 1, 1), zeros(1, 1, 1, 1), stride=2**16)


def test_numpy_bfloat16():
    a = as_numpy(conv_case(4, 3, (5, 5)))
    y = deform.conv2d(**a | {"input": a["input"].astype(ml_dtypes.bfloat16)})
    assert y.dtype == ml_dtypes.bfloat16
    assert_allclose(y.astype(np.float32), deform.conv2d(**a), atol=0.1)


def test_an_infinite_weight_meets_no_padding(tier):
    """bfloat16 is multiplied in pairs, and planes of three channels have an odd depth."""
    x, offset = torch.ones(1, 69, 4, 4).bfloat16(), torch.zeros(1, 2 * 9 * 23, 2, 2).bfloat16()
    weight = torch.where(torch.eye(69 * 9, dtype=torch.bool), torch.inf, 1).bfloat16()
    assert bevel.deform.conv2d(x, offset, weight.view(-1, 69, 3, 3)).isposinf().all()
