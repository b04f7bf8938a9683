"""What a new user might run: it trains tables, saves them in int8 and scores from the file."""

import sys
from pathlib import Path

import numpy as np

import bevel
from bevel import embedding
from bevel.jagged import KeyedJagged
from bevel.quantized import Linear, choose_parameters, quantize

assert Path(bevel.__file__).is_relative_to(sys.prefix), bevel.__file__

generator = bevel.random.Generator(0)
ids, wanted = np.arange(3000).reshape(1000, 3), generator.randn((1000, 16))
batch = KeyedJagged(["viewed"], ids.ravel(), np.full(1000, 3))
tables = {"items": embedding.Table(generator.randn((3000, 16)))}
model, optimizer = embedding.Collection(tables, {"viewed": "items"}), embedding.SGD(lr=0.1)
for _ in range(40):
    model.step(batch, model(batch) - wanted, optimizer)
np.testing.assert_allclose(tables["items"].rows[ids].sum(1), wanted, atol=1e-4)

embedding.save("items.safetensors", {"items": embedding.Table(tables["items"].rows, "int8")})
pooled = embedding.Collection(embedding.load("items.safetensors"), {"viewed": "items"})(batch)
weight = generator.randn((8, 16))
parameters = choose_parameters(weight, "int8", axis=0, symmetric=True)
scores = Linear(quantize(weight, *parameters, "int8", axis=0))(pooled)
exact = wanted @ weight.T
assert np.linalg.norm(scores - exact) < 0.02 * np.linalg.norm(exact)

halves = embedding.Table(wanted).dequantize("bfloat16")
np.testing.assert_allclose(embedding.Table(halves).rows, wanted, rtol=2**-8)

assert "torch" not in sys.modules
print("ok")
