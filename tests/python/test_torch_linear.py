import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import bevel.torch
from bevel.torch import _linear, quantize_dynamic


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
    with pytest.raises(ValueError, match="format 2"):
        layer.load_state_dict(layer.state_dict() | {"format_version": torch.tensor(2)})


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
    before = len(_linear._packed)
    model = quantize_dynamic(make_model())
    codes = weakref.ref(model[0].codes)
    assert len(_linear._packed) == before + 2
    del model
    assert codes() is None
    assert len(_linear._packed) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compile_export_and_trace_pack_only_once():
    model = quantize_dynamic(make_model())
    packed = _linear._packed[id(model[0].codes)]
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for x in (X, X[:2], X.transpose(0, 1)):
        assert torch.equal(compiled(x), model(x))
    assert torch.equal(torch.export.export(model, (X,)).module()(-X), model(-X))
    assert torch.equal(torch.jit.trace(model, X)(-X), model(-X))
    assert _linear._packed[id(model[0].codes)] is packed
    model.load_state_dict(quantize_dynamic(make_model(1)).state_dict())
    assert torch.equal(compiled(X), model(X))


def test_gradients_pass_through():
    model = make_model()[0]
    x = X.clone().requires_grad_()
    [expected] = torch.autograd.grad(model(x).square().sum(), x)
    layer = quantize_dynamic(model)
    [actual] = torch.autograd.grad(layer(x).square().sum(), x)
    assert error(actual, expected) < 0.02
    torch.library.opcheck(torch.ops.bevel.linear_dynamic, (x, layer.codes, layer.scale, layer.bias))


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
    with pytest.raises(ValueError, match=r"'2\.0': x holds nan"):
        quantize_dynamic(model)


@torch.no_grad()
def test_torchs_own_transformer_uses_the_int8_layers():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(40, 4, 64, batch_first=True), 2).eval()
    converted = quantize_dynamic(model)
    padding = torch.zeros(5, 3, dtype=torch.bool)
    assert error(converted(X, src_key_padding_mask=padding), model(X)) < 0.02
    layer = converted.layers[0].linear1
    assert _linear._pack(layer.codes, layer.scale, layer.bias).float_weight is None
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
    assert torch.equal(make_fx(model)(X)(-X), model(-X))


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
