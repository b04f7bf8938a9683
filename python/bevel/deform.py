"""Deformable convolution, deformable attention and DCNv3/v4 aggregation.

All of them sample an image bilinearly and count what lies outside it as zero. A sample whose
position is NaN or infinite is 0 too. Arrays are float32, float16 and bfloat16 in any mix, with
float32 coordinates and sums, or else all float64. ``bevel.torch`` has the gradients.
They run on the device of their arrays; a GPU takes no float64.
"""

from typing import Any

from bevel import _native, gpu
from bevel._arrays import CPU, Array, checked, is_on_gpu
from bevel._dcn import split_v3, split_v4
from bevel._device_array import device_name
from bevel._formats import check_format
from bevel._windows import Pair, pair, window

__all__ = ["Conv2d", "conv2d", "dcn_v3", "dcn_v4", "multi_scale_attention"]

_PICKLE_FORMAT = 1


def conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Array | None = None,
    *,
    tf32: bool = False,
    out: Array | None = None,
) -> Array:
    """Deformable convolution, with the arguments of ``torchvision.ops.deform_conv2d``.

    ``input`` is ``[N, C, H, W]``, ``weight`` ``[O, C / groups, kh, kw]``, ``offset``
    ``[N, 2 * offset_groups * kh * kw, Ho, Wo]`` with dy before dx, and ``mask`` has half as many
    channels. ``padding`` may also be ONNX's (top, left, bottom, right). The result has the type of
    ``input``, and is channels-last in memory if that is. ``tf32`` lets a GPU round float32 factors
    for its tensor cores.
    """
    return _native.conv2d(
        input,
        offset,
        mask,
        weight,
        bias,
        window(stride, padding, dilation),
        follow_layout=True,
        tf32=tf32,
        out=out,
    )


class Conv2d:
    """``conv2d`` with its own copy of the weights, for serving. Threads may share a layer.

    It runs on the device of its weights, and keeps a plain copy of them on the host for pickles.
    """

    __slots__ = ("__weakref__", "_device", "_handle", "_settings", "_weights")

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        offset_groups: int = 1,
    ) -> None:
        geometry = window(stride, padding, dilation)
        self._handle = _native.conv_create(weight, bias, groups, offset_groups, geometry)
        self._device = device_name(weight.__dlpack_device__() if is_on_gpu(weight) else CPU)
        self._weights = [x if x is None else gpu.to_device(x, "cpu") for x in (weight, bias)]
        sides = tuple(map(int, geometry))
        self._settings = sides[:2], sides[2:6], sides[6:], int(groups), int(offset_groups)

    def __call__(
        self,
        input: Array,
        offset: Array,
        mask: Array | None = None,
        *,
        tf32: bool = False,
        out: Array | None = None,
    ) -> Array:
        """Apply the layer. The arguments are as for ``conv2d``."""
        return _native.conv_run(self._handle, input, offset, mask, tf32, out)

    def __deepcopy__(self, memo: object) -> "Conv2d":
        return self  # it is immutable

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, self._device, self._weights, self._settings

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "Conv2d")
        _, device, weights, settings = state
        weight, bias = (x if x is None else gpu.to_device(x, device) for x in weights)
        Conv2d.__init__(self, weight, bias, *settings)


def multi_scale_attention(
    value: Array,
    spatial_shapes: Array,
    locations: Array,
    weights: Array,
    *,
    out: Array | None = None,
) -> Array:
    """The deformable attention of Deformable DETR, RT-DETR and Grounding DINO.

    ``value`` is ``[N, pixels, heads, dim]``, holding the levels whose (height, width) are the rows
    of ``spatial_shapes``. ``locations`` is ``[N, queries, heads, levels, points, 2]``, as (x, y)
    from 0 to 1, and each has one of ``weights``. The result is ``[N, queries, heads * dim]``.
    """
    return _native.attention(value, spatial_shapes, locations, weights, out)


def dcn_v3(
    input: Array,
    offset: Array,
    mask: Array,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """InternImage's aggregation: each group of channels is a weighted sum of its samples.

    ``input`` is ``[N, H, W, C]``, ``offset`` ``[N, Ho, Wo, groups * taps * 2]`` with x before y,
    and ``mask`` ``[N, Ho, Wo, groups * taps]``, already through any softmax. Taps go down each
    column of the kernel.
    """
    offset, mask = split_v3(
        checked(offset, "offset"), checked(mask, "mask"), kernel_size, remove_center, groups
    )
    options = pair(kernel_size, "kernel_size"), offset_scale, remove_center
    return _native.dcn(input, offset, mask, window(stride, padding, dilation), options, out)


def dcn_v4(
    input: Array,
    offset_mask: Array,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """``dcn_v3`` with each group's offsets, then its weights, packed in one array.

    Its last dimension may be padded to a multiple of 8.
    """
    offset, mask = split_v4(checked(offset_mask, "offset_mask"), kernel_size, remove_center, groups)
    options = pair(kernel_size, "kernel_size"), offset_scale, remove_center
    return _native.dcn(input, offset, mask, window(stride, padding, dilation), options, out)
