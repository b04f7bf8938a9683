"""Models with Bevel's operators export as standard ONNX, which ONNX Runtime and Bevel run."""

import numpy as np
import onnx
import pytest
import torch
from onnx_support import kinds, load, run, run_ort
from torch import nn

import bevel.torch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=[True, False], ids=["dynamo", "script"])
def export(request, tmp_path):
    """Gives the network, and its result for another batch with ONNX Runtime's and the model's."""

    def export(model, inputs):
        path, names = tmp_path / "model.onnx", [f"x{i}" for i in range(len(inputs))]
        batched = [{0: "batch"} if x.is_floating_point() else {} for x in inputs]
        sizes = (
            {"dynamic_shapes": (tuple(batched),) if type(model) is Calling else tuple(batched)}
            if request.param
            else {"dynamic_axes": dict(zip(names, batched, strict=True))}
        )
        example = tuple(x[:2] if x.is_floating_point() else x for x in inputs)
        bevel.torch.export_onnx(
            model.eval(), example, path, input_names=names, dynamo=request.param, **sizes
        )
        proto, net = onnx.load(path), bevel.Network(path)
        onnx.checker.check_model(proto, full_check=True)
        assert {n.domain for n in proto.graph.node} == {""}
        feed = dict(zip(names, inputs, strict=True))
        return net, run(net, feed)[0], run_ort(proto, feed)[0], model(*inputs).detach().numpy()

    torch.manual_seed(0)
    return export


class Calling(nn.Module):
    def __init__(self, function, *parameters):
        super().__init__()
        self.function, self.held = function, nn.ParameterList(parameters)

    def forward(self, *inputs):
        return self.function(*inputs, *self.held)


def assert_all_close(net, *results):
    for result in results[:-1]:
        np.testing.assert_allclose(result, results[-1], atol=2e-5, strict=True)
    return net


@pytest.mark.parametrize("levels_are_an_input", [False, True])
def test_deformable_attention(export, levels_are_an_input):
    def attend(value, locations, weights, levels=((4, 5), (3, 2))):
        return bevel.torch.multi_scale_attention(value, levels, locations, weights)

    locations = torch.rand(3, 7, 2, 2, 4, 2) * 1.4 - 0.2
    inputs = torch.randn(3, 26, 2, 8), locations, torch.rand(3, 7, 2, 2, 4)
    levels = [torch.tensor([[5, 4], [2, 3]])] * levels_are_an_input
    net = assert_all_close(*export(Calling(attend), (*inputs, *levels)))
    assert "DeformableAttention" in kinds(net)
    assert "GridSample" not in kinds(net)


def test_deformable_convolution(export):
    def convolve(x, offset, mask, weight):
        return bevel.torch.deform_conv2d(
            x, offset, weight, None, (2, 1), (1, 2, 0, 1), (1, 2), mask
        )

    inputs = torch.randn(3, 8, 9, 7), torch.randn(3, 24, 4, 8), torch.rand(3, 12, 4, 8)
    net = assert_all_close(*export(Calling(convolve, torch.randn(6, 4, 3, 2)), inputs))
    assert kinds(net) == ["PackedDeformConv"]


@pytest.mark.parametrize("remove_center", [False, True])
def test_dcn(export, remove_center):
    def aggregate(x, offset, mask):
        return bevel.torch.dcn_v3(x, offset, mask, (3, 5), (2, 1), 2, (2, 1), 2, 1.5, remove_center)

    taps = 2 * (15 - remove_center)
    inputs = torch.randn(3, 9, 7, 8), torch.randn(3, 5, 7, 2 * taps), torch.rand(3, 5, 7, taps)
    assert_all_close(*export(Calling(aggregate), inputs))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(70, 96), nn.Linear(96, 70)
        self.second.weight.data[:, 5] += 1  # so that the columns are centred

    def forward(self, x):
        return self.second(self.first(x).relu()) + x


def assert_same_steps(got, expected):
    """But where a row has a value on a tie."""
    assert np.mean(abs(got - expected).max(-1) > 1e-5) < 0.1
    np.testing.assert_allclose(got, expected, atol=0.02, strict=True)


@pytest.mark.parametrize("shape", [(30, 70), (3, 10, 70)])
def test_int8_layers_come_back_with_their_bits(export, shape):
    net, ours, theirs, expected = export(
        bevel.torch.quantize_dynamic(Block()), [torch.randn(shape)]
    )
    assert kinds(net) == ["Int8Linear"] * 2
    np.testing.assert_array_equal(ours, expected)
    assert_same_steps(theirs, expected)


def test_layers_of_an_older_format(export):
    layer = bevel.torch.Linear(70, 9)
    layer.weight.normal_(std=0.1)
    x = torch.randn(30, 70)
    x[3, 4], x[4] = torch.nan, 0
    net, *results, expected = export(layer, [x])
    assert "Int8Linear" in kinds(net)
    for got in results:
        assert_same_steps(got, expected)


class Tied(nn.Module):
    """With so many outputs it gets the finer codes, which could saturate 16-bit sums."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4100, 40), nn.Linear(40, 4100, bias=False)
        self.attention = nn.MultiheadAttention(40, 2, batch_first=True)
        self.table.weight = self.head.weight

    def forward(self, ids):
        x = self.table(ids.long())
        return self.head(self.attention(x, x, x, need_weights=False)[0] + x)


def test_tied_weights_are_written_once(export, tmp_path):
    ids = torch.randint(4100, (3, 10)).float()
    net, *results, expected = export(bevel.torch.quantize_dynamic(Tied()), [ids])
    assert kinds(net).count("Int8Linear") == 5
    tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(len(tensor.raw_data) for tensor in tensors) < 1.5 * 4100 * 64
    for got in results:
        assert_same_steps(got, expected)


def test_a_file_that_only_looks_rotated_keeps_its_meaning(tmp_path):
    torch.manual_seed(0)
    x, path = torch.randn(30, 70), tmp_path / "model.onnx"
    layer = bevel.torch.quantize_dynamic(nn.Linear(70, 9))
    bevel.torch.export_onnx(layer, (x,), path, input_names=["x"], dynamo=False)
    proto = onnx.load(path)
    tensors = [
        *proto.graph.initializer,
        *(n.attribute[0].t for n in proto.graph.node if not n.input),
    ]
    floats = [tensor for tensor in tensors if tensor.data_type == onnx.TensorProto.FLOAT]
    assert len(floats) >= 9
    for tensor in floats:
        original = tensor.raw_data
        tensor.raw_data = (np.frombuffer(original, "f") * np.float32(1.01)).tobytes()
        assert_same_steps(run(load(proto), {"x": x})[0], run_ort(proto, {"x": x})[0])
        tensor.raw_data = original
