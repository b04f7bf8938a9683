"""Speed up a trained deformable network with one line, and draw where it samples.

    python examples/deform_aliked.py aliked-n16.safetensors --image photo.jpg

The network is the encoder of ALIKED (Zhao, Wu, Chen, Chen, Xu and Li, 2023), whose weights are at
github.com/Shiaoming/ALIKED. Both their .pth files and safetensors copies of them load.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional

import bevel.torch

LONGEST_SIDE = 1024


class Deformable(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.offset_conv = nn.Conv2d(inputs, 18, 3, padding=1)
        self.regular_conv = nn.Conv2d(inputs, outputs, 3, bias=False)
        self.offset = torch.empty(0)  # the last call's, to draw
        self.seconds = 0.0

    def forward(self, x: Tensor) -> Tensor:
        limit = max(x.shape[2:]) / 4
        self.offset = self.offset_conv(x).clamp(-limit, limit)
        start = time.perf_counter()
        y: Tensor = torchvision.ops.deform_conv2d(
            x, self.offset, self.regular_conv.weight, padding=1
        )
        self.seconds = time.perf_counter() - start
        return y


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, pool: int, deformable: bool) -> None:
        super().__init__()

        def conv(channels: int) -> nn.Module:
            if deformable:
                return Deformable(channels, outputs)
            return nn.Conv2d(channels, outputs, 3, padding=1, bias=False)

        self.pool = pool
        self.conv1, self.bn1 = conv(inputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Conv2d(inputs, outputs, 1) if pool > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        x = functional.avg_pool2d(x, self.pool) if self.downsample else x
        y = self.bn2(self.conv2(functional.selu(self.bn1(self.conv1(x)))))
        return functional.selu(y + self.downsample(x) if self.downsample else y)


def load_encoder(path: Path) -> nn.Module:
    is_pickle = path.suffix in (".pth", ".pt")
    state = (
        torch.load(path, "cpu", weights_only=True)
        if is_pickle
        else safetensors.torch.load_file(path)
    )
    model, channels = nn.Sequential(), 3
    for number, pool in enumerate([1, 2, 4, 4], 1):
        outputs = len(state[f"block{number}.bn1.weight"])
        model.add_module(f"block{number}", Block(channels, outputs, pool, deformable=number > 2))
        channels = outputs
    model.load_state_dict({name: t for name, t in state.items() if name.startswith("block")})
    return model.eval()


def load_image(path: Path | None) -> Tensor:
    """RGB from 0 to 1, cut to whole cells of 32 pixels. By default, matplotlib's portrait."""
    source: Any = path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    with Image.open(source) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # converting would clip it to 255
            image = image.point(lambda level: level / 256)
        image = image.convert("RGB")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    if min(image.size) < 32:
        raise ValueError(f"it is {image.width}x{image.height} pixels, and 32x32 is the least")
    image = image.crop((0, 0, image.width // 32 * 32, image.height // 32 * 32))
    result: Tensor = torchvision.transforms.functional.to_tensor(image)[None]
    return result


@torch.inference_mode()
def measure(model: nn.Module, image: Tensor) -> tuple[Tensor, float, float]:
    """The output, and the median milliseconds of the whole and of its deformable layers."""
    whole, deformable = [], []
    for _ in range(15):
        start = time.perf_counter()
        output = model(image)
        whole.append(time.perf_counter() - start)
        deformable.append(sum(m.seconds for m in model.modules() if isinstance(m, Deformable)))
    return output, 1e3 * statistics.median(whole), 1e3 * statistics.median(deformable)


def draw(image: Tensor, offset: Tensor, path: Path) -> None:
    """Joins some output positions to the nine points that each samples."""
    height, width = offset.shape[2:]
    cell, step = image.shape[2] / height, max(1, max(height, width) // 7)
    taps = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
    figure = Figure(figsize=(7, 7), layout="constrained")
    axes = figure.subplots()
    axes.imshow(image[0].permute(1, 2, 0))
    for y in range(min(step, height) // 2, height, step):
        for x in range(min(step, width) // 2, width, step):
            centre = torch.tensor([y, x]) + 0.5
            for point in centre + taps + offset[0, :, y, x].reshape(9, 2):
                rows, columns = (torch.stack([centre, point]) * cell - 0.5).T
                axes.plot(
                    columns, rows, "-o", color="gold", linewidth=0.6, markersize=3, markevery=[1]
                )
    axes.set(title="Where block3.conv2 samples", xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Speed up ALIKED's encoder and draw its samples.")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--image", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("samples.png"))
    arguments = parser.parse_args()
    try:
        model = load_encoder(arguments.weights)
    except Exception as error:  # each file format has errors of its own
        sys.exit(f"cannot load {arguments.weights} as ALIKED's weights: {error!r}")
    try:
        image = load_image(arguments.image)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot use {arguments.image}: {error}")

    expected, *stock = measure(model, image)
    bevel.torch.enable()
    output, *ours = measure(model, image)

    print(f"{image.shape[3]}x{image.shape[2]} pixels, tier {bevel.info()['isa']}")
    for part, before, after in zip(
        ["whole encoder", "deformable layers"], stock, ours, strict=True
    ):
        print(f"{part:18} {before:7.1f} ms -> {after:6.1f} ms, {before / after:.1f}x")
    difference = (output - expected).abs().max() / expected.abs().max()
    print(f"outputs differ by at most {difference:.1e} of the largest")
    try:
        draw(image, model.get_submodule("block3.conv2").offset, arguments.plot)  # type: ignore[arg-type]
    except (OSError, ValueError) as error:
        sys.exit(f"cannot write {arguments.plot}: {error}")
    print(f"drew {arguments.plot}")


if __name__ == "__main__":
    main()
