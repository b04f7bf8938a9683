"""Tells whether a network still has a module's weights, in tens of nanoseconds for each.

It rests on the dirty bit of ``_watch``, and unlike a ``Watch`` it keeps no weight alive.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from bevel.torch import _watch

_OWN_USES = 2  # of a storage: its one tensor, and the Python object that asks. A view adds its base


def _first_element(tensor: Tensor) -> int:
    """Its address. ``data_ptr`` would count as a write."""
    return int(_watch.address(tensor) + tensor.storage_offset() * tensor.element_size())


_address_of = getattr(Tensor, "const_data_ptr", _first_element)  # which an older torch lacks


def key_of(weights: Sequence[Tensor]) -> tuple[int, ...]:
    """Dynamo's guards hold their shapes, strides and types, but not their offsets."""
    return tuple(map(_address_of, weights))


def _private_file_mappings() -> list[range]:
    maps = Path("/proc/self/maps")
    fields = [line.split() for line in maps.read_text().splitlines()] if maps.exists() else []
    spans = (span for span, mode, _, _, inode, *_ in fields if mode[3] == "p" and inode != "0")
    return [range(*(int(bound, 16) for bound in span.split("-"))) for span in spans]


def _has_one_owner(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) <= _OWN_USES + tensor._is_view())


def move_from_files(weights: Sequence[Tensor]) -> None:
    """Memory that is not torch's has no dirty bit, and ``from_pretrained`` leaves weights mapped.

    No one can tell that a weight has moved, if its mapping is private and it has no alias.
    """
    mappings = cache(_private_file_mappings)
    for weight in weights:
        if weight.untyped_storage().resizable() or not _has_one_owner(weight):
            continue
        if any(_watch.address(weight) in mapping for mapping in mappings()):
            old = weight.untyped_storage()
            with torch.inference_mode(weight.is_inference()):
                moved = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype)
                weight.data = moved.copy_(weight.detach())
            vars(weight.untyped_storage())["_mapped"] = old  # another thread may be reading it


class Snapshot:
    """Of one module's weights. ``on_death`` is called when one of them is freed."""

    def __init__(self, weights: Sequence[Tensor], on_death: Callable[[object], object]) -> None:
        self.is_over = False
        self.exposed: set[int] = set()
        """The weights that NumPy or another process may write to, behind torch's back."""
        self._versions: list[tuple[int, int]] = []
        self._storages = [weakref.ref(x.untyped_storage(), on_death) for x in weights]
        for index, weight in enumerate(weights):
            storage = weight.untyped_storage()
            if storage.is_shared() or not (storage.resizable() or _has_one_owner(weight)):
                self.exposed.add(index)
                continue
            try:
                if _watch.flag(weight.detach(), self) and not weight.is_inference():
                    self._versions.append((index, weight._version))
            except RuntimeError:  # the memory is not torch's
                self.exposed.add(index)
        self._watched = [i for i in range(len(weights)) if i not in self.exposed]

    def holds(self, weights: Sequence[Tensor]) -> bool:
        for index, version in self._versions:
            if weights[index]._version != version:
                return False
        watched = map(weights.__getitem__, self._watched) if self.exposed else weights
        return not self.is_over and all(map(_watch.is_clean, watched))
