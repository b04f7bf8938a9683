"""Real architectures from both of torch's exporters, against ONNX Runtime."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import bevel

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench import zoo

QUICK = {
    *((name, False) for name in ("bert", "vit", "mobilenetv3", "convnext", "unet", "rt_detr")),
    ("roberta", True),
}
EXPORTS = [
    pytest.param(name, dynamo, marks=[] if (name, dynamo) in QUICK else [pytest.mark.large])
    for name in zoo.SMALL
    for dynamo in (False, True)
]


def same_bits(ours, theirs):
    return all(a.tobytes() == b.tobytes() for a, b in zip(ours, theirs, strict=True))


def check_export(path, oracle):
    inputs = dict(np.load(path.with_suffix(".npz")))
    network = bevel.Network(path)
    outputs = list(network.run(inputs).values())
    expected = onnxruntime.InferenceSession(oracle).run(None, inputs)
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4 * np.abs(theirs).max())

    if len(next(iter(inputs.values()))) > 1:
        alone = network.run({name: array[1:2] for name, array in inputs.items()})
        assert same_bits(alone.values(), [output[1:2] for output in outputs])
    network.save(own := path.with_suffix(".safetensors"))
    for threads, tier in enumerate(bevel.info()["available_isas"], 2):
        bevel.set_num_threads(threads)
        bevel.set_isa(tier)
        assert same_bits(bevel.Network(own).run(inputs).values(), outputs), tier


@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_an_export_agrees_with_onnx_runtime_and_keeps_its_bits(name, dynamo, tmp_path):
    oracle = path = tmp_path / "model.onnx"
    zoo.export(zoo.SMALL[name], path, dynamo)
    if name == "deformable_detr" and not dynamo:  # ONNX Runtime lacks its grids' type, float64
        zoo.export(zoo.SMALL[name], oracle := tmp_path / "twin.onnx", True)
    check_export(path, oracle)
