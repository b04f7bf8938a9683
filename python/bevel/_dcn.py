"""The packed tensors of DCNv3 and DCNv4, as the views that the library takes."""

from bevel._arrays import Array
from bevel._windows import Pair, pair


def _taps(kernel_size: Pair, remove_center: bool, groups: int) -> int:
    height, width = pair(kernel_size, "kernel_size")
    if min(height, width, groups) < 1:
        raise ValueError(f"kernel_size is {kernel_size} and groups is {groups}, expected 1 or more")
    return height * width - bool(remove_center)


def _expect_channels(array: Array, name: str, counts: tuple[int, ...], meaning: str) -> None:
    if array.ndim != 4 or array.shape[3] not in counts:
        raise ValueError(
            f"{name} has shape {list(array.shape)}, expected [N, Ho, Wo, {counts[0]}], "
            f"with {meaning} in dimension 3"
        )


def split_v3(
    offset: Array, mask: Array, kernel_size: Pair, remove_center: bool, groups: int
) -> tuple[Array, Array]:
    """DCNv3's tensors as ``[N, Ho, Wo, groups, taps, 2]`` and ``[N, Ho, Wo, groups, taps]``."""
    taps = _taps(kernel_size, remove_center, groups)
    _expect_channels(offset, "offset", (groups * taps * 2,), "groups * taps * 2")
    _expect_channels(mask, "mask", (groups * taps,), "groups * taps")
    return offset.reshape(*offset.shape[:3], groups, taps, 2), mask.reshape(
        *mask.shape[:3], groups, taps
    )


def split_v4(
    packed: Array, kernel_size: Pair, remove_center: bool, groups: int
) -> tuple[Array, Array]:
    """Likewise, as two views of DCNv4's one tensor."""
    taps = _taps(kernel_size, remove_center, groups)
    used = groups * taps * 3
    _expect_channels(
        packed, "offset_mask", (-(-used // 8) * 8, used), "groups * taps * 3, padded to 8,"
    )
    grouped = packed[..., :used].reshape(*packed.shape[:3], groups, 3 * taps)
    return grouped[..., : 2 * taps].reshape(*grouped.shape[:4], taps, 2), grouped[..., 2 * taps :]
