"""Deformable operators from torch's own parts, and random cases for them."""

import torch
from torch.nn import functional


def sample(image, y, x):
    """``image`` [N, C, H, W] at pixel positions [N, ...], as [N, C, ...]."""
    height, width = image.shape[2:]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    samples = functional.grid_sample(image, grid.flatten(1, -2).unsqueeze(1), align_corners=False)
    return samples.reshape(*image.shape[:2], *y.shape[1:])


def attention(value, sizes, locations, weights):
    result = 0
    for level, pixels in enumerate(value.split([h * w for h, w in sizes], 1)):
        image = pixels.permute(0, 2, 3, 1).flatten(0, 1).unflatten(-1, sizes[level])
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = functional.grid_sample(image, grid, align_corners=False)
        samples = samples.unflatten(0, (len(value), -1))
        result = result + torch.einsum("nhdqp,nqhp->nqhd", samples, weights[:, :, :, level])
    return result.flatten(2)


def dcn(input, offset, mask, kernel, stride, padding, dilation, groups, scale, remove_center):
    batch, height, width = offset.shape[:3]
    taps = [(y, x) for x in range(kernel[1]) for y in range(kernel[0])]
    if remove_center:
        taps.remove((kernel[0] // 2, kernel[1] // 2))
    offset = offset.reshape(batch, height, width, groups, len(taps), 2).permute(0, 3, 1, 2, 4, 5)
    coordinates = []
    for axis, outputs in enumerate(
        [torch.arange(height)[:, None, None], torch.arange(width)[:, None]]
    ):
        centre = dilation[axis] * (kernel[axis] - 1) // 2
        steps = torch.tensor([tap[axis] * dilation[axis] - centre for tap in taps])
        moved = (steps + offset[..., 1 - axis]) * scale
        coordinates.append((outputs * stride[axis] - padding[axis] + centre + moved).flatten(0, 1))
    image = input.unflatten(3, (groups, -1)).permute(0, 3, 4, 1, 2).flatten(0, 1)
    samples = sample(image, *coordinates).unflatten(0, (batch, groups))
    mask = mask.reshape(batch, height, width, groups, len(taps))
    return torch.einsum("ngchwk,nhwgk->nhwgc", samples, mask).flatten(3)


def conv_case(
    channels,
    outputs,
    size,
    kernel=(3, 3),
    groups=1,
    offset_groups=1,
    batch=1,
    masked=True,
    seed=0,
    dtype=torch.float32,
    **window,
):
    """Tensors, then the other arguments, of ``deform_conv2d``."""
    torch.manual_seed(seed)
    x = torch.randn(batch, channels, *size)
    weight = torch.randn(outputs, channels // groups, *kernel)
    out_size = functional.conv2d(x[:, :1], weight[:1, :1], **window).shape[2:]
    samples = offset_groups * kernel[0] * kernel[1]
    tensors = {
        "input": x,
        # On a grid that float32 holds exactly, with whole positions and both borders among them.
        "offset": (torch.randn(batch, 2 * samples, *out_size) * 16).round() / 8,
        "weight": weight,
        "bias": torch.randn(outputs),
    }
    if masked:
        tensors["mask"] = torch.randn(batch, samples, *out_size)
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}, window


def with_gradients(function, tensors, **settings):
    """The output, then the gradient of each tensor, for a fixed gradient of the output."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    y = function(**leaves, **settings)
    grad = torch.randint(-8, 9, y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype) / 4
    return [y.detach(), *torch.autograd.grad(y, list(leaves.values()), grad)]


def assert_all_close(actual, expected, roundings=16):
    """Each pair within some roundings of its type, measured at its largest value."""
    for ours, theirs in zip(actual, expected, strict=True):
        largest = float(theirs.abs().max()) if theirs.numel() else 0
        bound = roundings * torch.finfo(ours.dtype).eps * max(largest, 1)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=bound)
