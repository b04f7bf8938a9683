"""What a QuantizedModel's file can and cannot do."""

import json
import random
import sys
import types
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch
from static_models import Between, error, images, trained
from torch import nn
from torch.nn import functional

from bevel.torch import QuantizedModel, quantize_static
from bevel.torch._static import operators, saving

SAVED = Path(__file__).parents[1] / "compatibility/saved"
X = torch.randn(3, 2, 6, 6, generator=torch.Generator().manual_seed(0))
INPUT, OUTPUT = {"Ref": ["input_1"]}, {"Ref": ["linear"]}


def saved(version=1):
    return safetensors.torch.load_file(SAVED / f"static-{version}.safetensors")


def with_text(state, text):
    return state | {"graph": torch.tensor(list(text), dtype=torch.uint8)}


def edited(edit, version=1):
    """A well-formed file, whose graph ``edit`` has changed."""
    state = saved(version)
    graph = json.loads(bytes(state["graph"].numpy()))
    edit(*graph)
    state = with_text(state, json.dumps(graph).encode())
    if state.pop("checksum", None) is not None:
        state["checksum"] = saving.checksum(state)
    return state


def step(op, *args, name="last", bounds=None, **kwargs):
    """Of format 1."""
    pairs = {"dict": [list(item) for item in kwargs.items()]}
    return {"Step": [name, op, list(args), pairs, bounds, "", None, {"tuple": []}]}


def ending_in(*steps, version=1):
    def edit(parts, *_):
        if version == 1:
            parts[4] += steps
        else:
            text = json.dumps([{"Step": [*step["Step"][:4], ""]} for step in steps])
            text = text.replace(json.dumps(INPUT), json.dumps(parts[0]["dict"][0][1]))
            parts[4] += json.loads(text.replace(json.dumps(OUTPUT), json.dumps(parts[5])))
        parts[5] = [parts[5], {"Ref": ["last"]}]

    return edited(edit, version)


@pytest.mark.parametrize("version", [1, 2])
def test_a_listed_operator_runs(version):
    y, twice = QuantizedModel(ending_in(step("aten.mul.Tensor", OUTPUT, other=2), version=version))(
        X
    )
    assert torch.equal(twice, 2 * y)


def test_unfilled_memory_is_never_returned():
    empty = step("aten.empty_like.default", INPUT)
    assert not QuantizedModel(ending_in(empty))(X)[1].any()
    with pytest.raises(ValueError, match="no operator"):
        QuantizedModel(ending_in(empty, version=2))


def test_a_clamp_leaves_the_input_alone():
    x = X.clone()
    clamped = step("aten.alias.default", INPUT, bounds={"tuple": [0.0, 0.0]})
    assert not QuantizedModel(ending_in(clamped))(x)[1].any()
    assert torch.equal(x, X)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "bad",
    [
        step("aten.from_file.default", "scratch", shared=True, size=8),
        step("aten.fill_.Scalar", INPUT, value=8),
        step("aten.add.out", INPUT, other=INPUT, out=INPUT),
        step("aten.as_strided.default", INPUT, size=[9], stride=[1]),
        step("aten._unsafe_view.default", INPUT, size=[-1]),
        step("aten.set.source_Tensor", INPUT, source=INPUT),
        step("aten.resize.default", INPUT, size=[999]),
        step("aten.mul.left_t", [1], n=9),
        step("aten._print.default", "text"),
        step("builtins.print", "text"),
        step("bevel.network.default", [INPUT], index=0),
        step("bevel.relu", {"Ref": ["relu"]}, out=INPUT),
        step("aten.zeros.default", [1], device="meta"),
        step("aten.zeros.default", [1], device={"device": "cuda"}),
        step("aten.zeros.default", [1], pin_memory=True),
        step("aten.zeros.default", [1], dtype=12),
        step("aten.zeros.default", [1], dtype={"torch": "onnx"}),
        step("aten.zeros.default", [2**64]),
        step("aten.neg.default", {"Ref": ["last"]}),
    ],
    ids=lambda bad: bad["Step"][1],
)
def test_a_step_that_does_more_than_compute_is_refused(bad, version):
    with pytest.raises(ValueError, match="cannot load this model's graph"):
        QuantizedModel(ending_in(bad, version=version))


COLUMN = step("aten.ones.default", [10**6, 1], name="column")
ROW = step("aten.ones.default", [1, 10**6], name="row")
BY_COLUMN, BY_ROW = {"Ref": ["column"]}, {"Ref": ["row"]}


@pytest.mark.parametrize(
    "steps",
    [
        [step("aten.zeros.default", [10**6, 10**6])],
        [step("aten.arange.default", 10**12)],
        [step("aten.eye.default", 10**6)],
        [step("aten.repeat.default", OUTPUT, repeats=[10**6, 10**6])],
        [step("aten.pad.default", INPUT, pad=[10**6] * 4)],
        [step("aten.upsample_nearest2d.vec", INPUT, output_size=None, scale_factors=[1e5, 1e5])],
        [step("aten.adaptive_avg_pool2d.default", INPUT, output_size=[10**6, 10**6])],
        [
            step("aten.arange.default", 9, name="ids"),
            step("aten.one_hot.default", {"Ref": ["ids"]}, num_classes=10**12),
        ],
        [COLUMN, step("aten.expand.default", BY_COLUMN, size=[-1, 10**6])],
        [COLUMN, ROW, step("aten.add.Tensor", BY_COLUMN, other=BY_ROW)],
        [COLUMN, ROW, step("aten.mm.default", BY_COLUMN, mat2=BY_ROW)],
        [COLUMN, ROW, step("aten.einsum.default", "ij,jk->ik", tensors=[BY_COLUMN, BY_ROW])],
    ],
    ids=lambda steps: steps[-1]["Step"][1],
)
def test_a_huge_size_is_refused_before_it_is_allocated(steps):
    with pytest.raises(ValueError, match="elements at once"):
        QuantizedModel(ending_in(*steps))
    with pytest.raises(ValueError, match="elements at once"):
        QuantizedModel(ending_in(*steps, version=2))(X)


@pytest.mark.parametrize(
    "bad",
    [
        step("operator.pow", 9, 9**12),
        step("operator.mul", "x", 9**12),
        step("operator.mul", 2**62, 8),
    ],
)
def test_arithmetic_on_sizes_is_bounded(bad):
    with pytest.raises(ValueError, match="cannot load"):
        QuantizedModel(ending_in(bad))


def test_what_a_kernel_would_trust_is_checked():
    ones, ids = torch.ones, torch.zeros(3, dtype=torch.int64)
    norm = {"weight": None, "bias": None, "running_mean": ones(2), "running_var": ones(2)}
    lstm = {"has_biases": False, "num_layers": 1, "bidirectional": False, "batch_first": False}
    for name, x, kwargs in [
        ("batch_norm.default", X, norm | {"training": True}),
        ("embedding_bag.default", ones(2, 2), {"indices": ids, "offsets": ids[:0]}),
        ("embedding_bag.default", ones(2, 2), {"indices": ids, "offsets": torch.tensor([0, 9, 1])}),
        ("scaled_dot_product_attention.default", X, {"key": X, "value": X[:, :, :1]}),
        ("lstm.input", ones(2, 1, 9), lstm | {"hx": [ones(1, 1, 4)] * 2, "params": [ones(1)] * 2}),
    ]:
        with pytest.raises(ValueError, match="do not fit together"):
            operators.torch_operator(f"aten.{name}")(x, **kwargs)


def test_every_listed_operator_exists():
    assert not [name for name in operators._LISTED["aten"] if not hasattr(torch.ops.aten, name)]


def test_a_record_imports_and_calls_nothing(monkeypatch):
    calls = []

    @dataclass
    class Job:
        y: object

        def __post_init__(self):
            calls.append("made")

    module = types.ModuleType("lazy")
    module.Job, module.__getattr__ = Job, calls.append
    monkeypatch.setitem(sys.modules, "lazy", module)

    def edit(parts, _):
        parts[5] = [
            {"Record": ["lazy", name, {"dict": [["y", OUTPUT]]}]} for name in ("Job", "Far")
        ]

    results = QuantizedModel(edited(edit))(X)
    assert not {"made", "Far"} & set(calls)
    assert torch.equal(results[0].y, QuantizedModel(saved())(X))


def test_names_from_a_file_are_escaped():
    def edit(_, rows):
        rows[0][0] = rows[0][1] = "x\x1b[2J\n"

    assert r"x\x1b[2J\n" in str(QuantizedModel(edited(edit)).summary())
    for state in [
        ending_in(step("aten.\x1b.default")),
        ending_in(step("aten.gelu.default", INPUT, approximate="\x1b")),
        saved() | {"\x1b": X},
    ]:
        with pytest.raises(ValueError, match=r"cannot load|no part") as caught:
            QuantizedModel(state)
        assert str(caught.value).isprintable()


def damaged(state):
    text = bytes(state["graph"].numpy())
    yield from (with_text(state, t) for t in (b"", text[:-1], b"[" * 10**5, b"[" * 99 + b"]" * 99))
    yield from (state | {name: X} for name in ("epoch", "constant_more"))
    yield state | {"epoch": 3}
    for name, tensor in state.items():
        yield {key: value for key, value in state.items() if key != name}
        for other in (
            None,
            tensor.to(torch.cfloat),
            tensor.to("meta"),
            torch.cat([tensor.flatten(), tensor.new_ones(1)]),
        ):
            yield state | {name: other}


@pytest.mark.parametrize("version", [1, 2])
def test_damage_is_refused_and_the_old_model_stays(version):
    model = QuantizedModel(saved(version))
    expected = model(X)
    for state in damaged(saved(version)):
        with pytest.raises(ValueError, match=r"graph|state|format"):
            model.load_state_dict(state)
        assert torch.equal(model(X), expected)


def test_an_old_state_must_take_the_models_arguments():
    def edit(parts, _):
        parts[1] = 0

    with pytest.raises(ValueError, match="other arguments"):
        QuantizedModel(saved()).load_state_dict(edited(edit))


def test_the_checksum_finds_a_flipped_bit_in_any_tensor():
    draw = random.Random(0).randrange
    for name in [name for name, tensor in saved(2).items() if tensor.numel()] * 4:
        state = {key: tensor.clone() for key, tensor in saved(2).items()}
        data = state[name].view(-1).view(torch.uint8)
        data[draw(len(data))] ^= 1 << draw(8)
        with pytest.raises(ValueError, match=r"checksum|format"):
            QuantizedModel(state)


def _places(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from _places(item)


def test_a_fuzzed_graph_is_refused_or_runs():
    """Format 1 has no checksum. A changed guard or size may leave a model for other inputs."""
    rng, refused = random.Random(0), 0
    values = [None, True, -1, 0, 2**40, 0.5, "", "s31", [], [[]], {"tuple": []}, INPUT, OUTPUT]

    def replace(parts, rows):
        tree, key = rng.choice(list(_places([parts[:3], parts[4:], rows]))[3:])
        tree[key] = rng.choice(values)

    for round in range(80):
        text = bytearray(saved()["graph"].numpy())
        text[rng.randrange(len(text))] ^= 1 << rng.randrange(8)
        try:
            model = QuantizedModel(edited(replace) if round % 2 else with_text(saved(), text))
        except ValueError:
            refused += 1
            continue
        str(model.summary())
        try:
            model(X)
        except (TypeError, ValueError) as failure:
            assert "captured" in str(failure)  # noqa: PT017
    assert 40 < refused < 80


def test_a_fuzzed_network_is_refused_or_runs():
    """With its checksum mended. The builder and the planner check what a network holds."""
    rng, refused = random.Random(0), 0
    values = [None, True, -1, 0, 2**40, 0.5, "", "Relu", [], [[]], [3], {"tuple": []}, INPUT]

    def replace(parts, *_):
        tree, key = rng.choice(list(_places(parts[4])))
        tree[key] = rng.choice(values)

    for _ in range(300):
        try:
            model = QuantizedModel(edited(replace, 2))
        except ValueError:
            refused += 1
            continue
        with suppress(ValueError, TypeError, MemoryError):
            model(X)
    assert 150 < refused < 300


def test_format_1_loads_into_a_new_conversion_and_saves_as_format_2():
    layers = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3)
    model, old = quantize_static(nn.Sequential(*layers), [X], progress=False), saved()
    model.load_state_dict(old)
    state = model.state_dict()
    assert state["format_version"] == 2
    assert torch.equal(QuantizedModel(state)(X), QuantizedModel(old)(X))
    for name in (
        "constant__0_weight_codes",
        "constant__4_weight_codes",
        "constant__4_weight_scales",
    ):
        assert any(
            torch.equal(old[name], new) for new in state.values() if new.dtype == old[name].dtype
        )
    assert [row.operator for row in model.summary()][:2] == ["quantize", "conv+relu"]


def test_a_nan_gives_its_sample_nan_in_format_1():
    model, x = QuantizedModel(saved()), X.clone()
    expected = model(x)
    x[1, 1, 3, 4] = expected[1] = torch.nan
    torch.testing.assert_close(model(x), expected, rtol=0, atol=0, equal_nan=True)


def test_an_operator_off_the_list_is_named_at_conversion():
    model = trained(lambda: Between(lambda x: torch.linalg.lu_factor(x)[0]))
    with pytest.raises(ValueError, match=r"cannot be converted: .*linalg_lu_factor"):
        quantize_static(model, [images()], progress=False)


ORDINARY = [
    lambda y: torch.where(y > 0, y, torch.scalar_tensor(-1e30)).softmax(-1),
    lambda y: y[:, :, torch.arange(4)[:, None], torch.arange(4)],
    lambda y: y.repeat(1, 2, 1, 1).tile(2).repeat_interleave(2, 1).narrow(1, 0, 3),
    lambda y: torch.einsum("...ij,...kj->...ik", y, y) @ torch.linspace(0, 1, 6),
    lambda y: torch.cdist(y, y + 1) + torch.eye(6) + torch.outer(y[0, 0, 0], y[0, 0, 1]),
    lambda y: functional.scaled_dot_product_attention(y, y, y, is_causal=True),
    lambda y: functional.fold(functional.unfold(y, 2, padding=1), (6, 6), 2, padding=1),
    lambda y: functional.conv_transpose2d(y, torch.ones(2, 3, 2, 2), stride=2),
    lambda y: functional.interpolate(functional.pad(y, [1] * 4, "reflect"), None, 2, "bicubic"),
    lambda y: functional.grid_sample(y, y.permute(0, 2, 3, 1).tanh(), align_corners=False),
    lambda y: functional.adaptive_max_pool2d(y, 2).unfold(3, 2, 1).diag_embed(),
    lambda y: functional.one_hot(torch.arange(6), 6) * y.topk(2)[0].sum(-1, keepdim=True),
    lambda y: torch.fft.irfft(torch.fft.rfft(y, 8), 8),
    lambda y: torch.stft(y.flatten(1), 8, window=torch.hann_window(8), return_complex=True).abs(),
]


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.lstm = nn.EmbeddingBag(9, 6), nn.LSTM(6, 6, 2, bidirectional=True)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(12, 4))

    def forward(self, x, ids):
        y = self.lstm(x[:, 0] + self.bags(ids))[0]
        both = y.new_empty(y.shape)
        both[..., :6], both[..., 6:] = y[..., 6:].cumsum(0), y[..., :6].tril()
        return self.head(functional.normalize(both, dim=-1)), *(f(x) for f in ORDINARY)


@pytest.mark.filterwarnings("ignore")
def test_ordinary_float_operators_survive_saving():
    model, call = trained(Assorted), (X, torch.randint(9, (6, 4)))
    state = quantize_static(model, [call], progress=False).state_dict()
    assert max(map(error, QuantizedModel(state)(*call), model(*call))) < 0.03
