"""from_quantized, against what torch computes for the same quantized models."""

from dataclasses import replace

import pytest
import torch
from static_models import Residual, batches, error, images, trained
from torch import nn
from torch.nn import functional

from bevel.torch import QuantizedModel, from_quantized, quantize_static

pytestmark = pytest.mark.filterwarnings("ignore")


def _is_int8(converted):
    forms = {row.form for row in converted.summary()}
    return forms == {"", "static"} and all(row.error is None for row in converted.summary())


def _calibrated(observed):
    for batch in batches():
        observed(batch)
    return observed


def _pt2e(model, fold=True, **changes):
    from torchao.quantization.pt2e import MinMaxObserver
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config()
    spec = replace(config.input_activation, observer_or_fake_quant_ctr=MinMaxObserver, **changes)
    config = replace(config, input_activation=spec, output_activation=spec)
    strict = torch.__version__ < "2.14"  # or the older torchao finds no layer to quantize
    shapes = [{0: torch.export.Dim.AUTO}]
    graph = torch.export.export(model, (images(),), dynamic_shapes=shapes, strict=strict)
    observed = prepare_pt2e(graph.module(), x86.X86InductorQuantizer().set_global(config))
    return convert_pt2e(_calibrated(observed), fold_quantize=fold)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fold": False, "quant_max": 127},
        {"dtype": torch.int8, "quant_min": -127, "quant_max": 127},
    ],
)
def test_pt2e_graphs_keep_their_scales(options):
    model = trained(Residual)
    graph, x = _pt2e(model, **options), images(5, seed=8) * 2  # past the calibrated range
    converted = QuantizedModel(from_quantized(graph).state_dict())
    assert _is_int8(converted)
    assert error(converted(x), graph(x)) < error(model(x).detach(), graph(x)) / 10


def test_a_nan_gives_its_sample_nan_and_harms_no_other():
    converted, x = from_quantized(_pt2e(trained(Residual))), images()
    expected = converted(x)
    x[1, 2, 3, 4] = expected[1] = torch.nan
    torch.testing.assert_close(converted(x), expected, rtol=0, atol=0, equal_nan=True)


def test_an_exported_program_and_quantize_static_take_the_same_way():
    graph, x = _pt2e(trained(Residual)), images()
    expected = from_quantized(graph)(x)
    assert torch.equal(from_quantized(torch.export.export(graph, (x,)))(x), expected)
    assert torch.equal(quantize_static(graph, [x * 9])(x), expected)


@pytest.fixture
def ao():
    if not hasattr(torch, "quantize_per_tensor"):
        pytest.skip("this torch has no quantized dtypes")
    return pytest.importorskip("torch.ao.quantization")


def _config(ao, per_channel=True):
    """Of 7 bits, with which torch's engines do not saturate."""
    weight = ao.default_per_channel_weight_observer if per_channel else ao.default_weight_observer
    return ao.QConfig(ao.MinMaxObserver.with_args(reduce_range=True), weight)


def _assert_near(converted, original, steps):
    """torch's engines round in their own ways, so a few results may be a step or two away."""
    x = images(16, seed=8)
    y, expected = converted(x), original(x)
    step = expected.unique().diff().min()
    assert (y - expected).abs().max() < (steps + 0.01) * step
    assert (y == expected).float().mean() > 0.8


def test_eager_modules(ao):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
            self.branch = nn.Sequential(
                nn.Conv2d(8, 8, 3, padding=1, groups=2, padding_mode="reflect"),
                *(nn.Hardswish(), nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.GroupNorm(2, 8)),
                *(nn.ReLU6(), nn.Dropout()),
            )
            self.add, self.cat, self.mul = (torch.ao.nn.quantized.FloatFunctional() for _ in "123")
            self.line, self.head = nn.Conv1d(16, 6, 3, 2, 1), nn.Linear(6, 5)

        def forward(self, x):
            x = self.stem(self.quant(x))
            y = self.add.add_relu(self.branch(x), x)
            y = functional.avg_pool2d(self.cat.cat([self.mul.mul(y, y.sigmoid()), x], 1), 2)
            return self.dequant(self.head(self.line(y.flatten(2)).transpose(1, 2)))

    model = ao.fuse_modules(trained(Model), [["stem.0", "stem.1", "stem.2"]])
    model.qconfig = _config(ao, per_channel=False)
    original = ao.convert(_calibrated(ao.prepare(model)))
    converted = from_quantized(original, images(1))
    assert _is_int8(converted)
    _assert_near(converted, original, 2)


class _Functional(Residual):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 5))
        self.layer_norm = nn.LayerNorm(6)

    def forward(self, x):
        return self.layer_norm(functional.linear(super().forward(x), self.weight))


@pytest.mark.parametrize("make", [Residual, _Functional])
def test_fx_graphs(ao, make):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    mapping = ao.QConfigMapping().set_global(_config(ao))
    original = convert_fx(_calibrated(prepare_fx(trained(make), mapping, (images(),))))
    code = original.code
    converted = from_quantized(original, images())
    assert original.code == code
    assert _is_int8(converted)
    _assert_near(converted, original, 2)
    with pytest.raises(TypeError, match="needs an example"):
        from_quantized(original)


def test_other_models_are_sent_elsewhere(ao):
    with pytest.raises(ValueError, match="use quantize_static"):
        from_quantized(Residual(), images())
    with pytest.raises(ValueError, match="'head' is quantized dynamically"):
        from_quantized(ao.quantize_dynamic(Residual()), images())


def test_a_hook_on_an_older_layer_is_kept():
    ao, x = torch.ao.quantization, torch.linspace(-1, 1, 96).view(2, 3, 4, 4)
    model = torch.nn.Sequential(ao.QuantStub(), torch.nn.Conv2d(3, 4, 3), ao.DeQuantStub()).eval()
    model.qconfig = ao.get_default_qconfig()
    model = ao.prepare(model)
    model(x)
    model = ao.convert(model)
    model[1].register_forward_hook(lambda module, given, out: out.relu())
    torch.testing.assert_close(
        from_quantized(model, x)(x), model(x), rtol=0, atol=model[1].scale * 1.01
    )


def test_layers_with_one_output(ao):
    layers = nn.Conv2d(3, 1, 3), nn.Conv2d(1, 1, 10), nn.Flatten(), nn.Linear(1, 1)
    model, x = trained(lambda: nn.Sequential(*layers)), images(5, seed=8)
    graph = _pt2e(model)
    torch.testing.assert_close(from_quantized(graph)(x), graph(x), atol=0.01, rtol=0)
    eager = nn.Sequential(ao.QuantStub(), model, ao.DeQuantStub()).eval()
    eager.qconfig = _config(ao)
    eager = ao.convert(_calibrated(ao.prepare(eager)))
    eager.kept = torch.ones(1, requires_grad=True) * 2
    torch.testing.assert_close(from_quantized(eager, x)(x), eager(x), atol=0.02, rtol=0)
