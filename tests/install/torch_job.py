"""The same for a user of torch: two int8 conversions, and a drop-in. It prints torch's version."""

import sys
from pathlib import Path

import torch
from torch import nn

import bevel.torch

assert Path(bevel.__file__).is_relative_to(sys.prefix), bevel.__file__

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10))
images = torch.randn(32, 3, 8, 8)
exact = model(images)
for int8 in bevel.torch.quantize_dynamic(model), bevel.torch.quantize_static(model, [images]):
    assert 0 < (int8(images) - exact).norm() < 0.05 * exact.norm()

bags, ids = nn.EmbeddingBag(100, 16, padding_idx=0), torch.randint(100, (32, 5))
pack = torch.ops.quantized.embedding_bag_4bit_prepack
stock = bags(ids), pack(bags.weight)
bevel.torch.enable()
torch.testing.assert_close((bags(ids), pack(bags.weight)), stock)
served = sum(counts["served"] for counts in bevel.torch.stats().values())
assert served == (2 if torch.__version__ >= "2.13" else 0)

print(torch.__version__)
