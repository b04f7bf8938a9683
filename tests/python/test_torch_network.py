"""to_network, and the translation of ATen's operators, against eager torch."""

import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import bevel
import bevel.torch
from bevel.torch import to_network
from bevel.torch._compile import backend

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench import zoo


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Applying(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)


def run(network, *inputs):
    names = [port.name for port in network.inputs]
    return list(network.run(dict(zip(names, inputs, strict=True))).values())


def check(model, *examples, tolerance=2e-5):
    """The first example is the traced one."""
    network = to_network(model, examples[0])
    for inputs in examples:
        with torch.no_grad():
            expected = tree_leaves(model(*(x.clone() for x in inputs)))
        assert_close(
            run(network, *inputs), expected, atol=tolerance, rtol=tolerance, equal_nan=True
        )
    return network


def kinds(network):
    return [node.kind for node in network.nodes]


def arithmetic(x):
    whole = (x * 9).long()
    return [
        *(2 - x, torch.add(x, whole, alpha=3), x // 0.3, whole // -4, whole % -4, whole.fmod(4)),
        *(x.div(0.3, rounding_mode="trunc"), whole / 4, 2**x, x.abs().rsqrt(), x.sign()),
        *((x * 1e-9).log1p() * 1e9, (x * 1e-9).expm1() * 1e9, x.log2(), x.atan2(x.flip(0))),
        *((whole > 0.5) & (x != 0) | ~x.isnan(), x.where(x > 0, -1), x.clamp(max=x[:1])),
        *(F.softplus(x, 2), F.elu(x), F.hardsigmoid(x), F.glu(x), F.logsigmoid(x), F.relu6(9 * x)),
        *((x.double() * 99).sin(), (x.double() * 99).cos()),
    ]


def reductions(x):
    return [
        *(x.sum(), (x > 0).sum(1), x.mean((0, 2), True), x.max(1), x.argmin(), (x > 1).any(-1)),
        *(x.var(1), x.std((1, 2), correction=0), x.norm(dim=1), F.normalize(x), x.logsumexp(0)),
        *(x.log_softmax(1), x.cumsum(1), x.topk(2, 1), x.sort(-1), x.round().cummax(1)),
        *(torch.cdist(x, x + 1), torch.bucketize(x, torch.tensor([-1.0, 0, 1]))),
    ]


def views(x):
    count = x.shape[1]
    return [
        *(x.flatten(1), x.mT.reshape(x.shape[0], -1), x[:, -2:, ::2], x[-1], x.chunk(2, -1)),
        *(x.roll(2, 1), x.unfold(1, 2, 1), x.repeat(2, 1, 1, 2), x.tril(), x.diagonal(1, 1, 2)),
        *(torch.stack([x, x.long()], 2), x.repeat_interleave(2, 1), x.new_full((count,), count)),
        *(F.pad(x, (1, -1, 0, 2), value=3), F.pad(x, (2, 1), "reflect"), x[:, : count // 2]),
        *(torch.arange(0.5, count, 0.7), torch.linspace(0, 1, 5) * x[0, 0, 0], torch.eye(count)),
    ]


def indexing(x):
    ids, rows = x[..., 0].argmax(1), torch.arange(x.shape[0])
    order = x.argsort(1)
    return [
        *(
            x[rows, ids],
            x[:, ids[:, None], [0, -1]],
            x[rows, :, ids % 4],
            x[x > 0],
            x[x[..., 0] > 0],
        ),
        *(x.gather(1, order), x.scatter(1, order[:, :1], 7), x.scatter_add(1, order // 2, x)),
        *(x.index_put((rows, ids), x[:, 0], accumulate=True), F.one_hot(ids, 9), x.nonzero()),
        x.scatter_reduce(1, order // 2, x, "amax", include_self=False),
        x.masked_scatter(x > 0, x.flip(1)),
    ]


def writes(x):
    y = x * 2
    row, column = y[0], y.transpose(0, 2)[1]
    y[:, 1:, ::2] += 1
    y[y > 2] = 0
    column.mul_(3)
    y.view(-1)[3] = 9
    y[:, 2:].type_as(y).neg_()
    F.dropout(y, 0.5, training=False, inplace=True).sub_(x.double())
    y[:, [0, 2]] = x[:, :2]
    return y, row, column, x.relu_()


def writes_to_parts(x):
    y = x + 1
    y.chunk(2, -1)[1].mul_(2)
    return y


@pytest.mark.parametrize(
    "function", [arithmetic, reductions, views, indexing, writes, writes_to_parts]
)
def test_operators_on_free_sizes(function):
    check(function, (torch.randn(2, 5, 4),), (torch.randn(3, 7, 4),))


def test_operators_on_images():
    def images(x, conv, up, group, volume):
        return [
            *(conv(x), conv(x[0]), up(x), group(x), F.instance_norm(x), volume(x[:, None])),
            *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 2, padding=1)),
            *(F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_max_pool2d(x, 1), F.pixel_shuffle(x, 2)),
            *(F.interpolate(x, scale_factor=factor) for factor in (2, 0.6, 1.05, 2.05)),
            *(F.interpolate(x, (13, 46), mode=mode) for mode in ("nearest", "bicubic")),
            F.interpolate(x, scale_factor=1.0625, mode="bilinear"),
            F.interpolate(x, (4, 5), mode="bilinear", antialias=True),
            F.grid_sample(
                x, x[:, :2].permute(0, 2, 3, 1), padding_mode="border", align_corners=True
            ),
        ]

    model = Applying(
        images,
        conv=nn.Conv2d(4, 6, (3, 5), padding="same", dilation=2, groups=2),
        up=nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
        group=nn.GroupNorm(2, 4),
        volume=nn.Conv3d(1, 2, 2, (2, 1, 1), 1),
    )
    check(model, (torch.randn(2, 4, 9, 14),), (torch.randn(3, 4, 21, 8),))


def test_sequence_layers():
    def layers(x, lstm, gru, encoder, head):
        q = x.unflatten(2, (2, 2)).transpose(1, 2)
        attend = F.scaled_dot_product_attention
        return [
            *(lstm(x), gru(x), encoder(x), head(x[:, 0]), attend(x, x, x, x[..., :1])),
            attend(q, q[:, :1], q[:, 1:], is_causal=True, enable_gqa=True),
        ]

    model = Applying(
        layers,
        lstm=nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(4, 3, batch_first=True),
        encoder=nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
        head=nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU()),
    )
    network = check(model, *((torch.randn(n, t, 4),) for n, t in [(2, 5), (3, 7), (1, 1)]))
    assert not {"BatchNormalization", "Relu", "Softmax", "Gelu"} & set(kinds(network))


def test_bevels_own_operators():
    def deformed(x, offset, conv):
        places, weights = (
            offset.reshape(-1, 9, 2, 2, 6, 2),
            offset.reshape(-1, 9, 2, 2, 12)[..., :6],
        )
        value, pixels = x.flatten(2).mT.unflatten(2, (2, 2)), offset.permute(0, 2, 3, 1)
        return [
            conv(x, offset, offset[:, :9]),
            bevel.torch.deform_conv2d(x, offset, conv.weight, padding=1),
            bevel.torch.multi_scale_attention(value, [(4, 5), (2, 2)], places, weights),
            bevel.torch.dcn_v3(
                x.permute(0, 2, 3, 1), pixels, pixels[..., :9], 3, 1, 1, offset_scale=2
            ),
        ]

    model = Applying(deformed, conv=torchvision.ops.DeformConv2d(4, 3, 3, padding=1))
    network = check(model, *((torch.randn(n, 4, 4, 6), torch.rand(n, 18, 4, 6)) for n in (2, 3)))
    assert (
        kinds(network).count("PackedDeformConv") == kinds(network).count("DeformableAttention") == 2
    )


def test_embedding_bags_and_int8_layers():
    def pooled(ids, offsets, linear, **bags):
        return [linear(bags["own"](ids, offsets)), *(bag(ids, offsets) for bag in bags.values())]

    model = Applying(
        pooled,
        linear=bevel.torch.Linear.from_float(nn.Linear(8, 3)),
        own=bevel.torch.EmbeddingBag(9, 8, mode="sum", dtype="int8"),
        mean=nn.EmbeddingBag(9, 8, padding_idx=-2),
        largest=nn.EmbeddingBag(9, 8, mode="max"),
    )
    examples = ([1, 7, 2, 2, 8], [0, 2, 2]), ([7, 3, 4, 0, 5, 6], [0, 1, 3, 6])
    network = check(model, *(tuple(map(torch.tensor, example)) for example in examples))
    assert "Int8Linear" in kinds(network)


def test_ports_are_named_and_the_file_opens(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Embedding(9, 4), nn.Dropout(), nn.Linear(4, 2))

        def forward(self, ids, extra, scale=1.0):
            pair = namedtuple("Pair", "first second")(ids + len(ids), None)
            return {"logits": self.body(ids) * extra["gain"] * scale, "pair": pair, "ids": ids}

    model, ids, gain = Model(), torch.tensor([[1, 2, 3]]), torch.tensor(2.0)
    to_network(model, {"ids": ids, "extra": {"gain": gain}, "scale": 3.0}).save(tmp_path / "net")
    assert model.training
    network = bevel.Network(tmp_path / "net")
    assert network.inputs == (
        ("ids", "int64", ("batch", "sequence")),
        ("extra.gain", "float32", ()),
    )
    assert [port.name for port in network.outputs] == ["logits", "pair.first", "ids_"]
    assert ("body.2", "Linear") in network.nodes
    ids = torch.randint(9, (4, 6))
    assert_close(run(network, ids, gain)[:2], [model.eval().body(ids).detach() * 6, ids + 4])


def test_a_hook_that_the_model_adds_once_is_not_left_to_be_added_again():
    class Lazy(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "is_hooked"):
                self.is_hooked = self[0].register_forward_hook(lambda _, x, y: y + 1) is not None
            return super().forward(x)

    model, x = Lazy(nn.ReLU()), torch.ones(2, 3)
    assert_close(run(to_network(model, (x,)), x)[0], x + 1)
    assert_close(model(x), x + 1)


def test_sizes_that_take_another_path_are_refused():
    def model(x):
        y = x.flip(1) if x.shape[1] > 1 else x  # a shortcut, to the same result
        y = y * 2 if x.shape[1] < 6 else y
        return y + 1 if x.shape[0] == 1 else y

    network = check(model, (torch.randn(2, 4),), (torch.randn(3, 5),), (torch.randn(3, 1),))
    with pytest.raises(ValueError, match=r"takes only sizes for which x.shape\[1\] < 6"):
        run(network, torch.randn(2, 6))
    with pytest.raises(ValueError, match=r"x.shape\[0\] != 1"):
        run(network, torch.randn(1, 4))
    assert check(model, (torch.randn(1, 4),)).inputs[0].shape == (1, "sequence")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x[0]) + x


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (
            nn.Sequential(Applying(lambda x: x.lgamma().median())),
            "aten::lgamma in '0'.*aten::median",
        ),
        (lambda x: x + torch.rand_like(x), r"aten::rand_like \(it is random\)"),
        (lambda x: x.bfloat16().exp(), "torch.bfloat16"),
        (lambda x: x if x.sum() > 0 else -x, "torch.export cannot capture"),
        (Counting(), "writes to 'total'"),
    ],
)
def test_what_cannot_be_a_network_is_refused(model, words):
    with pytest.raises(ValueError, match=words):
        to_network(model, (torch.ones(2, 3),))


FUSED = {
    "bert": {"Attention", "LayerNormalization", "SkipPadding"},
    "rt_detr": {"DeformableAttention"},
    "deformable_detr": {"DeformableAttention"},
}
SPELLED_OUT = {"Erf", "GridSample", "Conv", "Gemm", "BatchNormalization"}


@pytest.mark.parametrize("way", ["to_network", "compile"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.large] * (name != "bert")) for name in zoo.SMALL]
)
@torch.no_grad()
def test_real_architectures(name, way, monkeypatch):
    specimen, networks, plain_run = zoo.SMALL[name](), [], bevel.Network.run
    monkeypatch.setattr(
        bevel.Network, "run", lambda net, x: networks.append(net) or plain_run(net, x)
    )
    model, inputs = specimen.model.eval(), tuple(specimen.inputs.values())
    if way == "compile":
        torch._dynamo.reset()
        bevel.torch.stats(reset=True)
        outputs = tree_leaves(torch.compile(model, backend=backend)(*inputs))
        assert not any(counts["fell_back"] for counts in bevel.torch.stats().values())
    else:
        outputs = run(to_network(model, inputs), *inputs)
    for ours, theirs in zip(outputs, tree_leaves(model(*inputs)), strict=True):
        assert_close(ours, theirs, rtol=0, atol=2e-4 * float(theirs.abs().max()))
    found = {kind for network in networks for kind in kinds(network)}
    assert found >= FUSED.get(name, set())
    assert not found & SPELLED_OUT
