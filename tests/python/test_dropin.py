"""Unchanged torchvision models under bevel.torch.enable()."""

import copy
import re
import runpy
import subprocess
import sys
import warnings

import pytest
import torch
from deform_oracles import assert_all_close, conv_case
from torch import nn
from torchvision.ops import DeformConv2d, deform_conv2d

import bevel.torch

FORWARD, BACKWARD = "torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.steer = nn.Conv2d(8, 27, 3, padding=1)
        self.conv = DeformConv2d(8, 6, 3, padding=1)

    def forward(self, x):
        x = self.stem(x)
        offset, mask = self.steer(x).split([18, 9], 1)
        return self.conv(x, offset, mask.sigmoid()).tanh()


X = torch.randn(2, 3, 10, 11, generator=torch.Generator().manual_seed(0))


def step(model, x=X):
    y = model(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), list(model.parameters()))]


def served():
    counts = bevel.torch.stats(reset=True)
    assert not any(count["fell_back"] for count in counts.values())
    return [counts[name]["served"] for name in (FORWARD, BACKWARD)]


def test_enable_and_disable_are_quiet_and_repeatable():
    expected = step(Block())
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            bevel.torch.enable()
            bevel.torch.enable()
        bevel.torch.stats(reset=True)
        assert_all_close(step(Block()), expected, 64)
        assert served() == [1, 1]
        bevel.torch.disable()
        bevel.torch.disable()
        assert all(map(torch.equal, step(Block()), expected))
        assert served() == [0, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model: torch.compile(model, fullgraph=True),
        torch.jit.script,
        lambda model: torch.export.export(model, (X,)).module(),
    ],
    ids=["compile", "script", "export"],
)
def test_a_model_captured_earlier_is_served(capture):
    model = capture(Block().to(memory_format=torch.channels_last))
    expected = step(model)
    bevel.torch.enable()
    bevel.torch.stats(reset=True)
    assert_all_close(step(model), expected, 64)
    assert served() == [1, 1]


def test_autocast():
    model = Block()
    expected = step(copy.deepcopy(model))
    bevel.torch.enable()
    bevel.torch.stats(reset=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(X)
    y.float().square().sum().backward()
    assert (y.dtype, model.conv.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_all_close([y, model.conv.weight.grad.bfloat16()], [expected[0], expected[5]], 4)
    assert served() == [1, 1]


def test_what_is_not_covered_falls_back_and_is_counted():
    # torchvision gives an output for an image smaller than the kernel; conv2d and Bevel do not.
    arguments = torch.ones(1, 1, 2, 2), torch.zeros(1, 18, 1, 1), torch.ones(1, 1, 3, 3)
    bevel.torch.enable()
    bevel.torch.stats(reset=True)
    assert deform_conv2d(*arguments, stride=2).item() == 4
    assert bevel.torch.stats()[FORWARD] == {"served": 0, "fell_back": 1}


def test_a_wrong_shape_raises_as_before_and_says_why():
    tensors, _ = conv_case(4, 3, (5, 5))
    bevel.torch.enable()
    with pytest.raises(RuntimeError, match=r"offset has shape .* dimension 2 differs"):
        deform_conv2d(**tensors, padding=1)


@pytest.mark.parametrize("weights", ["aliked-t16", "aliked-n16"])
def test_alikeds_trained_layers_on_a_photograph(root, data, weights):
    example = runpy.run_path(root / "examples/deform_aliked.py")
    model = example["load_encoder"](data / f"aliked/{weights}.safetensors")
    image = example["load_image"](None)
    with torch.no_grad():
        expected = model(image)
        bevel.torch.enable()
        bevel.torch.stats(reset=True)
        assert_all_close([model(image)], [expected], 128)
        assert served() == [4, 0]


def test_the_example_runs_and_draws(root, data, tmp_path):
    command = [
        root / "examples/deform_aliked.py",
        data / "aliked/aliked-t16.safetensors",
        "--plot",
        tmp_path / "$x$.png",
    ]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"differ by at most (\S+)", result.stdout)[1]) < 1e-4
    assert (tmp_path / "$x$.png").read_bytes().startswith(b"\x89PNG")
