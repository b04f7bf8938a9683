"""torch.compile(backend="bevel"), against eager torch."""

import copy
import gc
import os
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from processes import python_output
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import bevel.torch
from bevel.torch._compile import backend


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()
    bevel.torch.stats(reset=True)


def compiled(model, **settings):
    return torch.compile(model, backend=backend, **settings)


def counted(outcome):
    return {name: n[outcome] for name, n in bevel.torch.stats().items() if n[outcome]}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.head = nn.Linear(4, 5)
        self.eval()

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x[:, :1]
        return self.head(y.relu_().mean((2, 3)))


def image(batch=2, size=6):
    return torch.randn(batch, 3, size, size)


def test_torch_finds_the_backend_without_an_import(root, tmp_path):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    (group, entries), *_ = project["entry-points"].items()
    (info := tmp_path / "bevel-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bevel\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nbevel = {entries['bevel']}\n")
    source = """
import sys, torch
assert "bevel" not in sys.modules
print(torch.compile(lambda x: x.relu() + 1, backend="bevel")(torch.tensor([-1.0, 2.0])).tolist())
print(sys.modules["bevel.torch"].stats()["aten::relu"], {"onnx", "onnxscript"} & sys.modules.keys())
"""
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    assert python_output(source, PYTHONPATH=path).splitlines() == [
        "[1.0, 3.0]",
        "{'served': 1, 'fell_back': 0} set()",
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_shapes_may_change_in_any_gradient_mode(mode):
    model = Block()
    fast = compiled(model)
    with mode():
        for x in image(), image(3, 9), image(5, 4):
            got, expected = fast(x), model(x)
            assert_close(got, expected)
            assert got.requires_grad == expected.requires_grad
    assert counted("served")["aten::conv2d"] == 3
    assert not counted("fell_back")


def test_what_bevel_lacks_stays_with_torch_and_is_named():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)

    def model(x):
        y = torch.lgamma(first(x).abs() + 1)
        print(end="")  # a graph break
        return second(y) + (y.half() * 2).float() + torch.rand_like(y)

    x, results = torch.randn(3, 4), []
    for run in model, compiled(model):
        torch.manual_seed(1)
        results.append(run(x))
    assert_close(*results, atol=5e-3, rtol=1e-3)
    assert counted("served")["aten::linear"] == 2
    assert counted("fell_back") == {
        "aten::lgamma": 1,
        "aten::to": 2,
        "aten::mul": 1,
        "aten::rand_like": 1,
    }


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(Block().state_dict()),
    "assign": lambda model: model.load_state_dict(Block().state_dict(), assign=True),
    "in place": lambda model: model.conv.weight.mul_(2),
    "through data": lambda model: model.head.weight.data[1, 2].add_(5),
    "new data": lambda model: setattr(model.head.bias, "data", torch.randn(5)),
    "new parameter": lambda model: setattr(model.head, "bias", nn.Parameter(torch.randn(5))),
    "buffer": lambda model: model.norm.running_var.fill_(3),
    "numpy": lambda model: model.head.bias.detach().numpy().fill(7),
}


@torch.no_grad()
def test_changed_weights_are_noticed():
    model, x = Block(), image()
    fast = compiled(model)
    for name, change in CHANGES.items():
        before = fast(x)
        change(model)
        assert_close(fast(x), model(x), msg=name)
        assert not torch.equal(model(x), before)
    assert not counted("fell_back")


@torch.no_grad()
def test_new_values_are_noticed_without_the_guards_on_modules():
    model, x = Block(), image()
    unguarded = torch.compiler.skip_guard_on_all_nn_modules_unsafe
    fast = compiled(model, options={"guard_filter_fn": unguarded})
    for name in "in place", "new parameter":
        fast(x)
        CHANGES[name](model)
        assert_close(fast(x), model(x), msg=name)


@torch.no_grad()
def test_weights_that_are_slices_of_one_tensor_are_told_apart():
    model, x, stacked = nn.Linear(4, 4), torch.randn(3, 4), torch.randn(2, 4, 4)
    fast = compiled(model)
    for index in 0, 1, 0:
        model.weight.data = stacked[index]
        assert_close(fast(x), model(x))
    assert not counted("fell_back")


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
@torch.no_grad()
def test_a_hook_may_come_and_go(kind):
    model, x = Block(), image()
    fast, plain = compiled(model), model(x)
    fast(x)
    with getattr(model.norm, f"register_{kind}_hook")(lambda _, inputs, *result: inputs[0] * 2):
        assert not torch.allclose(model(x), plain)
        assert_close(fast(x), model(x))
    assert_close(fast(x), plain)


@torch.no_grad()
def test_a_hook_belongs_to_its_own_instance():
    plain, hooked, x = Block(), Block(), image()
    hooked.conv.register_forward_hook(lambda _, inputs, result: -result)
    for model in plain, hooked, plain:
        assert_close(compiled(model)(x), model(x))


def test_a_backward_hook_may_come_later():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4, requires_grad=True)
    fast = compiled(model)
    fast(x)
    model[1].register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 2,))
    assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (fast, model)))


@torch.no_grad()
def test_weights_that_numpy_holds_are_read_in_each_call():
    model, x = Block(), image()
    foreign = np.ones((5, 4), np.float32)
    model.head.weight = nn.Parameter(torch.from_numpy(foreign))
    exported = model.conv.weight.detach().numpy()
    fast = compiled(model)
    for array in foreign, exported, foreign:
        fast(x)
        array[0] += 1
        assert_close(fast(x), model(x))
    assert not counted("fell_back")


@torch.no_grad()
def test_mapped_weights_are_packed_once_and_still_watched(tmp_path, monkeypatch):
    safetensors = pytest.importorskip("safetensors.torch")
    model, x = Block(), image()
    safetensors.save_file(Block().state_dict(), tmp_path / "block")
    model.load_state_dict(safetensors.load_file(tmp_path / "block"), assign=True)
    expected, fast, seen = model(x), compiled(model), []
    run = bevel.Network.run
    monkeypatch.setattr(bevel.Network, "run", lambda net, x: seen.append(net) or run(net, x))
    for _ in range(2):
        assert_close(fast(x), expected)
        model(x)
    assert seen[0] is seen[1]
    assert len(seen[0].inputs) == 1
    model.head.weight.data[0, 0] += 1
    assert_close(fast(x), model(x))


@torch.no_grad()
def test_weights_that_change_in_every_call_go_to_torch_until_they_settle():
    model, x = Block(), image()
    fast = compiled(model)
    for _ in range(7):
        model.head.bias += 1
        assert_close(fast(x), model(x))
    assert counted("fell_back")["aten::linear"] == 3
    assert_close(fast(x), model(x))
    assert counted("served")["aten::linear"] == 5


@torch.no_grad()
def test_instances_and_threads_share_compiled_code():
    models, x = [Block() for _ in range(3)], image()
    fast = [compiled(model) for model in models]
    fast[0](x)

    def run(index):
        with torch.no_grad():
            return fast[index % 3](x)

    with ThreadPoolExecutor(4) as pool:
        for index, got in enumerate(pool.map(run, range(24))):
            assert_close(got, models[index % 3](x))
    assert counted("served")["aten::conv2d"] == 25


@torch.no_grad()
def test_a_deleted_model_frees_its_network(monkeypatch):
    run, networks = bevel.Network.run, weakref.WeakSet()
    monkeypatch.setattr(bevel.Network, "run", lambda net, x: networks.add(net) or run(net, x))
    fast = compiled(Block())
    fast(image())
    other = compiled(Block())
    other(image())
    assert len(networks) == 2
    del other
    gc.collect()
    assert len(networks) == 1


class Tangled(nn.Module):
    """One weight on both sides of an operator that stays with torch, and ways without gradients."""

    def __init__(self):
        super().__init__()
        self.layer, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.layer(x)
        with torch.no_grad():
            scale = self.unused(x).abs().mean()
        z = self.layer(torch.lgamma(y.abs() + 1)) * scale + y.detach() + y.data
        z[:, :2] = y[:, 2:] ** 2
        return z, z[0], scale


def test_gradients_are_those_of_torch():
    model, x = Tangled(), torch.randn(3, 4, requires_grad=True)
    twin, found = copy.deepcopy(model), []
    for run, own in (model, model), (compiled(twin), twin):
        for _ in range(2):
            z, row, scale = run(x)
            assert not scale.requires_grad
            row.mul_(2)
            (slope,) = torch.autograd.grad(z.square().sum(), x, create_graph=True)
            slope.sum().backward(inputs=list(own.parameters()))
        found.append([z, slope, *(p.grad for p in own.parameters())])
    assert_close(*found, atol=1e-4, rtol=1e-4)
    assert counted("served")["aten::linear"] == counted("fell_back")["aten::linear"] == 3


def test_training_updates_statistics_and_weights():
    model, x = Block().train(), image()
    twin = copy.deepcopy(model)
    for run, own in (model, model), (compiled(twin), twin):
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    assert_close(twin.state_dict(), model.state_dict())


def test_a_custom_backward_is_kept():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x + 1

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient

    x = torch.ones(3, requires_grad=True)
    compiled(lambda x: Doubling.apply(x).sum())(x).backward()
    assert x.grad.tolist() == [2, 2, 2]


@torch.no_grad()
def test_autocast_gives_what_torch_gives():
    model, x = Block(), image()
    fast = compiled(model)
    assert_close(fast(x), model(x))
    with torch.autocast("cpu"):
        assert_close(fast(x), model(x), rtol=0, atol=0)
    inner = torch.autocast("cpu")(model.forward)
    assert_close(compiled(inner)(x), inner(x), rtol=0, atol=0)
    assert counted("fell_back") == {"autocast": 2}


def test_writes_to_inputs_and_buffers_happen_in_order():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x, alias):
            row, before = x[0], alias * self.total.exp()
            self.total += x.mean(0)
            x.mul_(2)
            scratch = torch.zeros(4)
            scratch.chunk(2)[1].add_(row[:2])
            return before, row + alias + self.total + scratch, row

    results = []
    for run in Counting(), compiled(Counting()):
        x = torch.arange(8.0).view(2, 4) / 8
        results.append([run(x, x[1]) for _ in range(2)])
        assert results[-1][0][2].data_ptr() == x.data_ptr()
    assert_close(*results)


def test_results_have_the_strides_of_torch():
    def model(x, y):
        return (
            x.relu(),
            (y.transpose(0, 2) + 1).lgamma(),
            (y.permute(1, 2, 0) * 2).permute(2, 0, 1).view(-1),
        )

    x, y = image().contiguous(memory_format=torch.channels_last), torch.rand(2, 3, 4)
    assert_close(compiled(model)(x, y), model(x, y), check_stride=True)


def test_numbers_may_change():
    norm = nn.LayerNorm(4)

    def model(x, count, scale):
        return F.leaky_relu(norm(x)[:count] * scale + count, scale)

    fast, x = compiled(model, dynamic=True), torch.randn(6, 4)
    for count, scale, norm.eps in (2, 0.5, 1e-5), (3, 0.5, 1e-5), (4, 0.25, 1e-5), (4, 0.25, 1.0):
        assert_close(fast(x, count, scale), model(x, count, scale))
    assert counted("served")["aten::layer_norm"] == 4


@torch.no_grad()
def test_attention_is_served_as_a_cache_grows():
    def step(token, keys, values):
        keys, values = torch.cat([keys, token], 2), torch.cat([values, -token], 2)
        return F.scaled_dot_product_attention(token, keys, values)

    fast = compiled(step)
    for batch, length in (2, 3), (2, 4), (2, 5), (3, 6):
        inputs = [torch.randn(batch, 2, n, 8) for n in (1, length, length)]
        assert_close(fast(*inputs), step(*inputs))
    assert not counted("fell_back")


def test_a_size_is_not_asked_for_a_gradient():
    def model(x, count):
        return x.repeat(count, 1).relu()

    x = torch.randn(3, 4)
    assert_close(compiled(model, dynamic=True)(x, 2), model(x, 2))


@torch.no_grad()
def test_a_result_that_bevel_lacks_may_go_unused():
    def model(x):
        return F.max_pool2d(x, 2, return_indices=True)[0].relu()

    x = image()
    assert_close(compiled(model)(x), model(x))
    assert not counted("fell_back")


def test_vmap_is_served_without_gradients():
    block, x = Block(), image()

    def model(x):
        y = block(x)
        return torch.vmap(lambda row: row @ row.detach())(y)

    fast = compiled(model)
    with torch.no_grad():
        assert_close(fast(x), model(x))
    assert not counted("fell_back")
    assert_close(*(torch.autograd.grad(run(x).sum(), block.head.bias) for run in (fast, model)))
    assert counted("fell_back") == {"torch.func": 1}


@torch.no_grad()
def test_a_refused_graph_leaves_no_mode_on():
    def mixed(x):
        with torch.autocast("cpu"):
            return x @ x

    x = torch.randn(2, 4, 4)
    for model in lambda x: torch.vmap(mixed)(x), lambda x: torch.func.grad(torch.sum)(x):
        assert_close(compiled(model)(x), model(x))
    with torch.autograd.graph.save_on_cpu():  # which torch.func forbids
        pass
    depth = torch.autocast_increment_nesting() - 1  # above 0, autocast keeps stale weights
    torch.autocast_decrement_nesting()
    assert depth == 0


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_error_is_that_of_torch(wrong):
    fast = compiled(nn.Embedding(5, 3))
    fast(torch.tensor([0, 4]))
    with pytest.raises(IndexError, match="index out of range in self"):
        fast(torch.tensor([0, wrong]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"int4": True}, r"options has \['int4'\]"),
        ({"max_error": 0.1}, "need the option"),
        ({"int8": True, "max_error": -1}, "expected 0 or more"),
        ({"int8": True, "calibration_calls": [1]}, "expected a count"),
    ],
)
def test_wrong_options_are_refused(options, words):
    with pytest.raises(RuntimeError, match=words):
        compiled(Block(), options=options)(image())


def error(got, expected):
    return float((got - expected).norm() / (expected - expected.mean()).norm())


@pytest.mark.parametrize("options", [{}, {"max_error": 0.05, "calibration_calls": 3}])
@torch.no_grad()
def test_int8_is_near_float_whatever_the_first_call_held(options):
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 64)).eval()
    fast = compiled(model, options={"int8": True, **options})
    for _ in range(options.get("calibration_calls", 1)):
        fast(torch.randn(8, 32, 4, 4) * (1 if options else 0.01))
    x = torch.randn(8, 32, 4, 4)
    assert 1e-4 < error(fast(x), model(x)) < 0.05
    model[3].weight.neg_()
    assert error(fast(x), model(x)) < 0.05


@torch.no_grad()
def test_int8_stays_in_float_where_it_would_miss_max_error():
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    assert_close(compiled(model, options={"int8": True, "max_error": 1e-6})(x), model(x))


def test_int8_serves_a_region_without_layers():
    x = torch.randn(4)
    assert_close(compiled(torch.relu, options={"int8": True})(x), x.relu())
    assert counted("served") == {"aten::relu": 1}


@torch.no_grad()
def test_a_write_to_a_dynamic_int8_layer_is_noticed():
    model, x = bevel.torch.quantize_dynamic(nn.Sequential(nn.Linear(8, 4))), torch.randn(3, 8)
    fast = compiled(model)
    assert_close(fast(x), model(x))
    model[0].weight[1] += 1
    assert_close(fast(x), model(x))
    assert counted("served")["bevel::linear_dynamic"] == 2


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fast_paths_of_torchs_transformer_layers(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, hidden = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    def model(x):
        return layer(x, src_key_padding_mask=hidden), layer.self_attn(x, x, x, hidden)

    assert_close(compiled(model)(x), model(x))
    assert not counted("fell_back")


@pytest.mark.large
@torch.no_grad()
def test_grounding_dino_gets_deformable_attention(monkeypatch):
    import transformers

    run, networks = bevel.Network.run, set()
    monkeypatch.setattr(bevel.Network, "run", lambda net, x: networks.add(net) or run(net, x))
    windows = {"embed_dim": 16, "depths": [1] * 3, "num_heads": [1, 2, 2], "window_size": 4}
    words = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(**windows, out_indices=[2, 3]),
        text_config=transformers.BertConfig(**words, vocab_size=1100),
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 10},
        **{"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "num_feature_levels": 3},
    )
    model = transformers.GroundingDinoForObjectDetection(config).eval()
    inputs = image(1, 64), torch.tensor([[101, 5, 6, 1012, 7, 1012, 102]])
    assert_close(compiled(model)(*inputs).pred_boxes, model(*inputs).pred_boxes, atol=1e-4, rtol=0)
    kinds = [node.kind for network in networks for node in network.nodes]
    assert (kinds.count("DeformableAttention"), kinds.count("GridSample")) == (3, 0)
