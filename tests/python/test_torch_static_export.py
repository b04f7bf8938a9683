"""A QuantizedModel leaves Python: as standard ONNX, and as Bevel's own file."""

import io
from pathlib import Path

import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import torchvision
from static_models import Between, Residual, batches, error, images, trained
from torch import nn
from torch.nn import functional

import bevel
from bevel.torch import QuantizedModel, export_onnx, quantize_static, to_network

pytestmark = pytest.mark.filterwarnings("ignore")

SAVED = Path(__file__).parents[1] / "compatibility/saved"


@pytest.fixture(scope="module")
def converted():
    state = quantize_static(trained(Residual), batches(), progress=False).state_dict()
    return QuantizedModel(state)


def on_onnxruntime(proto, **inputs):
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return list(map(torch.from_numpy, outputs))


def exported(model, *args, **options):
    return export_onnx(model, args, verbose=False, **options).model_proto


def test_onnx_keeps_the_codes_and_free_sizes(converted):
    proto = exported(converted, images(), dynamic_shapes={"x": {0: "batch", 2: "h", 3: "w"}})
    weights = [t for t in proto.graph.initializer if len(t.dims) == 4]
    assert [t.data_type for t in weights] == [onnx.TensorProto.UINT8] * 2
    x = images(7, 16, seed=5)
    assert error(*on_onnxruntime(proto, x=x), converted(x)) < 0.01


def test_onnx_of_a_larger_model_and_through_the_older_exporters_options(converted):
    model, file = nn.Sequential(converted, nn.Softmax(1)).eval(), io.BytesIO()
    export_onnx(model, (images(),), file, dynamo=False, input_names=["image"], verbose=False)
    [y] = on_onnxruntime(onnx.load_from_string(file.getvalue()), image=images(seed=5))
    assert error(y, model(images(seed=5))) < 0.01


def test_onnx_of_float_layers_and_of_what_stays_with_torch():
    class Middle(nn.Sequential):
        def forward(self, x):
            x = functional.conv3d(super().forward(x)[:, None], torch.full((1, 1, 1, 1, 1), 2.0))
            return functional.leaky_relu(x[:, 0] * x[:, 0].sigmoid() - 1, 0.3)

    def make():
        winograd = nn.Conv2d(8, 64, 3, padding=1), nn.SiLU(), nn.Conv2d(64, 64, 3), nn.ELU(0.5)
        others = nn.Conv2d(64, 64, 5, groups=64), nn.ConvTranspose2d(64, 8, 3, 2, 1, groups=2)
        return Between(Middle(*winograd, nn.GroupNorm(4, 64), *others, nn.Linear(11, 20)))

    model = quantize_static(trained(make), batches(), skip=["function"], progress=False)
    assert error(*on_onnxruntime(exported(model, images()), x=images()), model(images())) < 0.002


def test_onnx_of_volumes():
    def make():
        down = nn.Conv3d(1, 6, 3, (2, 1, 1), 1), nn.ReLU(), nn.Conv3d(6, 4, 2, 1, 2, 2, groups=2)
        up = nn.ConvTranspose3d(4, 6, (3, 1, 2), (2, 1, 1), (1, 0, 0), (1, 0, 0), groups=2)
        depthwise = nn.Conv3d(6, 6, 3, (1, 2, 1), 1, groups=6)
        return nn.Sequential(nn.Unflatten(1, (1, 3)), *down, up, depthwise)

    model, x = quantize_static(trained(make), batches(), progress=False), images(seed=5)
    assert error(*on_onnxruntime(exported(model, x), input=x), model(x)) < 0.01


def test_onnx_of_the_forms_of_convolution():
    def make():
        mobile = torchvision.models.efficientnet.MBConvConfig(3, 5, 2, 24, 24, 1)
        wide = nn.Conv2d(3, 24, 1), nn.Hardswish(), nn.Conv2d(24, 272, 1), nn.Hardswish()
        points = nn.Conv2d(272, 256, 3, padding=1), nn.Conv2d(256, 24, 1)
        last = torchvision.models.mobilenetv2.InvertedResidual(24, 24, 1, 3)
        return nn.Sequential(*wide, *points, mobile.block(mobile, 0, nn.BatchNorm2d), last)

    model, x = trained(make), images(2, 14, seed=5)
    for layer in model.modules():  # or the biases would drown the input
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    converted = quantize_static(model, [images(12, 14)], max_error=1, progress=False)
    convs = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]
    assert [row.name for row in converted.summary() if row.form] == convs
    assert "static, Winograd" in [row.form for row in converted.summary()]
    assert [node.kind for node in converted.to_network().nodes].count("Int8Expansion") == 2
    [y] = on_onnxruntime(exported(converted, x), input=x)
    assert error(y, model(x)) < 1.2 * error(converted(x), model(x))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(4096, 96), nn.LSTM(96, 48, bidirectional=True)
        self.encoder = nn.TransformerEncoderLayer(96, 2, 45, activation="gelu")
        self.keys, self.norm = nn.Linear(96, 96), nn.RMSNorm(96)

    def forward(self, ids):
        x = self.norm(self.encoder(self.lstm(self.words(ids))[0], src_key_padding_mask=ids.T < 99))
        queries, keys = self.keys(x).chunk(2, -1)
        scores = (queries @ keys.mT / 10).masked_fill(ids[:, None] == 0, -1e9)
        return scores.softmax(-1) @ x


def test_onnx_of_tables_rotated_layers_and_attention():
    model, ids = trained(Text), torch.randint(4096, (6, 5))
    model = quantize_static(model, [ids], progress=False)
    assert error(*on_onnxruntime(exported(model, ids), ids=ids), model(ids)) < 0.02
    with pytest.raises(ValueError, match=r"opset_version is 19, but \w+ needs 2"):
        exported(model, ids, opset_version=19)


def test_onnx_of_operators_on_codes():
    model = QuantizedModel(safetensors.torch.load_file(SAVED / "static-assorted-1.safetensors"))
    x = images(side=6)[:, :2] / 2
    assert max(map(error, on_onnxruntime(exported(model, x), x=x), model(x))) < 0.02


def test_its_network_is_saved_for_c(converted, tmp_path):
    converted.to_network().save(tmp_path / "int8.safetensors")
    network, x = bevel.Network(tmp_path / "int8.safetensors"), images(3, 9)
    assert torch.equal(network.run({"x": x})["output"], converted(x))
    assert to_network(converted, (x,)).nodes == network.nodes


def test_an_operator_that_stayed_with_torch_is_named():
    model = trained(lambda: Between(lambda x: x.tanh().cumprod(1)))
    with pytest.raises(ValueError, match=r"Bevel lacks: aten\.cumprod"):
        quantize_static(model, batches(1), progress=False).to_network()
