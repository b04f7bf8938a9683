"""Inputs that broke other implementations of deformable convolution."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from processes import python_output
from torchvision.ops import DeformConv2d, deform_conv2d

import bevel.torch
from bevel import deform

A = torch.arange(1.0, 10).reshape(1, 1, 3, 3)


@pytest.fixture(autouse=True)
def _served():
    bevel.torch.enable()
    bevel.torch.stats(reset=True)
    yield
    assert not any(counts["fell_back"] for counts in bevel.torch.stats().values())


def probe(dy, dx, image=A):
    """The sample at (dy, dx), and the gradients of its offset, its mask and the image."""
    offset = torch.tensor([float(dy), float(dx)]).reshape(1, 2, 1, 1)
    leaves = [t.clone().requires_grad_() for t in (offset, torch.ones(1, 1, 1, 1), image)]
    y = deform_conv2d(leaves[2], leaves[0], torch.ones(1, 1, 1, 1), stride=3, mask=leaves[1])
    return y.item(), *(g.flatten().tolist() for g in torch.autograd.grad(y, leaves))


def all_ones(shape, outputs, kernel):
    x = torch.ones(shape, requires_grad=True)
    offset = torch.zeros(1).expand(shape[0], 2 * kernel**2, *shape[2:])
    return x, deform_conv2d(
        x, offset, torch.ones(outputs, shape[1], kernel, kernel), padding=kernel // 2
    )


def test_many_channels_and_images():
    """vision#2997"""
    _, y = all_ones((16, 256, 26, 20), 256, 3)
    assert (y[..., ::25, ::19] == 1024).all()
    assert (y[..., 0, 1:-1] == 1536).all()
    assert (y[..., 1:-1, 1:-1] == 2304).all()


def test_a_long_grid_twice():
    """vision#2598"""
    for _ in range(2):
        x, y = all_ones((8, 9, 1000, 110), 9, 3)
        y.sum().backward()
        assert (y[..., 1:-1, 1:-1] == 81).all()
        assert (x.grad[..., 1:-1, 1:-1] == 81).all()


def test_more_than_2_to_the_31_columns_in_little_memory():
    """vision#4269"""
    source = """
import numpy as np, bevel
bevel.set_num_threads(2)
x, weight = np.ones((1, 64, 832, 832), np.float32), np.ones((1, 64, 7, 7), np.float32)
offset = np.broadcast_to(np.float32(0), (1, 98, 832, 832))
def resident(): return int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024
before = resident()
y = bevel.deform.conv2d(x, offset, weight, padding=3)[0, 0]
assert (y[3:-3, 3:-3] == 3136).all() and (y[::831, ::831] == 1024).all()
assert resident() - before < x.nbytes + y.nbytes + 16e6
"""
    python_output(source)


def test_offset_gradients_at_whole_positions(tier):
    """vision#6885"""
    assert probe(-1, 0)[:2] == (0, [1, 0])
    assert probe(1, 1)[1] == [3, 1]
    assert probe(2, 2)[1] == [-9, -9]
    assert probe(3, 1)[1] == [0, 0]


def test_zero_offsets_are_ordinary_convolution_with_or_without_a_mask(tier):
    """vision#5594 and vision#7632"""
    gradients = []
    for mask in (None, torch.ones(1, 9, 3, 3)):
        x = A.clone().requires_grad_()
        y = deform_conv2d(x, torch.zeros(1, 18, 3, 3), torch.ones(1, 1, 3, 3), padding=1, mask=mask)
        assert y[0, 0].tolist() == [[12, 21, 16], [27, 45, 33], [24, 39, 28]]
        gradients += torch.autograd.grad(y.sum(), x)
    assert torch.equal(*gradients)
    torch.manual_seed(0)
    x, weight = torch.randn(2, 16, 9, 9), torch.randn(8, 16, 3, 3)
    assert_allclose(
        deform.conv2d(x, torch.zeros(2, 18, 7, 7), weight), torch.conv2d(x, weight), atol=3e-5
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_quarter_pixels_survive_far_from_the_origin(tier, dtype):
    """tt-xla#2459"""
    row, offset = (torch.arange(600) % 2).reshape(1, 1, 1, 600), torch.zeros(1, 2, 1, 600)
    offset[:, 1] = 0.25
    y = deform_conv2d(row.to(dtype), offset.to(dtype), torch.ones(1, 1, 1, 1, dtype=dtype))
    assert y.flatten()[512:514].tolist() == [0.25, 0.75]


def test_the_border_blends_with_zero(tier):
    """tvm#7397"""
    assert [probe(*at)[0] for at in [(2.5, 1), (-0.5, 0), (3, 1), (0.5, 0.25)]] == [4, 0.5, 0, 2.75]


def test_the_mask_does_not_scale_the_bias(tier):
    """openvino#24346"""
    y = deform_conv2d(
        A, torch.zeros(1, 2, 3, 3), torch.ones(1, 1, 1, 1), torch.ones(1), mask=A * 0 + 0.5
    )
    assert torch.equal(y, A / 2 + 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_export_gives_one_deformconv_node(tmp_path, dynamo, masked):
    """pytorch#185195"""
    torch.manual_seed(0)
    model = DeformConv2d(8, 8, 3, padding=(1, 2), dilation=(1, 2)).eval()
    inputs = (torch.randn(2, 8, 12, 12), torch.randn(2, 36, 12, 12), torch.rand(2, 18, 12, 12))[
        : 2 + masked
    ]
    path = str(tmp_path / "model.onnx")
    bevel.torch.export_onnx(model, inputs, path, dynamo=dynamo)
    [node] = [node for node in onnx.load(path).graph.node if node.op_type == "DeformConv"]
    assert onnx.helper.get_node_attr_value(node, "offset_group") == 2
    session = onnxruntime.InferenceSession(path)
    feed = {slot.name: np.asarray(x) for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_allclose(session.run(None, feed)[0], model(*inputs).detach(), atol=1e-5)


@pytest.mark.parametrize("wild", [math.nan, math.inf, -math.inf, 3e9, -3e9, 1e30, 2.0**31])
def test_wild_offsets_sample_nothing_and_pass_no_gradient(tier, wild):
    for at in [(wild, 0), (0, wild), (wild, wild)]:
        assert probe(*at) == (0, [0, 0], [0], [0] * 9)


def test_an_infinite_pixel_reaches_only_its_neighbours(tier):
    image = A.clone()
    image[0, 0, 0, 0] = math.inf
    assert probe(9, 9, image)[:2] == (0, [0, 0])
    assert probe(-1, 0, image)[0] == 0
    assert probe(1.5, 1.5, image)[0] == 7
