"""Crops of the photographs that ship in scikit-image and matplotlib."""

from collections.abc import Iterable
from importlib.metadata import distribution

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

# No scene is in both sets.
CALIBRATION = ["coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "grass.png"]
HELD_OUT = [
    *("astronaut.png", "chelsea.png", "grace_hopper.jpg", "coins.png", "brick.png"),
    *("gravel.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "clock_motion.png"),
]


def path(name: str) -> str:
    if name == "grace_hopper.jpg":
        return str(
            distribution("matplotlib").locate_file(f"matplotlib/mpl-data/sample_data/{name}")
        )
    return str(distribution("scikit-image").locate_file(f"skimage/data/{name}"))


def crops(names: Iterable[str], each: int, size: int = 224) -> Tensor:
    """Seeded square crops, normalized as for ImageNet."""
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.2, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    torch.manual_seed(0)
    result = []
    for name in names:
        with Image.open(path(name)) as file:
            image = file.convert("RGB")
        result += [crop(image) for _ in range(each)]
    return torch.stack(result)
