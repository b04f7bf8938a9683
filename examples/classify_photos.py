"""Classify photographs with a ResNet in int8, beside the same network in float32.

    python examples/classify_photos.py cat.jpg holiday/ --calibrate others/

The networks are timm's, trained on ImageNet, and come from the Hugging Face hub on first use.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

import bevel.torch

MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
MOST_TO_CALIBRATE_ON = 64


def find_photographs(paths: Iterable[Path]) -> list[Path]:
    """Files as they are named, and the images anywhere in a folder."""
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    found = []
    for path in paths:
        if not path.exists():
            sys.exit(f"{path} does not exist")
        inside = sorted(p for p in path.rglob("*") if p.suffix.lower() in suffixes)
        found += inside if path.is_dir() else [path]
    return found


def open_photograph(path: Path) -> Image.Image:
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # converting would clip it to 255
        image = image.convert("I").point(lambda level: level / 256)
    return image.convert("RGB")


def readable(paths: list[Path]) -> list[Path]:
    kept = []
    for path in paths:
        try:
            open_photograph(path)
            kept.append(path)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            print(f"skipping {path}: {error}", file=sys.stderr)
    return kept


def calibration_batches(
    paths: list[Path], prepare: Callable[[Image.Image], Tensor]
) -> Iterator[Tensor]:
    """Each photograph with two of its corners, so that a few photographs are enough."""
    for path in paths:
        image = open_photograph(path)
        width, height = image.size
        top_left = image.crop((0, 0, width - width // 3, height - height // 3))
        bottom_right = image.crop((width // 3, height // 3, width, height))
        yield torch.stack([prepare(view) for view in (image, top_left, bottom_right)])


def load_model(name: str) -> nn.Module:
    try:
        model: nn.Module = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    except Exception as error:  # the hub's client has errors of its own
        sys.exit(f"cannot load {name}: {error}")
    return model.eval()


def milliseconds(model: nn.Module, image: Tensor) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        model(image)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def classify(name: str, photographs: list[Path], samples: list[Path], summary: bool) -> None:
    model = load_model(name)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    subset = timm.data.infer_imagenet_subset(model)
    describe = timm.data.ImageNetInfo(subset).index_to_description if subset else str

    int8 = bevel.torch.quantize_static(model, calibration_batches(samples, prepare))

    print(f"\n{name}")
    if summary:
        print(int8.summary())
    agreed = 0
    for path in photographs:
        image = prepare(open_photograph(path))[None]
        chance, label = int8(image)[0].softmax(0).max(0)
        exact = int(model(image).argmax())
        agreed += int(label) == exact
        note = "" if int(label) == exact else f" (float32: {describe(exact).partition(',')[0]})"
        print(f"  {path}: {describe(int(label)).partition(',')[0]}, {float(chance):.0%}{note}")
    before, after = milliseconds(model, image), milliseconds(int8, image)
    print(f"  int8 agrees with float32 on {agreed} of {len(photographs)}")
    print(f"  {before:.1f} ms -> {after:.1f} ms a photograph, {before / after:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify photographs in int8.")
    parser.add_argument("photographs", type=Path, nargs="+", help="files or folders")
    parser.add_argument(
        "--calibrate",
        type=Path,
        nargs="+",
        help="photographs to calibrate on; by default, those to classify",
    )
    parser.add_argument("--model", action="append", help=f"by default, {' and '.join(MODELS)}")
    parser.add_argument("--summary", action="store_true", help="print each layer's error")
    arguments = parser.parse_args()

    photographs = samples = readable(find_photographs(arguments.photographs))
    if arguments.calibrate:
        samples = readable(find_photographs(arguments.calibrate))
    if not photographs or not samples:
        sys.exit(f"there is no photograph to {'calibrate on' if photographs else 'classify'}")
    samples = samples[:: -(-len(samples) // MOST_TO_CALIBRATE_ON)]
    for name in arguments.model or MODELS:
        classify(name, photographs, samples, arguments.summary)


if __name__ == "__main__":
    main()
