"""Small models for the tests of static quantization."""

import logging
from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

# pytest attaches handlers to loggers that do not propagate, and torch.export then logs every stack.
logging.getLogger("torch.__trace").propagate = True

Heads = namedtuple("Heads", "logits features")


def images(batch=4, side=12, seed=0):
    return torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(seed))


def batches(count=3):
    return [images(seed=seed) for seed in range(count)]


def error(value, exact):
    assert value.shape == exact.shape
    assert value.dtype == exact.dtype
    return float((value - exact.detach()).norm() / exact.detach().norm())


def trained(make, seed=0):
    """With statistics that make a wrongly folded batch norm show."""
    torch.manual_seed(seed)
    model = make()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.uniform_(-0.3, 0.3)
            module.running_var.uniform_(0.3, 2)
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.uniform_(-0.3, 0.3)
    return model.eval()


class Residual(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        skip = functional.max_pool2d(self.stem(x), 2)
        y = self.norm(self.conv(skip))
        y += skip
        y = functional.adaptive_avg_pool2d(functional.relu(y), 1)
        return self.head(y.view(x.size(0), -1))


class Between(nn.Module):
    """A function between two convolutions."""

    def __init__(self, function, channels=8):
        super().__init__()
        self.first, self.function = nn.Conv2d(3, 8, 3, padding=1), function
        self.last = nn.Conv2d(channels, 4, 1, bias=False)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.words = nn.Conv2d(3, 8, 3), nn.Embedding(10, 8)
        self.head = nn.Sequential(
            nn.Linear(16, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 5)
        )

    def forward(self, x, ids, gain=1.0):
        features = self.image(x).relu()
        logits = self.head(torch.cat([features.mean((2, 3)), self.words(ids)], 1) * gain)
        return {"heads": Heads(logits, features), "ids": [ids + 1, None]}


PARAMETRISATIONS = {
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": lambda layer: parametrizations.orthogonal(layer, orthogonal_map="cayley"),
    "prune": lambda layer: prune.l1_unstructured(
        prune.l1_unstructured(layer, "weight", 0.3), "bias", 0.5
    ),
    "parametrize": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
}


class Parametrised(nn.Module):
    """Its last call left tensors with a history, and an optimizer has taken a step since."""

    def __init__(self, apply):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = apply(nn.Conv1d(4, 4, 3)), apply(nn.Linear(14, 8))
        self.kept = {"offsets": [torch.ones(8, requires_grad=True) * 0.1]}
        self(torch.randn(2, 4, 16))
        for parameter in self.parameters():
            parameter.data.mul_(1.5)

    def forward(self, x):
        return self.head(self.conv(x)) + self.kept["offsets"][0]


def snapshot(model):
    """Which object each attribute is, and the value of each tensor."""
    tables = [t for m in model.modules() for t in (vars(m), m._parameters, m._buffers)]
    values = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    return [{name: id(value) for name, value in table.items()} for table in tables], values
