"""The forms in which people give the geometry of a sliding window."""

from collections.abc import Sequence
from operator import index
from typing import Any, TypeAlias

Pair: TypeAlias = int | Sequence[int]
"""One number for both axes, or (vertical, horizontal)."""


def pair(value: Any, name: str, lengths: tuple[int, ...] = (2,)) -> tuple[int, ...]:
    if isinstance(value, int) or getattr(value, "ndim", None) == 0:
        return value, value
    if isinstance(value, str) or not hasattr(value, "__len__"):
        raise TypeError(f"{name} is {value!r}, expected an integer or a pair of them")
    if len(value) == 1:
        return value[0], value[0]
    if len(value) not in lengths:
        raise ValueError(
            f"{name} has {len(value)} entries, expected {' or '.join(map(str, lengths))}"
        )
    return tuple(value)


def window(stride: Pair, padding: Pair, dilation: Pair) -> tuple[int, ...]:
    if type(stride) is int and type(padding) is int and type(dilation) is int:
        return stride, stride, padding, padding, padding, padding, dilation, dilation
    pads = pair(padding, "padding", (2, 4))
    return *pair(stride, "stride"), *pads[:2], *pads[-2:], *pair(dilation, "dilation")


def _per_axis(value: Any, name: str, axes: int, sides: int = 1) -> tuple[int, ...]:
    """``axes * sides`` integers from that many, from one for each axis, or from one."""
    single = isinstance(value, str) or getattr(value, "ndim", None) == 0
    entries = [value] if single or not hasattr(value, "__len__") else list(value)
    lengths = sorted({1, axes, axes * sides})
    if len(entries) not in lengths:
        raise ValueError(
            f"{name} has {len(entries)} entries, expected {' or '.join(map(str, lengths))}"
        )
    try:
        return tuple(map(index, entries)) * (axes * sides // len(entries))
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an integer or several") from None


def dense_window(
    kernel: Sequence[int], stride: Pair, padding: Pair | str, dilation: Pair
) -> tuple[int, ...]:
    """``window`` for a kernel of one axis, which is horizontal, or two. Takes torch's words."""
    axes = len(kernel)
    strides, dilations = _per_axis(stride, "stride", axes), _per_axis(dilation, "dilation", axes)
    if not isinstance(padding, str):
        pads = _per_axis(padding, "padding", axes, 2)
    elif padding == "valid":
        pads = (0, 0) * axes
    elif padding != "same":
        raise ValueError(f"padding is {padding!r}, expected 'same', 'valid' or integers")
    elif strides != (1,) * axes:
        raise ValueError(f"padding is 'same' and stride is {stride}, expected a stride of 1")
    else:
        totals = [max(0, (size - 1) * step) for size, step in zip(kernel, dilations, strict=True)]
        pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    if axes == 1:
        return 1, *strides, 0, pads[0], 0, pads[1], 1, *dilations
    return *strides, *pads, *dilations
