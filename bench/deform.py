"""Deformable convolution and attention beside torchvision, ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine, onnx_peers
from bench.harness import (
    Contender,
    Prepared,
    Race,
    Result,
    Values,
    print_header,
    print_row,
    relative_error,
    summarise,
    three_digits,
)

PACKAGES = ["torch", "torchvision", "onnxruntime", "openvino"]


@dataclass(frozen=True)
class Layer:
    model: str
    inputs: int
    outputs: int
    height: int
    width: int
    kernel: int = 3
    offset_groups: int = 1
    groups: int = 1

    def __str__(self) -> str:
        shape = f"{self.inputs}>{self.outputs}, {self.height}x{self.width}, k{self.kernel}"
        return (
            shape
            + f", D{self.offset_groups}" * (self.offset_groups > 1)
            + f", G{self.groups}" * (self.groups > 1)
        )


LAYERS = [
    Layer("BiRefNet", 64, 256, 256, 256, 7),
    Layer("BiRefNet", 64, 256, 256, 256, 3),
    Layer("BiRefNet", 64, 256, 256, 256, 1),
    Layer("BiRefNet", 64, 256, 32, 32, 3),
    Layer("BiRefNet", 64, 256, 32, 32, 1),
    Layer("CenterNet", 64, 64, 128, 128),
    Layer("CenterNet", 512, 256, 16, 16),
    Layer("EDVR-L", 128, 128, 180, 320, offset_groups=8),
    Layer("BasicVSR++", 128, 64, 180, 320, offset_groups=16),
    Layer("ProPainter", 128, 128, 60, 108, offset_groups=16),
    Layer("ProPainter", 256, 128, 30, 54, offset_groups=16),
    Layer("ResNet-50", 128, 128, 100, 168),
    Layer("ResNet-50", 128, 128, 100, 168, offset_groups=4),
    Layer("ResNet-50", 256, 256, 50, 84),
    Layer("ResNet-50", 256, 256, 50, 84, offset_groups=4),
]
# Shown, but in no mean.
OTHER_LAYERS = [
    Layer("depthwise", 128, 128, 56, 56, groups=128),
    Layer("ResNeXt", 256, 256, 50, 84, groups=32),
    Layer("odd", 37, 45, 61, 47),
]
OFFSET_DEVIATION = 2  # pixels, drawn anew for each position, so less coherent than a model's


def _arrays(layer: Layer) -> dict[str, Values]:
    """In the order of ONNX's inputs."""
    random = np.random.default_rng(0)
    samples, size = layer.offset_groups * layer.kernel**2, (layer.height, layer.width)
    weight_shape = layer.outputs, layer.inputs // layer.groups, layer.kernel, layer.kernel
    return {
        "input": random.standard_normal((1, layer.inputs, *size), np.float32),
        "weight": random.standard_normal(weight_shape, np.float32) / 16,
        "offset": random.standard_normal((1, 2 * samples, *size), np.float32) * OFFSET_DEVIATION,
        "bias": random.standard_normal(layer.outputs, np.float32),
        "mask": random.random((1, samples, *size), np.float32),
    }


def _in_torch(
    function: Callable[..., Any], arrays: dict[str, Values], backward: bool, threads: int
) -> Prepared:
    import torch

    machine.limit_torch(threads)
    bevel.set_num_threads(threads)
    tensors = {name: torch.tensor(array, requires_grad=backward) for name, array in arrays.items()}
    if not backward:
        return Prepared(lambda: function(**tensors))
    torch.set_grad_enabled(True)
    grad: list[Any] = []

    def step() -> Any:
        y = function(**tensors)
        if not grad:
            grad.append(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))
        return torch.autograd.grad(y, list(tensors.values()), grad)

    # Compared by the gradients of the first two arguments, which are continuous.
    return Prepared(step, lambda grads: torch.cat([g.flatten() for g in grads[:2]]).numpy())


def _torchvision(enabled: bool, backward: bool, layer: Layer, threads: int) -> Prepared:
    import torchvision

    if enabled:
        import bevel.torch

        bevel.torch.enable()
    convolve = partial(torchvision.ops.deform_conv2d, padding=layer.kernel // 2)
    return _in_torch(convolve, _arrays(layer), backward, threads)


def _dense(backward: bool, layer: Layer, threads: int) -> Prepared:
    import torch

    arrays = {name: _arrays(layer)[name] for name in ("input", "weight", "bias")}
    convolve = partial(torch.nn.functional.conv2d, padding=layer.kernel // 2, groups=layer.groups)
    return _in_torch(convolve, arrays, backward, threads)


def _onnx(runner: Callable[..., Prepared], layer: Layer, threads: int) -> Prepared:
    from onnx import helper

    inputs = _arrays(layer)
    node = helper.make_node(
        "DeformConv",
        list(inputs),
        ["y"],
        pads=[layer.kernel // 2] * 4,
        group=layer.groups,
        offset_group=layer.offset_groups,
        kernel_shape=[layer.kernel] * 2,
    )
    constants = {name: inputs.pop(name) for name in ("weight", "bias")}
    return runner(onnx_peers.build_model([node], inputs, constants, np.float32), inputs, threads)


def _require_agreement(result: Result, reference: str, case: object) -> None:
    for name, output in result.outputs.items():
        error = 0 if name == "dense" else relative_error(output, result.outputs[reference])
        if not error < 1e-4:
            raise SystemExit(f"{name} is {error:.1e} from {reference} on {case}")


def _race_layers(backward: bool, threads: int, only: str) -> None:
    peers: dict[str, Contender] = {"torchvision": partial(_torchvision, False, backward)}
    if not backward:
        peers["ONNX Runtime"] = partial(_onnx, onnx_peers.on_onnxruntime)
        peers["OpenVINO"] = partial(_onnx, onnx_peers.on_openvino)
    contenders: dict[str, Contender] = {
        "Bevel": partial(_torchvision, True, backward),
        **peers,
        "dense": partial(_dense, backward),
    }
    title = "Forward and backward" if backward else "Forward"
    layers = [layer for layer in LAYERS + OTHER_LAYERS if only in f"{title} {layer.model} {layer}"]
    if not layers:
        return
    ratios: dict[str, list[float]] = {name: [] for name in peers}
    dense_ratios = []
    print(f"\n### {title}, {threads} thread(s)\n\nMilliseconds a call.")
    print_header(
        "Model",
        "Layer",
        *contenders,
        *(f"vs {name}" for name in peers),
        "time / dense",
        "of ceiling",
    )
    with Race(contenders, threads, rounds=7) as race:
        for layer in layers:
            result = race.run(layer)
            _require_agreement(result, "torchvision", layer)
            speedups = {name: result.speedup("Bevel", [name]) for name in peers}
            to_dense = 1 / result.speedup("Bevel", ["dense"])
            if layer in LAYERS:
                for name in peers:
                    ratios[name].append(speedups[name])
                dense_ratios += [to_dense] * (layer.offset_groups == 1)
            weights = layer.outputs * layer.inputs // layer.groups * layer.kernel**2
            flops = 2 * weights * layer.height * layer.width * (3 if backward else 1)
            print_row(
                layer.model,
                str(layer),
                *(three_digits(result.seconds(name) * 1e3) for name in contenders),
                *(three_digits(speedup) for speedup in speedups.values()),
                f"{to_dense:.2f}",
                f"{flops / result.seconds('Bevel') / machine.ceiling('float32', threads):.0%}",
            )
    for name in peers:
        summarise(f"Against {name}", ratios[name])
    summarise("Time over dense convolution's, with one offset group", dense_ratios)


DINO_LEVELS = [(100, 167), (50, 84), (25, 42), (13, 21)]  # of an 800 x 1333 image


def _attention_arrays(encoder: bool) -> dict[str, Values]:
    """An encoder's queries are the pixels, and look near themselves. A decoder's are 900 boxes."""
    random = np.random.default_rng(0)
    centres = np.concatenate(
        [(np.argwhere(np.ones(size))[:, ::-1] + 0.5) / size[::-1] for size in DINO_LEVELS]
    )
    pixels = len(centres)
    if encoder:
        spread = 2 * OFFSET_DEVIATION / np.array(DINO_LEVELS)[:, None, ::-1]
    else:
        centres, spread = random.random((900, 2)), np.full(2, 0.05)
    moves = random.standard_normal((1, len(centres), 8, 4, 4, 2)) * spread
    return {
        "value": random.standard_normal((1, pixels, 8, 32), np.float32),
        "weights": random.random(moves.shape[:5], np.float32),
        "locations": (centres[:, None, None, None] + moves).astype(np.float32),
    }


def _by_grid_sample(value: Any, weights: Any, locations: Any) -> Any:
    """What the models run on a CPU: one grid_sample for each level, then a weighted sum."""
    import torch

    batch, queries, heads = weights.shape[:3]
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in DINO_LEVELS], -1)
    samples = [
        torch.nn.functional.grid_sample(
            flat.unflatten(-1, size).contiguous(), grids[:, :, level], align_corners=False
        )
        for level, (flat, size) in enumerate(zip(maps, DINO_LEVELS, strict=True))
    ]
    factors = weights.transpose(1, 2).reshape(batch * heads, 1, queries, -1)
    return (torch.cat(samples, -1) * factors).sum(-1).view(batch, -1, queries).transpose(1, 2)


def _attention(ours: bool, case: tuple[bool, bool], threads: int) -> Prepared:
    import bevel.torch

    function = (
        partial(bevel.torch.multi_scale_attention, spatial_shapes=DINO_LEVELS)
        if ours
        else _by_grid_sample
    )
    return _in_torch(function, _attention_arrays(case[0]), case[1], threads)


def _race_attention(threads: int) -> None:
    print(f"\n### Grounding DINO's attention, {threads} thread(s)\n\nMilliseconds a call.")
    print_header("Part", "Pass", "Bevel", "grid_sample", "Speed-up")
    contenders = {"Bevel": partial(_attention, True), "grid_sample": partial(_attention, False)}
    with Race(contenders, threads, rounds=7) as race:
        for backward in (False, True):
            for encoder in (True, False):
                result = race.run((encoder, backward))
                _require_agreement(result, "grid_sample", "attention")
                print_row(
                    "encoder" if encoder else "decoder",
                    "forward and backward" if backward else "forward",
                    *(three_digits(result.seconds(name) * 1e3) for name in contenders),
                    three_digits(result.speedup("Bevel", ["grid_sample"])),
                )


def run(thread_counts: Sequence[int], only: str) -> None:
    for threads in thread_counts:
        for backward in (False, True):
            _race_layers(backward, threads, only)
        if only in "attention":
            _race_attention(threads)
