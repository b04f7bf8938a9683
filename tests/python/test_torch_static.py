"""quantize_static, against the float models that it is given."""

import copy
import io
import pickle
import runpy
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from static_models import (
    PARAMETRISATIONS,
    Between,
    Heads,
    Parametrised,
    Residual,
    TwoWay,
    batches,
    error,
    images,
    snapshot,
    trained,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from bevel.torch import QuantizedModel, quantize_static


@pytest.fixture(scope="module")
def model():
    return trained(Residual)


@pytest.fixture(scope="module")
def converted(model):
    return quantize_static(model, batches())


def operators(converted):
    return [layer.operator for layer in converted.summary()]


def in_float(converted):
    """The layers with weights that are."""
    return {row.name: row.reason for row in converted.summary().float_layers if row.form}


def with_torch(converted):
    return [row.operator for row in converted.summary() if row.reason == "stays with torch"]


def centred_error(value, exact):
    return float((value - exact.detach()).norm() / (exact - exact.mean()).detach().norm())


def test_a_residual_block_is_fused_and_runs_in_int8(converted):
    assert operators(converted) == [
        *("quantize", "conv+relu", "max_pool2d", "conv+add+relu"),
        *("adaptive_avg_pool2d", "view", "linear"),
    ]
    assert [row.name for row in converted.summary() if row.form] == ["stem.0", "conv", "head"]
    assert not in_float(converted)


@pytest.mark.parametrize(("batch", "side"), [(1, 12), (7, 12), (2, 19), (1, 2)])
def test_any_size_follows_the_float_model(model, converted, batch, side):
    x = images(batch, side, seed=9)
    assert error(converted(x), model(x)) < 0.03


def test_a_result_depends_on_no_batch_layout_or_thread(converted):
    x = images(6)
    expected = converted(x)
    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(torch.cat(list(pool.map(converted, x.split(1)))), expected)
    assert torch.equal(converted(x=x.to(memory_format=torch.channels_last)), expected)


def test_the_original_and_the_batches_are_untouched_and_nothing_is_deprecated(capsys):
    model = trained(lambda: nn.Sequential(nn.ReLU(inplace=True), Residual(), nn.Dropout())).train()
    before, given = copy.deepcopy(model), [images(1, seed=seed) for seed in range(6)]
    with warnings.catch_warnings(action="error"):
        converted = quantize_static(model, iter(given))
    assert "Calibrating" in capsys.readouterr().err
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(given[0], images(1))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert error(converted(images(5)), before.eval()(images(5))) < 0.03


def test_mobilenet_blocks_stay_in_int8():
    settings = [[1, 8, 1, 1], [3, 8, 2, 2]]
    model = trained(lambda: torchvision.models.MobileNetV2(5, 0.25, settings))
    converted = quantize_static(model, [images(side=24)], progress=False)
    assert not in_float(converted)
    assert {"conv+clamp", "conv+add"} < set(operators(converted))
    assert error(converted(images(2, 24, seed=5)), model(images(2, 24, seed=5))) < 0.05


def _elementwise(x):
    x = functional.leaky_relu(functional.hardswish(x) * 2 - 0.5, 0.2) + functional.silu(x) / 3
    return functional.gelu(x, approximate="tanh") + functional.elu(x, 0.5).tanh().clamp(-0.2, 0.6)


def _squeeze_and_shuffle(x):
    a, b = (x * functional.hardsigmoid(x.mean((2, 3), keepdim=True))).chunk(2, 1)
    y = torch.cat([b.sigmoid(), a], 1).relu()
    return y.view(y.size(0), 2, 4, *y.shape[2:]).transpose(1, 2).contiguous().flatten(1, 2)


def _resample(x):
    x = functional.avg_pool2d(functional.pad(x, (0, 1, 2, 0)), 3, 2, 1)
    x = functional.interpolate(x, scale_factor=2)
    x = functional.interpolate(x, (7, 9), mode="bilinear", align_corners=True)
    return functional.adaptive_avg_pool2d(x, (3, 4)).softmax(1)


def _norms():
    pool = nn.AdaptiveAvgPool2d(4)
    norms = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.ReLU(), nn.InstanceNorm2d(8), nn.LayerNorm(4)
    return nn.Sequential(nn.PReLU(8), pool, *norms)


@pytest.mark.parametrize(
    "make", [lambda: _elementwise, lambda: _squeeze_and_shuffle, lambda: _resample, _norms]
)
def test_functions_between_layers_run_on_bevel(make):
    model = trained(lambda: Between(make()))
    converted = quantize_static(model, batches(), progress=False)
    assert not in_float(converted)
    assert not with_torch(converted)
    assert error(converted(images(3, seed=7)), model(images(3, seed=7))) < 0.07


def test_constants_are_folded_only_along_channels():
    gain, shift = torch.linspace(-2, 2, 8), torch.linspace(-1, 1, 8).view(8, 1, 1)
    model = trained(lambda: Between(lambda x: (shift + x * gain.view(1, 8, 1, 1) / 2 - 1) * gain))
    converted = quantize_static(model, [images(side=8)], progress=False)
    assert operators(converted)[1:3] == ["conv", "mul"]
    assert error(converted(images(2, 8, seed=7)), model(images(2, 8, seed=7))) < 0.04


def _write_through_a_view(x):
    x[:, :4] *= -2
    return x


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (_write_through_a_view, []),
        (nn.ConvTranspose2d(8, 8, 2, 2), []),
        (lambda x: x.tanh().cumprod(1).view(x.size(0), -1).view_as(x), ["cumprod"]),
        (lambda x: torch.special.bessel_j0(x) * x.size(2) / 12, ["special_bessel_j0"]),
    ],
)
def test_what_bevel_lacks_stays_with_torch(function, left):
    model = trained(lambda: Between(function))
    converted = _through_safetensors(quantize_static(model, batches(), progress=False))
    assert [name for name in with_torch(converted) if name not in ("reshape", "view_as")] == left
    assert ("float (stays with torch)" in str(converted.summary())) == bool(left)
    y = converted(images(3, 11, seed=7))
    assert y.is_contiguous()
    assert error(y, model(images(3, 11, seed=7))) < 0.04


class _Amplified(nn.Module):
    """An operator that stays with torch magnifies the error of the first layer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.last(torch.special.bessel_j0(self.first(x) * 40))


@pytest.mark.parametrize("max_error", [0.1, 0.03])
def test_several_networks_keep_to_max_error_together(max_error):
    model, x = trained(_Amplified), torch.randn(128, 32)
    converted = quantize_static(model, x.split(32), max_error=max_error, progress=False)
    assert in_float(converted).keys() == {"first"}
    assert centred_error(converted(x), model(x)) <= converted.summary()[-1].total_error <= max_error


def test_the_layer_that_would_ruin_the_model_stays_in_float():
    model = trained(lambda: nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))))
    model[1].weight.data.fill_diagonal_(100)  # the next layer takes that out again
    model[1].bias.data.zero_()
    model[2].weight.data = torch.randn(32, 32) @ model[1].weight.data.inverse()
    model.insert(1, nn.Tanh())
    x, errors = torch.randn(256, 32), []
    for max_error in (0.1, 0.012):
        converted = quantize_static(model, x.split(64), max_error=max_error, progress=False)
        errors.append(centred_error(converted(x), model(x)))
        assert errors[-1] <= max_error
    assert in_float(converted)
    assert errors[1] < errors[0]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), {}, "nothing to convert"),
        (lambda: nn.ConvTranspose3d(4, 4, 1), {}, "nothing to convert"),
        (Residual, {"skip": ["stem", "conv", "head"]}, "no layer converts.*skip"),
        (Residual, {"skip": [""]}, "nothing to convert"),
        (Residual, {"max_error": 0}, "no layer converts.*max_error"),
    ],
)
def test_converting_nothing_is_an_error(make, options, message):
    with pytest.raises(ValueError, match=message):
        quantize_static(trained(make), batches(1), progress=False, **options)


def test_a_result_may_hold_sizes_and_inputs():
    class Model(nn.Conv2d):
        def forward(self, x):
            return super().forward(x), x.shape[2] // 2, x, "done"

    converted = quantize_static(trained(lambda: Model(3, 4, 1)), batches(), progress=False)
    _, size, same, text = converted(images(2, 7))
    assert (type(size), size, text) == (int, 3, "done")
    assert torch.equal(same, images(2, 7))


def test_a_cache_in_the_result_becomes_none_and_another_object_is_named():
    class Model(nn.Conv2d):
        def forward(self, x):
            return super().forward(x), self.extra

    model = trained(lambda: Model(3, 4, 1))
    model.extra = type("DynamicCache", (), {"__module__": "transformers.cache_utils"})()
    assert quantize_static(model, batches(1), progress=False)(images())[1] is None
    model.extra = range(2)
    with pytest.raises(ValueError, match="returns a range"):
        quantize_static(model, batches(1), progress=False)


def test_a_model_that_is_not_its_graph_is_refused():
    draws = iter([1.0, -1.0])
    model = trained(lambda: Between(lambda x: x * next(draws)))
    with pytest.raises(ValueError, match="differs from the model"):
        quantize_static(model, batches(1), progress=False)


def test_several_inputs_and_outputs():
    model, ids = trained(TwoWay), torch.tensor([1, 9, 4, 0])
    given = [{"ids": ids, "gain": 2.0, "x": images()}, (images(seed=1), ids.flip(0), 2.0)]
    converted = QuantizedModel(quantize_static(model, given, progress=False).state_dict())
    y, exact = converted(images(3), ids[:3], gain=2.0), model(images(3), ids[:3], 2.0)
    assert type(y["heads"]) is Heads
    assert max(map(error, y["heads"], exact["heads"])) < 0.03
    assert y["ids"][0].tolist() == [2, 10, 5]
    with pytest.raises(ValueError, match=r"captured with gain=2\.0"):
        converted(images(), ids, 3.0)
    with pytest.raises(ValueError, match=r"ids of shape \[3\]"):
        converted(images(), ids[:3], 2.0)


def test_sequences_and_attention():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(3, 16, 4, padding="same")
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, x):
            return self.encoder(self.conv(x.flatten(2)).transpose(1, 2))

    model = trained(Model)
    converted = quantize_static(model, images(side=4), progress=False)
    assert {"conv", "linear+relu"} < {row.operator for row in converted.summary() if row.int8}
    assert error(converted(images(2, 5, seed=3)), model(images(2, 5, seed=3))) < 0.04


def test_a_path_that_was_not_captured_is_refused():
    model = trained(lambda: Between(lambda x: x.relu() if x.shape[2] > 8 else -x))
    converted = quantize_static(model, batches(1), progress=False)
    assert error(converted(images(side=9)), model(images(side=9))) < 0.04
    with pytest.raises(ValueError, match="another path"):
        converted(images(side=8))


def test_skipped_modules_stay_in_float(model):
    converted = quantize_static(model, batches(), skip=["stem", "head"], progress=False)
    assert in_float(converted).keys() == {"stem.0", "head"}
    assert all("skip" in reason for reason in in_float(converted).values())


def test_the_summary_shares_out_the_measured_error(model, converted):
    totals = [row.total_error for row in converted.summary()]
    assert totals == sorted(totals)
    assert all((row.error > 0) == bool(row.form) for row in converted.summary())
    x = images(32, seed=9)
    assert 0.5 < totals[-1] / centred_error(converted(x), model(x)) < 2


def test_minmax_ranges_cover_an_outlier():
    model, x = trained(lambda: Between(nn.Identity())), images(16)
    x[:, :, 0, 0] = 30
    converted = quantize_static(model, [x], ranges="minmax", progress=False)
    assert error(converted(x)[..., 0, 0], model(x)[..., 0, 0]) < 0.02


def _through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _through_safetensors(model):
    return QuantizedModel(safetensors.torch.load(safetensors.torch.save(model.state_dict())))


@pytest.mark.parametrize(
    "again",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        _through_torch_save,
        _through_safetensors,
    ],
)
def test_a_saved_model_gives_the_same_bits(converted, again):
    loaded = again(converted)
    assert torch.equal(loaded(images(3)), converted(images(3)))
    assert loaded.summary() == converted.summary()


def test_load_state_dict_takes_everything_or_nothing(converted):
    other = quantize_static(trained(Residual, 1), [images() * 3], skip=["conv"], progress=False)
    other, x, state = nn.Sequential(other), images(), nn.Sequential(converted).state_dict()
    before = other(x)
    wider = nn.Sequential(quantize_static(trained(lambda: Residual(6)), [x], progress=False))
    name = next(name for name in state if "constant" in name)
    for broken, kind, message in [
        ({k: v for k, v in state.items() if k != "0.graph"}, RuntimeError, "Missing key"),
        (wider.state_dict(), RuntimeError, "size mismatch"),
        ({k: v for k, v in state.items() if k != name}, RuntimeError, "missing"),
        (state | {name: torch.zeros(99)}, RuntimeError, "checksum"),
        (state | {"0.graph": state["0.graph"][:-9]}, ValueError, "checksum"),
        (state | {"0.format_version": torch.tensor(3)}, ValueError, "format 3"),
    ]:
        with pytest.raises(kind, match=message):
            other.load_state_dict(broken)
        assert torch.equal(other(x), before)
    other.load_state_dict(state)
    assert torch.equal(other(x), converted(x))
    assert not torch.equal(before, converted(x))


def test_compile_runs_it_and_export_refuses_it(converted):
    x = images()
    assert torch.equal(torch.compile(converted, backend="eager")(x), converted(x))
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(converted, (x,))
    with pytest.raises(TypeError, match="takes float32 on the CPU"):
        converted.half()


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        ((images().double(),), TypeError, "x is torch.float64, expected torch.float32"),
        ((images().numpy(),), TypeError, "x is a ndarray"),
        ((images()[0],), ValueError, r"shape \[3, 12, 12\].*\[any, 3, any, any\]"),
        ((images()[:, :2],), ValueError, r"shape \[4, 2, 12, 12\]"),
        ((images(), images()), TypeError, r"arguments \(x\)"),
    ],
)
def test_a_bad_call_is_named(converted, args, kind, message):
    with pytest.raises(kind, match=message):
        converted(*args)


@pytest.mark.parametrize(
    ("given", "options", "kind", "message"),
    [
        ([], {}, ValueError, "is empty"),
        (None, {}, TypeError, "expected an iterable"),
        ([np.zeros(3)], {}, TypeError, "batch 0 is a ndarray"),
        ([(images(), torch.zeros(4))], {}, TypeError, "labels"),
        ([images()[:0]], {}, ValueError, "empty tensor"),
        ([images()[:, :2]], {}, ValueError, r"cannot capture .*\[4, 2, 12, 12\]"),
        ([images(), images() / 0], {}, ValueError, "batch 1: .*'x'.* a NaN or an infinity"),
        ([images()], {"skip": ["tail"]}, ValueError, r"skip names \['tail'\]"),
        ([images()], {"max_error": -1}, ValueError, "max_error is -1"),
        ([images()], {"ranges": "kl"}, ValueError, "ranges is 'kl'"),
    ],
)
def test_bad_calibration_is_named(model, given, options, kind, message):
    with pytest.raises(kind, match=message):
        quantize_static(model, given, progress=False, **options)


class _Counting(Residual):
    def forward(self, x):
        self.norm.running_mean.add_(1)
        return super().forward(x)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: torch.relu, TypeError, "expected a torch.nn.Module"),
        (lambda: Residual().half(), TypeError, r"float\(\)"),
        (lambda: Residual().to("meta"), ValueError, "to the CPU"),
        (lambda: Between(lambda x: x if x.sum() > 0 else -x), ValueError, "cannot capture"),
        (_Counting, ValueError, "norm.running_mean"),
    ],
)
def test_a_bad_model_is_named(make, kind, message):
    with pytest.raises(kind, match=message):
        quantize_static(make(), batches(1), progress=False)


def test_the_example_classifies_a_folder(root, tmp_path, monkeypatch, capsys):
    def create_model(name, pretrained):
        model = trained(lambda: Residual(1000))
        model.num_classes, model.pretrained_cfg = 1000, {"input_size": (3, 32, 32)}
        return model

    Image.fromarray(np.arange(3000, dtype=np.uint16).reshape(50, 60) * 20).save(tmp_path / "a.png")
    Image.new("CMYK", (1, 1)).save(tmp_path / "b.JPG")
    (tmp_path / "c.jpg").write_text("no photograph")
    monkeypatch.setattr("timm.create_model", create_model)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--model", "small"])
    runpy.run_path(str(root / "examples/classify_photos.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert "agrees with float32 on 2 of 2" in printed.out
    assert f"skipping {tmp_path / 'c.jpg'}" in printed.err


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), 1.0

    def train(self, mode=True):
        self.gain = 1.0 if mode else 0.25
        return super().train(mode)

    def forward(self, x):
        y = self.first(x)
        functional.dropout(y[:, :2], 0.5, False).relu_()
        y[:, 2:].type_as(y).mul_(3)
        y = functional.avg_pool2d(y.relu(), 2, 1, divisor_override=1)
        return self.second(functional.interpolate(y, scale_factor=2.05)) * self.gain


def test_hidden_aliases_sums_fractional_factors_and_a_train_override():
    torch.manual_seed(0)
    model, x = Unusual(), images(4, seed=9)
    converted = quantize_static(model, batches())
    assert model.gain == 1
    assert error(converted(x), model.eval()(x)) < 0.03


def _one_channel():
    norms = nn.BatchNorm2d(1), nn.PReLU(), nn.Conv2d(1, 1, 3, padding=1), nn.GroupNorm(1, 1)
    return nn.Sequential(nn.Conv2d(1, 1, 1), *norms, nn.Conv2d(1, 1, 1))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1)), (32, 1)),
        (lambda: nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1)), (1, 1)),
        (lambda: nn.Sequential(nn.Conv1d(3, 1, 1), nn.Conv1d(1, 2, 3, padding=1)), (1, 3, 1)),
        (lambda: Between(nn.Conv2d(8, 8, 3, padding=1, groups=8)), (1, 3, 1, 1)),
        (_one_channel, (2, 1, 5, 5)),
    ],
)
def test_sizes_of_one(make, shape):
    model, x = trained(make), torch.randn(shape)
    converted = _through_safetensors(quantize_static(model, [x], progress=False))
    assert not in_float(converted)
    assert error(converted(x), model(x)) < 0.04


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The tensor attribute")
@pytest.mark.parametrize("name", PARAMETRISATIONS)
def test_any_parametrisation_converts(name):
    model, x = Parametrised(PARAMETRISATIONS[name]), torch.randn(8, 4, 16)
    before = snapshot(model)
    converted = quantize_static(model, [x], progress=False)
    assert snapshot(model) == before
    assert not in_float(converted)
    assert error(converted(x), model.eval()(x)) < 0.03


def test_an_interrupt_leaves_the_float_model_as_it_was():
    def interrupt(x):
        model.seen = x
        raise KeyboardInterrupt

    model = Between(interrupt)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        quantize_static(model, batches(1), progress=False)
    assert snapshot(model) == before
    assert torch.is_grad_enabled()


def test_a_branch_on_a_size_of_one_is_followed_or_refused():
    model = trained(lambda: Between(lambda x: x if x.shape[0] == 1 else x - x.mean(0)))
    for batch, other in [(1, 4), (4, 1)]:
        converted = quantize_static(model, [images(batch)], progress=False)
        assert error(converted(images(batch)), model(images(batch))) < 0.04
        with pytest.raises(ValueError, match="captured"):
            converted(images(other))


def test_a_shortcut_for_a_size_of_one_is_no_obstacle():
    model = trained(lambda: Between(lambda x: x.flip(0) if x.shape[0] > 1 else x))
    converted = quantize_static(model, [images(1)], progress=False)
    for x in (images(1), images(3)):
        assert error(converted(x), model(x)) < 0.05


def test_two_lengths_may_be_one_together():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return (
                super().forward(x * mask).cumsum(1) if x.shape[1] > 1 else super().forward(x * mask)
            )

    model, call = trained(lambda: Masked(4, 4)), (torch.randn(3, 5, 4), torch.ones(3, 5, 4))
    converted, short = quantize_static(model, [call], progress=False), [t[:, :1] for t in call]
    assert error(converted(*short), model(*short)) < 0.03


@pytest.mark.parametrize("side", [6, 40])
def test_a_nan_gives_its_sample_nan_and_harms_no_other(converted, side):
    x = images(side=side)
    expected = converted(x)
    x[1, 2, 3, 4] = expected[1] = torch.nan
    torch.testing.assert_close(converted(x), expected, rtol=0, atol=0, equal_nan=True)


def test_derivatives_and_tracing_are_refused(converted):
    x = images().requires_grad_()
    y = converted(x)
    assert torch.equal(y, converted(images()))
    with pytest.raises(RuntimeError, match="requires a gradient"):
        (y.sum() + x.sum()).backward()
    with pytest.raises(RuntimeError, match="has a tangent"):
        torch.func.jvp(converted, (images(),), (images(),))
    for pre_dispatch in (False, True):
        with pytest.raises(RuntimeError, match="cannot be exported or traced"):
            make_fx(converted, pre_dispatch=pre_dispatch)(images())


@pytest.mark.parametrize("shared", [False, True])
def test_a_write_to_a_buffer_takes_effect(converted, shared):
    model, x = copy.deepcopy(converted), images()
    model = model.share_memory() if shared else model
    codes, scales, bias = (f"constant_head_{place}" for place in (1, 2, 3))
    assert model.get_buffer(bias).is_shared() == shared
    for write in [
        lambda: model.get_buffer(bias).data.add_(1),
        torch.inference_mode()(lambda: model.get_buffer(scales).mul_(2)),
        lambda: setattr(model, bias, torch.zeros(5)),
        lambda: model.state_dict()[codes].neg_(),
    ]:
        before = model(x)
        write()
        assert not torch.equal(model(x), before)
        assert torch.equal(model(x), QuantizedModel(model.state_dict())(x))
    loaded = model._loaded
    assert torch.equal(
        torch.func.functional_call(model, dict(converted.named_buffers()), x), converted(x)
    )
    assert torch.equal(model(x), loaded.runner.run(loaded.runner.signature.bind((x,), {})))


def test_float_and_int8_states_are_not_mistaken_for_each_other(model, converted):
    with pytest.raises(RuntimeError, match="size mismatch"):
        Residual().load_state_dict(converted.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="Missing key"):
        converted.load_state_dict(model.state_dict(), strict=False)
