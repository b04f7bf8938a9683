"""float32 and NCHW, through the drop-in. A case gives its channels in and out, its image, and its
kernel (k), offset groups (D), groups (G) and batch (N). Offsets are independent with a deviation of
two pixels. "Dense" is torch's ordinary `conv2d` of the same shape. OpenVINO is held to float32,
where it might choose bfloat16.

The matrix product bounds these ratios, as the share of the ceiling shows. A 1x1 layer has few
multiply-adds an output to set against transposing it and, unlike a runtime with an arena, faulting
in its memory. A tiny layer spends most of its time in torchvision's own Python, before the drop-in
is reached. "Direct" leaves that out: it is `bevel.deform.conv2d`, on the arrays that the peers get.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, Values, relative_error
from bench.plan import Dice, Family, Plan
from bench.tables import Measure, Row, Table, figure, over, percent, time_over

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Layer:
    group: str  # the model that has it
    inputs: int
    outputs: int
    height: int
    width: int
    kernel: int = 3
    offset_groups: int = 1
    groups: int = 1
    batch: int = 1

    def __str__(self) -> str:
        shape = f"{self.inputs}>{self.outputs}, {self.height}x{self.width}, k{self.kernel}"
        extras = {"D": self.offset_groups, "G": self.groups, "N": self.batch}
        return shape + "".join(f", {name}{n}" for name, n in extras.items() if n > 1)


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
OTHER_LAYERS = [
    Layer("depthwise", 128, 128, 56, 56, groups=128),
    Layer("ResNeXt", 256, 256, 50, 84, groups=32),
    Layer("odd", 37, 45, 61, 47),
]
OFFSET_DEVIATION = 2  # pixels, drawn anew for each position, so less coherent than a model's


def _draw_layers(dice: Dice) -> Iterator[Layer]:
    for offset_groups, groups in [(1, 1)] * 6 + [(dice.size(2, 8), 1), (1, dice.size(2, 8))]:
        inputs = dice.odd(3, 200 // (offset_groups * groups)) * offset_groups * groups
        outputs = dice.odd(3, 200 // groups) * groups
        image, kernel = (dice.odd(7, 64), dice.odd(7, 64)), dice.choice([1, 3, 3, 3, 5])
        yield Layer("", inputs, outputs, *image, kernel, offset_groups, groups, dice.size(1, 3))


def _arrays(layer: Layer) -> dict[str, Values]:
    """In the order of ONNX's inputs."""
    random = np.random.default_rng(0)
    samples, size = layer.offset_groups * layer.kernel**2, (layer.height, layer.width)
    weight_shape = layer.outputs, layer.inputs // layer.groups, layer.kernel, layer.kernel
    offset_shape = layer.batch, 2 * samples, *size
    return {
        "input": random.standard_normal((layer.batch, layer.inputs, *size), np.float32),
        "weight": random.standard_normal(weight_shape, np.float32) / 16,
        "offset": random.standard_normal(offset_shape, np.float32) * OFFSET_DEVIATION,
        "bias": random.standard_normal(layer.outputs, np.float32),
        "mask": random.random((layer.batch, samples, *size), np.float32),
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


def _direct(layer: Layer, threads: int) -> Prepared:
    bevel.set_num_threads(threads)
    arrays: dict[str, Any] = _arrays(layer)
    return Prepared(partial(bevel.deform.conv2d, **arrays, padding=layer.kernel // 2))


def _dense(backward: bool, layer: Layer, threads: int) -> Prepared:
    import torch

    arrays = _arrays(layer)
    del arrays["offset"], arrays["mask"]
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


def _of_models(measure: Measure) -> Measure:
    return measure.within("the models' layers", *(layer.group for layer in LAYERS))


def _table(title: str, peers: list[str], *beside: str) -> Table:
    dense = time_over("dense")
    plain = _of_models(dense).where("one offset group", lambda row: row.figures.get("D") == 1)
    return Table(
        title,
        peers=peers,
        beside=[*beside, "dense"],
        unit="ms",
        columns=[*map(over, peers[:-1]), dense, figure("share", "Of ceiling", percent)],
        summary=[*(_of_models(over(peer)) for peer in peers), plain],
    )


FORWARD = _table("Deformable forward", ["torchvision", "ONNX Runtime", "OpenVINO"], "direct")
BACKWARD = _table("Deformable forward and backward", ["torchvision"])
ATTENTION = Table(
    "Deformable attention",
    """Grounding DINO's, with 8 heads of 32 channels, 4 levels and 4 points. A case gives a
    decoder's queries, and the image. The peer is what the models run on a CPU: a `grid_sample` for
    each level, and a weighted sum.""",
    peers=["grid_sample"],
    unit="ms",
)


def _race_layers(plan: Plan, backward: bool) -> Iterator[Row]:
    table = BACKWARD if backward else FORWARD
    contenders: dict[str, Contender] = {
        "Bevel": partial(_torchvision, True, backward),
        "torchvision": partial(_torchvision, False, backward),
        "dense": partial(_dense, backward),
    }
    if not backward:
        contenders["direct"] = _direct
        contenders["ONNX Runtime"] = partial(_onnx, onnx_peers.on_onnxruntime)
        contenders["OpenVINO"] = partial(_onnx, onnx_peers.on_openvino)
    listed = LAYERS + OTHER_LAYERS
    sample = [layer for layer in listed if layer.height <= 64][::2]  # torchvision is so slow
    with plan.race(contenders, rounds=7, slow=["torchvision"]) as race:
        for layer in plan.cases(table, listed, _draw_layers, sample):
            result = race.run(layer)
            weights = layer.outputs * layer.inputs // layer.groups * layer.kernel**2
            flops = 2 * weights * layer.batch * layer.height * layer.width * (3 if backward else 1)
            share = flops / result.seconds("Bevel") / machine.ceiling("float32", plan.threads)
            result.compare(table.peers, relative_error, TOLERANCE)
            yield result.row(table, layer, share=share, D=layer.offset_groups)


@dataclass(frozen=True)
class Attention:
    backward: bool
    boxes: int = 0  # a decoder's queries. An encoder's are the pixels, and look near themselves
    height: int = 800
    width: int = 1333

    @property
    def levels(self) -> list[tuple[int, int]]:
        return [(math.ceil(self.height / s), math.ceil(self.width / s)) for s in (8, 16, 32, 64)]

    def __str__(self) -> str:
        part = f"decoder of {self.boxes}" if self.boxes else "encoder"
        return f"{part}, {self.height}x{self.width}, forward" + " and backward" * self.backward


def _draw_attention(dice: Dice) -> Iterator[Attention]:
    for backward in False, True:
        for boxes in 0, dice.odd(1, 900):
            yield Attention(backward, boxes, dice.odd(100, 500), dice.odd(100, 500))


def _attention_arrays(case: Attention) -> dict[str, Values]:
    random = np.random.default_rng(0)
    centres = np.concatenate(
        [(np.argwhere(np.ones(size))[:, ::-1] + 0.5) / size[::-1] for size in case.levels]
    )
    pixels = len(centres)
    if case.boxes:
        centres, spread = random.random((case.boxes, 2)), np.full(2, 0.05)
    else:
        spread = 2 * OFFSET_DEVIATION / np.array(case.levels)[:, None, ::-1]
    moves = random.standard_normal((1, len(centres), 8, 4, 4, 2)) * spread
    return {
        "value": random.standard_normal((1, pixels, 8, 32), np.float32),
        "weights": random.random(moves.shape[:5], np.float32),
        "locations": (centres[:, None, None, None] + moves).astype(np.float32),
    }


def _by_grid_sample(value: Any, weights: Any, locations: Any, spatial_shapes: Any) -> Any:
    import torch

    batch, queries, heads = weights.shape[:3]
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in spatial_shapes], -1)
    samples = [
        torch.nn.functional.grid_sample(
            flat.unflatten(-1, size).contiguous(), grids[:, :, level], align_corners=False
        )
        for level, (flat, size) in enumerate(zip(maps, spatial_shapes, strict=True))
    ]
    factors = weights.transpose(1, 2).reshape(batch * heads, 1, queries, -1)
    return (torch.cat(samples, -1) * factors).sum(-1).view(batch, -1, queries).transpose(1, 2)


def _attention(ours: bool, case: Attention, threads: int) -> Prepared:
    import bevel.torch

    function = bevel.torch.multi_scale_attention if ours else _by_grid_sample
    attend = partial(function, spatial_shapes=case.levels)
    return _in_torch(attend, _attention_arrays(case), case.backward, threads)


def _race_attention(plan: Plan) -> Iterator[Row]:
    contenders = {"Bevel": partial(_attention, True), "grid_sample": partial(_attention, False)}
    listed = [Attention(backward, boxes) for backward in (False, True) for boxes in (0, 900)]
    with plan.race(contenders, rounds=7, slow=ATTENTION.peers) as race:
        for case in plan.cases(ATTENTION, listed, _draw_attention, sample=listed[1::2]):
            result = race.run(case)
            result.compare(ATTENTION.peers, relative_error, TOLERANCE)
            yield result.row(ATTENTION, case)


def run(plan: Plan) -> Iterator[Row]:
    for backward in False, True:
        yield from _race_layers(plan, backward)
    yield from _race_attention(plan)


FAMILY = Family(
    "Deformable convolution",
    __doc__,
    [FORWARD, BACKWARD, ATTENTION],
    run,
    ["torch", "torchvision", "onnxruntime", "openvino"],
    preload=["torchvision"],
)
