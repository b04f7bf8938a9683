"""Whole networks around torchvision's deformable convolution, with generated weights."""

import torch
import torchvision
from torch import Tensor, nn


class ModulatedConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.taps = kernel * kernel
        self.steer = nn.Conv2d(inputs, 3 * self.taps, kernel, stride, kernel // 2)
        self.conv = torchvision.ops.DeformConv2d(
            inputs, outputs, kernel, stride, kernel // 2, bias=False
        )

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.steer(x).split([2 * self.taps, self.taps], 1)
        result: Tensor = self.conv(x, offset, 2 * mask.sigmoid())
        return result


def _normalised(conv: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU())


class DecoderBlock(nn.Module):
    """As BiRefNet's: four deformable branches from 64 to 256 channels, between two convolutions."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrow = _normalised(nn.Conv2d(inputs, 64, 3, padding=1), 64)
        self.branches = nn.ModuleList(
            _normalised(ModulatedConv(64, 256, kernel), 256) for kernel in (1, 1, 3, 7)
        )
        self.join = _normalised(nn.Conv2d(4 * 256, 64, 1), 64)
        self.widen = _normalised(nn.Conv2d(64, outputs, 3, padding=1), outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.narrow(x)
        result: Tensor = self.widen(
            self.join(torch.cat([branch(x) for branch in self.branches], 1))
        )
        return result


def _decoder() -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (768, 384, 192, 96):
        layers += [
            DecoderBlock(channels, channels // 2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        ]
    return nn.Sequential(*layers[:-1], nn.Conv2d(48, 1, 1))


def _resnet() -> nn.Module:
    net = torchvision.models.resnet50()
    for block in (*net.layer2, *net.layer3, *net.layer4):
        channels = block.conv2.in_channels
        block.conv2 = ModulatedConv(channels, channels, 3, block.conv2.stride[0])
        nn.init.constant_(block.bn3.weight, 0.1)  # as after training; at 1 the net is chaotic
    return nn.Sequential(*list(net.children())[:-2])


NETWORKS = {
    "ResNet-50-DCN, 800x1344": (_resnet, (1, 3, 800, 1344)),
    "BiRefNet-style decoder, 32x32 to 256x256": (_decoder, (1, 768, 32, 32)),
}


def build(name: str) -> tuple[nn.Module, Tensor]:
    make, shape = NETWORKS[name]
    torch.manual_seed(0)
    model, x = make(), torch.randn(shape)
    # Real statistics keep activations, and so offsets, near 1 through all the layers.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model(x[..., : shape[2] // 4, : shape[3] // 4])
    return model.eval(), x
