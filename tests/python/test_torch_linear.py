import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from static_models import PARAMETRISATIONS, Parametrised, snapshot
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import bevel.torch
from bevel.torch import _int8_operators, quantize_dynamic


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(40, 70), nn.ReLU(), nn.Sequential(nn.Linear(70, 9, bias=False)))


def error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


X = torch.randn(5, 3, 40, generator=torch.Generator().manual_seed(0))


def test_the_copy_is_close_and_the_original_untouched():
    model = make_model()
    expected = model(X)
    converted = quantize_dynamic(model)
    assert type(converted[0]) is type(converted[2][0]) is bevel.torch.Linear
    assert 0 < error(converted(X), expected) < 0.02
    assert torch.equal(model(X), expected)
    assert torch.equal(converted(X[2:3]), converted(X)[2:3])
    assert not any(tensor.is_quantized for tensor in converted.state_dict().values())
    assert type(quantize_dynamic(nn.Linear(2, 2))) is bevel.torch.Linear


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "store",
    [through_torch_save, lambda state: safetensors.torch.load(safetensors.torch.save(state))],
)
def test_state_dict_replaces_packed_weights(store, mode, assign):
    with mode():
        saved, loaded = quantize_dynamic(make_model(0)), quantize_dynamic(make_model(1))
        assert not torch.equal(loaded(X), saved(X))
        loaded.load_state_dict(store(saved.state_dict()), assign=assign)
        assert torch.equal(loaded(X), saved(X))


def test_a_later_format_is_refused():
    layer = bevel.torch.Linear(2, 2)
    with pytest.raises(ValueError, match="format 4"):
        layer.load_state_dict(layer.state_dict() | {"format_version": torch.tensor(4)})


def test_copies_are_equal_and_separate():
    model = quantize_dynamic(make_model())
    expected = model(X)
    assert b"_linear" not in pickle.dumps(model)  # a private path could never move again
    for twin in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        through_torch_save(model, weights_only=False),
    ):
        assert torch.equal(twin(X), expected)
        twin[2][0].scale.mul_(2)
        assert torch.equal(twin(X), 2 * expected)
    assert torch.equal(model(X), expected)


def test_packed_weights_go_with_their_layer():
    gc.collect()
    before = len(_int8_operators._packed)
    model = quantize_dynamic(make_model())
    codes = weakref.ref(model[0].codes)
    assert len(_int8_operators._packed) == before + 2
    del model
    assert codes() is None
    assert len(_int8_operators._packed) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compile_export_and_trace_pack_only_once():
    model = quantize_dynamic(make_model())
    packed = _int8_operators._packed[id(model[0].codes)]
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for x in (X, X[:2], X.transpose(0, 1)):
        assert torch.equal(compiled(x), model(x))
    assert torch.equal(torch.export.export(model, (X,)).module()(-X), model(-X))
    assert torch.equal(torch.jit.trace(model, X)(-X), model(-X))
    assert _int8_operators._packed[id(model[0].codes)] is packed
    model.load_state_dict(quantize_dynamic(make_model(1)).state_dict())
    assert torch.equal(compiled(X), model(X))


def test_gradients_pass_through():
    model = make_model()[0]
    x = X.clone().requires_grad_()
    [expected] = torch.autograd.grad(model(x).square().sum(), x)
    layer = quantize_dynamic(model)
    [actual] = torch.autograd.grad(layer(x).square().sum(), x)
    assert error(actual, expected) < 0.02
    torch.library.opcheck(
        torch.ops.bevel.linear_dynamic, (x, layer.codes, layer.scale, layer.bias, layer.terms)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_float_types(dtype):
    expected = make_model()(X)
    for model in (
        quantize_dynamic(make_model().to(dtype)),
        quantize_dynamic(make_model()).to(dtype),
    ):
        assert model[0].scale.dtype == torch.float32
        assert model(X.to(dtype)).dtype == model[0].weight.dtype == dtype
        assert error(model(X.to(dtype)), expected) < 0.03


def test_skipped_shared_and_hooked_layers():
    model = make_model()
    model.twin = model[0]
    calls = []
    model[0].register_forward_hook(lambda module, *_: calls.append(type(module)))
    converted = quantize_dynamic(model, skip=["2"])
    assert converted.twin is converted[0]
    assert type(converted[2][0]) is nn.Linear
    converted[0](X)
    assert calls == [bevel.torch.Linear]
    with pytest.raises(ValueError, match=r"skip names \['head'\]"):
        quantize_dynamic(model, skip=["head"])


def test_a_bad_weight_is_named():
    model = make_model()
    model[2][0].weight.data[1, 1] = torch.nan
    with pytest.raises(ValueError, match=r"'2\.0': the weights hold a NaN"):
        quantize_dynamic(model)


@torch.no_grad()
def test_torchs_own_transformer_uses_the_int8_layers():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(40, 4, 64, batch_first=True), 2).eval()
    converted = quantize_dynamic(model)
    padding = torch.zeros(5, 3, dtype=torch.bool)
    assert error(converted(X, src_key_padding_mask=padding), model(X)) < 0.02
    layer = converted.layers[0].linear1
    assert id(layer.codes) not in _int8_operators.float_weights
    assert error(layer.weight, model.layers[0].linear1.weight) < 0.01


def test_a_new_tensor_at_an_old_address_is_seen():
    layer, x = quantize_dynamic(nn.Linear(8, 256)), torch.zeros(1, 8)
    for i in range(20):
        assert (
            torch.func.functional_call(layer, {"bias": torch.full((256,), float(i))}, x)[0, 0] == i
        )
    layer.bias = nn.Parameter(torch.ones(256))
    assert (layer(x) == 1).all()


def test_a_dispatch_mode_sees_the_layer():
    model = quantize_dynamic(make_model())
    for pre_dispatch in (False, True):
        assert torch.equal(make_fx(model, pre_dispatch=pre_dispatch)(X)(-X), model(-X))


class Watched(nn.Module):
    def __init__(self):
        super().__init__()
        self.hooked, self.patched, self.seen = nn.Linear(40, 4), nn.Linear(4, 4), None
        self.hooked.register_forward_hook(self.watch)
        self.hooked.note = "kept"
        self.patched.forward = torch.neg

    def watch(self, module, inputs, output):
        self.seen = output


def test_hooks_and_attributes_belong_to_the_copy():
    model = Watched()
    converted = quantize_dynamic(model)
    assert converted.hooked(X) is converted.seen
    assert model.seen is None
    assert converted.hooked.note == "kept"
    assert converted.patched(torch.ones(4)).tolist() == [-1] * 4


def _merge(layer):
    layer.weight += 0.5


WRITES = {
    "bias": lambda layer: layer.bias.add_(5),
    "bias.data": lambda layer: layer.bias.data.add_(5),
    "bias.data =": lambda layer: setattr(layer.bias, "data", layer.bias + 5),
    "bias =": lambda layer: setattr(layer, "bias", None),
    "scale.data": lambda layer: layer.scale.data.mul_(2),
    "terms": lambda layer: layer.terms.mul_(2),
    "codes.data": lambda layer: layer.codes.data.neg_(),
    "numpy": lambda layer: layer.codes.numpy().fill(3),
    "state_dict": lambda layer: layer.state_dict()["scale"].mul_(2),
    "weight": lambda layer: layer.weight.add_(1),
    "weight +=": _merge,
    "weight.data": lambda layer: layer.weight.data[3].zero_(),
    "weight.data =": lambda layer: setattr(layer.weight, "data", -layer.weight),
    "init": lambda layer: nn.init.eye_(layer.weight),
    "float state": lambda layer: layer.load_state_dict(make_model(1)[0].state_dict()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_takes_effect(name, shared, mode):
    layer = quantize_dynamic(make_model()[0])
    before = (layer.share_memory() if shared else layer)(X)
    with mode():
        WRITES[name](layer)
    twin = bevel.torch.Linear(40, 70, layer.bias is not None)
    twin.load_state_dict(layer.state_dict())
    assert not torch.equal(layer(X), before)
    assert torch.equal(layer(X), twin(X))
    assert torch.equal(layer.weight, twin.weight)
    assert error(layer(X), nn.functional.linear(X, layer.weight, layer.bias)) < 0.02


def test_a_lora_merge_gives_the_merged_layer():
    exact = make_model()[0]
    layer, delta = quantize_dynamic(exact), torch.randn(70, 2) @ torch.randn(2, 40) / 10
    held = layer.weight
    for use in (lambda: layer, lambda: copy.deepcopy(layer), lambda: layer.to(torch.float32)):
        exact.weight.data += delta
        held.data += delta
        assert error(use()(X), exact(X)) < 0.02
    with pytest.raises(AttributeError, match="cannot be replaced"):
        layer.weight = delta
    held.add_(1)
    layer.scale.mul_(2)
    with pytest.raises(RuntimeError, match="unknown order"):
        layer(X)
    layer.load_state_dict(exact.state_dict())
    assert error(layer(X), exact(X)) < 0.02


def test_memory_with_other_owners_is_watched():
    first, second = quantize_dynamic(make_model(0)[0]), quantize_dynamic(make_model(1)[0])
    second.load_state_dict(first.state_dict(), assign=True)
    before = second(X)
    first.codes.data.neg_()
    assert torch.equal(first(X), second(X))
    assert not torch.equal(second(X), before)
    array = first.bias.numpy()
    before = first(X)
    array += 1
    torch.testing.assert_close(first(X), before + 1)


def test_reading_a_layer_does_not_pack_it_again():
    layer = through_torch_save(quantize_dynamic(make_model()[0]), weights_only=False)
    layer(X)
    packed = _int8_operators._packed[id(layer.codes)]
    nn.functional.linear(X, layer.weight, layer.bias)
    layer.state_dict()
    layer(X)
    assert _int8_operators._packed[id(layer.codes)] is packed
    assert not packed.watch._contents


def test_functional_call_takes_a_state_dict_and_refuses_float_weights():
    model, other = quantize_dynamic(make_model(0)), quantize_dynamic(make_model(1))
    before = model(X)
    assert torch.equal(torch.func.functional_call(model, other.state_dict(), X), other(X))
    with pytest.raises(AttributeError, match="cannot be replaced"):
        torch.func.functional_call(model, {"0.weight": torch.ones(70, 40)}, X)
    assert torch.equal(model(X), before)


def test_a_bias_can_be_trained_and_a_weight_cannot():
    layer = quantize_dynamic(make_model()[0])
    layer.bias = nn.Parameter(layer.bias)
    layer(X).sum().backward()
    assert layer.bias.grad.tolist() == [15] * 70
    layer.weight.requires_grad_()
    with pytest.raises(RuntimeError, match="cannot be trained"):
        layer(X)


def test_tangents_pass_through():
    exact, tangent = make_model()[0], X.flip(0)
    layer, expected = quantize_dynamic(exact), tangent @ exact.weight.T
    with forward_ad.dual_level():
        plain = forward_ad.unpack_dual(layer(forward_ad.make_dual(X, tangent)))
    for y, actual in (plain, torch.func.jvp(layer, (X,), (tangent,))):
        assert torch.equal(y, layer(X))
        assert error(actual, expected) < 0.01


def test_a_float_model_refuses_the_state():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        make_model().load_state_dict(quantize_dynamic(make_model()).state_dict(), strict=False)


def test_from_pretrained_refuses_the_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))
    quantize_dynamic(model).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.BertForMaskedLM.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", PARAMETRISATIONS)
def test_any_parametrisation_converts(name):
    model, x = Parametrised(PARAMETRISATIONS[name]), torch.randn(8, 4, 16)
    before = snapshot(model)
    converted = quantize_dynamic(model).eval()
    assert snapshot(model) == before
    assert type(converted.head) is bevel.torch.Linear
    converted.load_state_dict(converted.state_dict())
    assert error(converted(x), model.eval()(x)) < 0.02
    assert torch.equal(copy.deepcopy(converted.head)(x[..., 2:]), converted.head(x[..., 2:]))


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (1, 5), (5, 1)])
def test_sizes_of_one(inputs, outputs):
    torch.manual_seed(0)
    model, x = nn.Linear(inputs, outputs), torch.randn(1, 1, inputs)
    torch.testing.assert_close(
        quantize_dynamic(model).share_memory()(x), model(x), atol=0.02, rtol=0
    )


def test_a_network_sees_what_was_written_to_a_weight():
    model = quantize_dynamic(make_model())
    model[0].weight.add_(1)
    net = bevel.torch.to_network(model, (X,))
    [y] = net.run({net.inputs[0].name: X}).values()
    assert torch.equal(y, model(X))
