"""The deformable operators on a GPU, against torchvision and torch on the CPU."""

import os
import pickle

import deform_oracles as oracles
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torchvision.ops import deform_conv2d

import bevel.torch
from bevel import _native, deform
from bevel._windows import window
from bevel.gpu import to_device
from bevel.torch._deform import allows_tf32

NAMES = ("input", "offset", "mask", "weight", "bias")
TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}


def up(tensor, gpu):
    return to_device(tensor.float().numpy().astype(TYPES[tensor.dtype]), gpu)


def down(array):
    dtype = next(theirs for theirs, ours in TYPES.items() if ours == array.dtype)
    return torch.from_numpy(array.to_host().astype(np.float32)).to(dtype)


def backward(grad, arrays, wanted=NAMES, stride=1, padding=0, dilation=1, tf32=False):
    inputs = (arrays.get(name) for name in NAMES[:4])
    flags = tuple(name in wanted for name in NAMES)
    gradients = _native.conv2d_backward(
        grad, *inputs, window(stride, padding, dilation), flags, tf32
    )
    return dict(zip(NAMES, gradients, strict=True))


def stock(tensors, grad, **settings):
    leaves = {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}
    y = deform_conv2d(**leaves, **settings)
    return [y.detach(), *torch.autograd.grad(y, list(leaves.values()), grad.double())]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "layer",
    [
        {"channels": 12, "outputs": 10, "groups": 2, "offset_groups": 3, "stride": (2, 1)},
        {"channels": 8, "outputs": 16, "groups": 8, "masked": False, "dilation": 2},
    ],
)
def test_convolution_and_its_gradients(gpu, layer, dtype):
    tensors, settings = oracles.conv_case(size=(7, 6), batch=2, padding=1, dtype=dtype, **layer)
    arrays = {name: up(tensor, gpu) for name, tensor in tensors.items()}
    y = deform.conv2d(**arrays, **settings)
    assert y.device == gpu
    grad = torch.randn(y.shape).to(dtype)
    gradients = backward(up(grad, gpu), arrays, **settings)
    actual = [down(y), *(down(gradients[name]) for name in tensors)]
    oracles.assert_all_close(
        actual, stock(tensors, grad, **settings), 16 if dtype == torch.float32 else 1
    )
    for name in tensors:
        alone = backward(up(grad, gpu), arrays, [name], **settings)
        assert torch.equal(down(alone[name]), down(gradients[name]))


def test_tf32_rounds_each_factor_and_only_when_it_is_allowed(gpu, monkeypatch):
    if gpu.startswith("hip"):
        pytest.skip("the emulation is checked on OpenCL")
    monkeypatch.setenv("BEVEL_GPU_EMULATE_TENSOR_CORES", "1")
    tensors, _ = oracles.conv_case(40, 20, (5, 7), (1, 1), masked=False)
    tensors["offset"].zero_()  # so that the samples are the input
    arrays = {name: up(tensor, gpu) for name, tensor in tensors.items()}
    layer = deform.Conv2d(arrays["weight"], arrays["bias"])

    def rounded(x):
        return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    for tf32 in (True, False):
        factors = [rounded(x) if tf32 else x for x in (tensors["input"], tensors["weight"])]
        expected = torch.conv2d(*(x.double() for x in (*factors, tensors["bias"])))
        y = down(deform.conv2d(**arrays, tf32=tf32))
        oracles.assert_all_close([y], [expected])
        assert torch.equal(down(layer(arrays["input"], arrays["offset"], tf32=tf32)), y)


def test_tf32_follows_torch_s_matrix_products():
    before = torch.get_float32_matmul_precision()
    try:
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            assert allows_tf32() == (precision == "high")
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_channels_last_layer_of_several_waves(gpu):
    tensors, settings = oracles.conv_case(32, 4, (30, 40), batch=2, offset_groups=2, padding=1)
    del tensors["bias"]
    grad = torch.randn(2, 4, 30, 40)
    arrays = {
        name: up(tensor.permute(0, 2, 3, 1).contiguous(), gpu).transpose(0, 3, 1, 2)
        for name, tensor in tensors.items()
    }
    gradients = backward(up(grad, gpu), arrays, **settings)
    actual = [deform.conv2d(**arrays, **settings), *(gradients[name] for name in tensors)]
    oracles.assert_all_close([down(array) for array in actual], stock(tensors, grad, **settings))


def test_an_image_does_not_depend_on_its_batch(gpu):
    tensors, settings = oracles.conv_case(64, 4, (4, 3), batch=3, padding=1)
    arrays = {name: up(tensor, gpu) for name, tensor in tensors.items()}
    grad = up(torch.randn(3, 4, 4, 3) * torch.tensor([1e12, 1, 1e-3])[:, None, None, None], gpu)
    middle = {name: a[1:2] if name in NAMES[:3] else a for name, a in arrays.items()}
    whole, part = (down(deform.conv2d(**a, **settings)) for a in (arrays, middle))
    assert torch.equal(whole[1:2], part)
    whole, part = backward(grad, arrays, **settings), backward(grad[1:2], middle, **settings)
    assert all(torch.equal(down(whole[name])[1:2], down(part[name])) for name in NAMES[:3])


def test_a_packed_layer_takes_crops_and_reversed_views(gpu):
    tensors, _ = oracles.conv_case(4, 4, (6, 7), padding=1)
    x, offset, weight, bias, mask = tensors.values()
    layer = deform.Conv2d(up(weight.flip(0, 3), gpu)[::-1, :, :, ::-1], up(bias, gpu), padding=1)
    crop = up(torch.nn.functional.pad(x, (1, 2)), gpu)[..., 1:-2]
    canvas = up(torch.zeros(1, 4, 6, 9), gpu)
    layer = pickle.loads(pickle.dumps(layer))
    layer(crop, up(offset.flip(1), gpu)[:, ::-1], up(mask, gpu), out=canvas[..., 2:])
    expected = torch.nn.functional.pad(deform_conv2d(**tensors, padding=1), (2, 0))
    oracles.assert_all_close([down(canvas)], [expected])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_coordinates_of_halves_are_float32(gpu, dtype):
    offset = np.zeros((1, 2, 1, 600))
    offset[:, 1] = 0.25
    arrays = (np.arange(600).reshape(1, 1, 1, 600) % 2, offset, np.ones((1, 1, 1, 1)))
    y = deform.conv2d(*(to_device(a.astype(dtype), gpu) for a in arrays))
    assert y.to_host()[0, 0, 0, 512:514].tolist() == [0.25, 0.75]


@pytest.mark.parametrize(("batch", "outputs", "groups"), [(0, 2, 1), (0, 2, 2), (1, 0, 1)])
def test_empty_convolutions_have_zero_gradients(gpu, batch, outputs, groups):
    shapes = (batch, 2, 3, 3), (batch, 2, 3, 3), (batch, 1, 3, 3), (outputs, 2 // groups, 1, 1)
    arrays = {n: up(torch.ones(s), gpu) for n, s in zip(NAMES[:4], shapes, strict=True)}
    y = deform.conv2d(**arrays)
    assert y.shape == (batch, outputs, 3, 3)
    assert not any(g.to_host().any() for g in backward(y, arrays).values())


@pytest.mark.parametrize(
    ("sizes", "queries"), [([(3, 4), (2, 2)], 5), ([(3, 4), (2, 2)], 0), ([(0, 3), (2, 2)], 2)]
)
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_attention_takes_its_levels_from_either_side(gpu, sizes, queries, index_type):
    torch.manual_seed(0)
    value = torch.randn(2, sum(h * w for h, w in sizes), 2, 8)
    locations, weights = torch.rand(2, queries, 2, 2, 3, 2), torch.rand(2, queries, 2, 2, 3)
    grad, levels = torch.randn(2, queries, 16), np.array(sizes, index_type)
    on_cpu = (value, levels, locations, weights)
    expected = [
        deform.multi_scale_attention(*on_cpu),
        *_native.attention_backward(grad, *on_cpu, (True,) * 3),
    ]
    for given in levels, to_device(levels, gpu):
        arrays = (up(value, gpu), given, up(locations, gpu), up(weights, gpu))
        gradients = _native.attention_backward(up(grad, gpu), *arrays, (True,) * 3)
        actual = [deform.multi_scale_attention(*arrays), *gradients]
        oracles.assert_all_close([down(array) for array in actual], expected)


def test_dcn_v4(gpu):
    torch.manual_seed(0)
    x, packed = torch.randn(2, 4, 5, 8), torch.randn(2, 4, 5, 56)
    offset, mask = packed[..., :54].unflatten(3, (2, 27)).split([18, 9], -1)
    y = deform.dcn_v4(up(x, gpu), up(packed, gpu), padding=1, groups=2)
    expected = oracles.dcn(
        x.double(), offset.double(), mask.double(), (3, 3), (1, 1), (1, 1), (1, 1), 2, 1, False
    )
    oracles.assert_all_close([down(y)], [expected])


def test_refusals(gpu):
    x, offset, weight = (np.ones(s, np.float32) for s in [(1, 1, 2, 2), (1, 2, 2, 2), (1, 1, 1, 1)])
    there = [to_device(array, gpu) for array in (x, offset, weight)]
    with pytest.raises(RuntimeError, match="weight is on"):
        deform.conv2d(*there[:2], weight)
    with pytest.raises(RuntimeError, match="made from weights on the CPU"):
        deform.Conv2d(weight)(*there[:2])
    with pytest.raises(RuntimeError, match=f"made from weights on {gpu}"):
        deform.Conv2d(there[2])(x, offset)
    with pytest.raises(RuntimeError, match="float64"):
        deform.conv2d(*(to_device(array.astype(float), gpu) for array in (x, offset, weight)))
    with pytest.raises(ValueError, match="offset has shape"):
        deform.conv2d(there[0], there[1][..., :1], there[2])


@pytest.mark.parametrize("absent", [(), ("mask", "bias")])
def test_the_torch_operator(absent):
    tensors, settings = oracles.conv_case(4, 6, (5, 4), groups=2, padding=1)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in absent}
    expected = oracles.with_gradients(deform_conv2d, tensors, **settings)
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:

        def on_device(device=device, **leaves):
            moved = {name: leaf.to(device) for name, leaf in leaves.items()}
            return bevel.torch.deform_conv2d(**moved, **settings).cpu()

        oracles.assert_all_close(oracles.with_gradients(on_device, tensors), expected)


@pytest.mark.skipif("BEVEL_TEST_DEVICE" not in os.environ, reason="too large without a real GPU")
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel"),
    [((16, 256, 26, 20), 256, 3), ((8, 9, 1000, 110), 9, 3), ((1, 64, 832, 832), 1, 7)],
)
def test_layers_that_outgrew_groups_grids_and_indices(gpu, shape, outputs, kernel):
    arrays = {
        "input": up(torch.ones(shape), gpu),
        "offset": up(torch.zeros(shape[0], 2 * kernel**2, *shape[2:]), gpu),
        "weight": up(torch.ones(outputs, shape[1], kernel, kernel), gpu),
    }
    taps = np.outer(*(np.convolve(np.ones(size), np.ones(kernel), "same") for size in shape[2:]))
    y = deform.conv2d(**arrays, padding=kernel // 2)
    assert_array_equal(y.to_host(), np.broadcast_to(shape[1] * taps, y.shape))
    gradient = backward(up(torch.ones(y.shape), gpu), arrays, ["input"], padding=kernel // 2)
    assert_array_equal(gradient["input"].to_host(), np.broadcast_to(outputs * taps, shape))
