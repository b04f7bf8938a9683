"""quantize_dynamic on whole models: what converts, what it reports, and how accurate it is."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import bevel.torch
from bevel.torch import quantize_dynamic


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def size(model):
    return len(safetensors.torch.save({k: x.clone() for k, x in model.state_dict().items()}))


def test_outliers_do_not_drown_the_other_features():
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(20, 256)
    x[:, 7] *= 1000
    layer.weight[:, 7] /= 1000
    assert error(quantize_dynamic(layer)(x), layer(x)) < 0.02


@pytest.mark.parametrize("wild", [torch.nan, torch.inf])
def test_a_sample_that_is_not_finite_harms_no_other(wild):
    model = quantize_dynamic(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval())
    x = torch.randn(3, 5, 32)
    expected = model(x)
    x[1, 2, 3] = wild
    y = model(x)
    assert y[1].isnan().all()
    assert torch.equal(y[::2], expected[::2])


# ---- What converts ----


def gpt2(seed=0):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=999, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


IDS = torch.arange(14).view(2, 7) * 70


def test_gpt2_converts_whole_and_shrinks(tmp_path):
    model = gpt2()
    converted = quantize_dynamic(model)
    summary = converted.summary()
    assert [row.name for row in summary.float_layers] == ["transformer.wpe"]
    assert [row.operator for row in summary if row.int8] == [
        *("Embedding", *["Conv1D"] * 4, "Linear, tied to transformer.wte")
    ]
    assert error(converted(IDS).logits, model(IDS).logits) < 0.03
    assert converted.generate(IDS, max_new_tokens=2).shape == (2, 9)
    weights = (m.transformer.h[0].mlp.c_fc.weight for m in (converted, model))
    assert error(*weights) < 0.02
    converted.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 0.3 * 4 * model.num_parameters() + 9000


@pytest.mark.parametrize("assign", [False, True])
def test_tied_weights_stay_tied(assign):
    model, saved = quantize_dynamic(gpt2(1)), quantize_dynamic(gpt2())
    expected = saved(IDS).logits
    for state in (
        safetensors.torch.load(safetensors.torch.save(saved.state_dict())),
        gpt2().state_dict(),
    ):
        twin = copy.deepcopy(model)
        twin.load_state_dict(state, assign=assign)
        twin = pickle.loads(pickle.dumps(twin))
        assert torch.equal(twin(IDS).logits, expected)
        assert size(twin) == size(saved)
        twin.lm_head.weight[70] = 1
        assert error(twin.transformer.wte(IDS)[0, 1], torch.ones(64)) < 0.05


def test_a_state_with_separate_weights_unties_them():
    model, other = quantize_dynamic(gpt2()), gpt2()
    tied = model.state_dict()
    other.lm_head.weight = nn.Parameter(-other.lm_head.weight)
    model.load_state_dict(other.state_dict())
    assert error(model(IDS).logits, other(IDS).logits) < 0.03
    model.load_state_dict(tied)
    assert error(model(IDS).logits, -other(IDS).logits) < 0.03


def test_tied_layers_keep_their_own_biases():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(5, 64)
    model[1].weight = model[0].weight
    converted = quantize_dynamic(model)
    assert error(converted(x), model(x)) < 0.02
    assert "1.codes" not in converted.state_dict()


def test_a_weight_that_is_needed_in_float_does_not_make_the_model_grow():
    model = gpt2()
    model.resize_token_embeddings(9000, mean_resizing=False)
    converted = quantize_dynamic(model, skip=["transformer.wte"])
    assert converted.lm_head.weight is converted.transformer.wte.weight
    assert converted.summary()[-1].reason == "its weight is needed in float"


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_of_format_2_keeps_in_float_what_it_had_so(assign):
    def make():
        torch.manual_seed(0)
        model = nn.ModuleList([gpt2(), nn.MultiheadAttention(64, 2)])
        return model.eval()

    def use(model):
        hidden = model[0].transformer(IDS).last_hidden_state
        return model[0].lm_head(hidden), model[1](hidden, hidden, hidden)[0]

    old = make()
    old[0].lm_head = bevel.torch.Linear(64, 999, bias=False)
    old[0].lm_head.weight.copy_(old[0].transformer.wte.weight)
    state = old.state_dict() | {"0.lm_head.format_version": torch.tensor(2)}
    for _ in range(2):  # and again from today's format
        model = quantize_dynamic(make())
        model.load_state_dict(state, assign=assign)
        torch.testing.assert_close(use(model), use(old))
        state = model.state_dict()


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False, "dropout": 0.5},
        {"kdim": 24, "vdim": 40, "add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_multihead_attention(options, batch, need_weights):
    def tokens(count, width):
        x = torch.randn(count, *batch, width) * 2
        return x.movedim(0, -2) if model.batch_first else x

    model = nn.MultiheadAttention(32, 4, **options).eval()
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    converted = quantize_dynamic(nn.MultiheadAttention(32, 4, **options).eval())
    converted.load_state_dict(model.state_dict())
    inputs = tokens(5, 32), tokens(7, model.kdim), tokens(7, model.vdim)
    padding = torch.rand(*batch, 7) < torch.linspace(0, 0.9, 7)
    for masks in (
        {},
        {"key_padding_mask": padding, "attn_mask": torch.ones(5, 7, dtype=torch.bool).triu(1)},
        {"attn_mask": torch.randn(4 * sum(batch or [1]), 5, 7), "average_attn_weights": False},
    ):
        expected, actual, direct = (
            m(*inputs, need_weights=need_weights, **masks)
            for m in (model, converted, quantize_dynamic(model))
        )
        assert torch.equal(actual[0], direct[0])
        assert actual[0].shape == expected[0].shape
        assert 0 < error(actual[0], expected[0]) < 0.06
        if need_weights:
            torch.testing.assert_close(actual[1], expected[1], atol=0.08, rtol=0)
        else:
            assert actual[1] is None


def test_torchs_transformer_has_no_float_product_left():
    model, x = nn.Transformer(32, 2, 1, 1, 64, batch_first=True).eval(), torch.randn(3, 5, 32)
    converted = quantize_dynamic(model)
    assert all(p.ndim == 1 for p in converted.parameters())
    assert not converted.summary().float_layers
    assert error(converted(x, x), model(x, x)) < 0.02
    skipped = quantize_dynamic(model, skip=["decoder.layers.0.self_attn"])
    assert {row.reason for row in skipped.summary().float_layers} == {"skipped"}


def layer_class(forward, **more):
    return type("Layer", (nn.Linear,), {"forward": forward, **more})


LINEAR_FORWARDS = [
    lambda self, x: x @ self.weight.T + self.bias,
    lambda self, x: x @ self.weight + self.bias,
    lambda self, x: nn.functional.linear(x, self.weight.to(x.dtype), self.bias),
]
OTHER_FORWARDS = [
    lambda self, x: x @ self.weight.T,
    lambda self, x: x @ self.weight.T + self.bias + x,
    lambda self, x: nn.Linear.forward(self, x.clamp(max=1000)),
    lambda self, x: nn.Linear.forward(self, nn.functional.dropout(x, 1e-9, self.training)),
    lambda self, x: nn.Linear.forward(self, x) if x.sum() > 0 else x,
    lambda self, x, scale=1: nn.Linear.forward(self, x),
]


@pytest.mark.parametrize("forward", LINEAR_FORWARDS + OTHER_FORWARDS)
def test_a_module_converts_if_it_only_computes_a_linear_layer(forward):
    model = nn.Sequential(layer_class(forward)(32, 32), nn.Linear(32, 32)).eval()
    converted, x = quantize_dynamic(model), torch.randn(5, 32)
    assert (type(converted[0]) is bevel.torch.Linear) == (forward in LINEAR_FORWARDS)
    assert error(converted(x), model(x)) < 0.03
    assert error(converted[0].weight, model[0].weight) < 0.02


def test_a_layer_with_methods_of_its_own_stays():
    model = nn.Sequential(layer_class(nn.Linear.forward, merge=print)(8, 8), nn.Linear(8, 8))
    assert quantize_dynamic(model).summary()[0].reason == "a subclass"


class Subclass(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "found"),
    [
        (nn.ReLU, "no weight matrix"),
        (lambda: nn.Conv2d(3, 8, 3), r"1 Conv2d \(no dynamic form\)"),
        (lambda: Subclass(8, 8), "a subclass"),
        (lambda: nn.Embedding(8, 8), "a table"),
        (lambda: torch.jit.trace(nn.Sequential(nn.Linear(8, 8)), torch.ones(1, 8)), "Module"),
    ],
)
def test_converting_nothing_is_an_error(make, found):
    with pytest.raises(ValueError, match=f"no layer can be quantized.*{found}"):
        quantize_dynamic(make())


def test_a_model_keeps_a_summary_of_its_own():
    model = nn.Sequential()
    model.summary = nn.Linear(4, 4)
    assert type(quantize_dynamic(model).summary) is bevel.torch.Linear


# ---- Trained models ----


def trained(kind, name):
    transformers = pytest.importorskip("transformers")
    text = " ".join(Path(__file__).parents[2].joinpath("docs/memory.md").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    return model, ids[0, :768].view(3, 256)


@pytest.mark.large
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_perplexity_rises_by_under_3_percent(name):
    model, ids = trained("AutoModelForCausalLM", name)
    before, after = (m(ids, labels=ids).loss for m in (model, quantize_dynamic(model)))
    assert (after - before).exp() < 1.03
