"""Bounds the memory that a graph asks for, before torch allocates it."""

import math
from collections.abc import Callable
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor

from bevel.quantized import QTensor
from bevel.torch._static.operators import ELEMENTWISE, FACTORIES, PRODUCTS
from bevel.torch._static.program import Step, substitute

Shape = tuple[int, ...]

_SIZES = "size", "shape", "output_size", "s"
_COUNTS = "n", "n_fft", "num_classes", "minlength", "bins", "offset"
_PAIRINGS = "outer", "ger", "kron", "tensordot", "inner", "meshgrid"


class TooLargeError(ValueError):
    pass


def _shapes(value: Any) -> list[Shape]:
    if isinstance(value, list | tuple):
        return [shape for item in value for shape in _shapes(item)]
    return [tuple(value.shape)] if isinstance(value, Tensor | QTensor) else []


def elements(value: Any) -> int:
    return sum(map(math.prod, _shapes(value)))


def _numbers(value: Any) -> list[float]:
    values = value if isinstance(value, list | tuple) else [value]
    return [abs(number) for number in values if isinstance(number, int | float)]


def _broadcast(shapes: list[Shape]) -> int:
    return math.prod(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))


def _einsum(equation: str, shapes: list[Shape]) -> int:
    sizes: dict[str, int] = {}
    terms, arrow, result = equation.replace(" ", "").partition("->")
    for term, shape in zip(terms.split(","), shapes, strict=True):
        head, _, tail = term.partition("...")
        rest = math.prod(shape[len(head) : len(shape) - len(tail)])
        for label, size in [*zip(head, shape, strict=False), (".", rest)]:
            sizes[label] = max(size, sizes.get(label, 1))
        sizes |= zip(reversed(tail), reversed(shape), strict=False)
    return math.prod(n for label, n in sizes.items() if label in result or not arrow)


def _windowed(name: str, x: Shape, given: dict[str, Any]) -> float:
    """Convolutions, pooling and unfolding: each side grows by its padding, and by any stride."""
    weight = (_shapes([given.get("weight"), given.get("codes")]) or [()])[0]
    kernel = weight[2:] or _numbers(given.get("kernel_size"))
    padding, stride, dilation = (
        max(_numbers(given.get(key)), default=0) for key in ("padding", "stride", "dilation")
    )
    is_transposed = "transpose" in name or given.get("transposed")
    reach = dilation * max(kernel, default=0) * (is_transposed or given.get("padding") == "same")
    axes = int(name[-2]) if name[-2:] in ("1d", "2d", "3d") else max(len(x) - 2, 1)
    sides = [side * (stride if is_transposed else 1) + 2 * padding + reach for side in x[-axes:]]
    channels = math.prod(x[-axes - 1 : -axes])
    if weight:
        channels = max(channels, weight[1] * given.get("groups", 1) if is_transposed else weight[0])
    copies = math.prod(kernel) if name == "im2col" else 1
    return math.prod([*x[: -axes - 1], channels, copies, *sides])


def _asked(name: str, args: list[Any], given: dict[str, Any]) -> float:
    """About the size of a step's result. It need be close only where that outgrows the inputs."""
    shapes = _shapes([args, list(given.values())])
    x = (_shapes(args) or [()])[0]
    count = math.prod(x)
    sizes = [size for key in _SIZES for size in _numbers(given.get(key))]
    if name in ("arange", "linspace", "logspace"):
        if "steps" in given:
            return float(given["steps"])
        return float(abs((given.get("end", 0) - args[0]) / given.get("step", 1)))
    if name == "scalar_tensor":
        return 1
    if name in FACTORIES:
        first = [] if sizes else _numbers(args[0]) * (2 if name == "eye" else 1)
        return math.prod([*first, *sizes, *_numbers([given.get("m"), given.get("col")])])
    if name in ELEMENTWISE:
        return _broadcast(shapes)
    if name == "index":
        axes, kept = iter(x), []
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            taken = list(islice(axes, index.dim() if is_mask else 1))
            kept += taken if index is None else []
        return _broadcast(shapes[1:]) * math.prod([*kept, *axes])
    if name in PRODUCTS:
        if name in ("cdist", "scaled_dot_product_attention"):
            sides = [shape[-2] for shape in shapes[:2]]
        else:
            sides = [math.prod(shapes[-2][-2:-1]), math.prod(shapes[-1][1:][-1:])]
        return _broadcast([shape[:-2] for shape in shapes]) * math.prod(sides)
    if name in _PAIRINGS:
        shared = math.prod(x[dim] for dim in given.get("dims_self", [-1] * (name == "inner")))
        return math.prod(map(math.prod, shapes)) / max(shared, 1) ** 2
    if name == "einsum":
        return _einsum(args[0], shapes)
    if name in ("linear", "bilinear"):
        return math.prod(x[:-1]) * len(given["codes" if "codes" in given else "weight"])
    if name in ("embedding", "embedding_bag", "index_select"):
        return math.prod(shapes[1]) * count / max(x[given.get("dim", 0)] if x else 1, 1)
    if name in ("diag", "diag_embed"):
        side = x[-1] + abs(given.get("offset", given.get("diagonal", 0)))
        return float(count if name == "diag" and len(x) > 1 else math.prod(x[:-1]) * side**2)
    if name == "repeat_interleave" and isinstance(counts := given.get("repeats", args[0]), Tensor):
        return count * float(counts.abs().max()) if counts.numel() else 0
    if name in ("repeat", "tile", "repeat_interleave"):
        return count * math.prod(_numbers(given.get("repeats", given.get("dims"))))
    if name in ("one_hot", "bincount") and count:
        classes = max(int(args[0].max()) + 1, *(given.get(key, 0) for key in _COUNTS))
        return float(classes * (count if name == "one_hot" else 1))
    if name in ("expand", "broadcast_to"):
        return _broadcast([x, tuple(map(int, sizes))])
    if name == "roi_align":
        return float(shapes[1][0] * x[1] * given["pooled_height"] * given["pooled_width"])
    if name == "unfold":
        return float(count * math.prod(sizes) / given["step"])
    if "pad" in name:
        pad = _numbers(given.get("pad", given.get("padding")))
        extra = [before + after for before, after in zip(pad[::2], pad[1::2], strict=True)]
        return math.prod(map(sum, zip_longest(reversed(x), extra, fillvalue=0)))
    if factors := _numbers(given.get("scale_factors", given.get("scale_factor"))):
        return count * math.prod(factors * (1 if len(factors) > 1 else len(x) - 2))
    if sizes and name not in ("reshape", "view"):
        return math.prod([*x[: -len(sizes)], *sizes])
    if "conv" in name or "kernel_size" in given:
        return _windowed(name, x, given)
    counts = [number for key in _COUNTS for number in _numbers(given.get(key))]
    counts += _numbers(given.get("length")) if name == "istft" else []
    if name == "stft":
        return float(count * max(counts) / (given.get("hop_length") or max(counts) / 4))
    return max(sum(map(math.prod, shapes)), math.prod(x[:-1]) * max(counts, default=0))


class Budget:
    """The elements that the values of one run may hold at a time."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: dict[str, int] = {}

    def spend(self, step: Step, value_of: Callable[[str], Any]) -> None:
        name = step.op.removeprefix("codes.").split(".")[1]
        if not step.op.startswith(("operator.", "math.", "torch.", "builtins.")):
            self._check(_asked(name, *substitute((step.args, step.kwargs), value_of)))

    def hold(self, name: str, value: Any, dead: list[str]) -> None:
        self._held[name] = elements(value)
        self._check(0)
        for other in dead:
            self._held.pop(other, None)

    def _check(self, more: float) -> None:
        if not (total := sum(self._held.values()) + more) <= self._limit:
            raise TooLargeError(
                f"the graph asks for {total:.3g} elements at once, and the limit for an input of "
                f"this size is {self._limit}"
            )
