"""Notices writes to the tensors that packed weights were made from.

A version counter misses writes through ``.data`` and in inference mode. But torch clears a
storage's copy-on-write flag whenever it hands out a mutable pointer, and with no second owner
nothing is copied. So the flag serves as a dirty bit.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bevel._locks import LOCK

is_clean = torch._C._is_cow_tensor  # type: ignore[attr-defined]
address = torch._C._data_address  # type: ignore[attr-defined]

_watches: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]]" = weakref.WeakKeyDictionary()
_written: "weakref.WeakSet[Any]" = weakref.WeakSet()  # storages, while they were watched


def bytes_of(tensor: Tensor) -> np.ndarray[Any, Any]:
    """This counts as a write. Unlike ``numpy()``, it does not mark the storage as exported."""
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return np.from_dlpack(flat.view(torch.uint8))


def _is_exported(tensor: Tensor) -> bool:
    """Whether NumPy, a mapped file or another process may write to it behind torch's back."""
    storage = tensor.untyped_storage()
    return storage.is_shared() or not storage.resizable()


def private(tensor: Tensor) -> Tensor:
    """A tensor that is cheap to watch, unless it is meant to be shared."""
    if tensor.is_cpu and not tensor.untyped_storage().is_shared() and _is_exported(tensor):
        with torch.inference_mode(False):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor


def _is_whole_vector(tensor: Tensor) -> bool:
    return tensor.stride() == (1,) and tensor.nbytes == tensor.untyped_storage().nbytes()


def flag(alias: Tensor, watch: Any) -> bool:
    """Marks a tensor as clean, for something with ``is_over``. Returns whether it was ever dirtied.

    Then its version counts too: another thread may still be in the write that ended a watch.
    """
    with LOCK:  # setting the flag replaces a storage's deleter
        earlier = _watches.get(storage := alias.untyped_storage())
        if not is_clean(alias):
            if earlier is not None:
                _written.add(storage)
                for other in earlier:  # which would miss the write once the flag is set
                    other.is_over = True
            torch._lazy_clone(alias)
        _watches.setdefault(storage, weakref.WeakSet()).add(watch)
        return storage in _written


class Watch:
    """Read the tensors only with torch's operators: a native call counts as a write."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.is_over = False
        self._vectors: list[tuple[int, int]] = []  # known by their address, which is quick
        self._others: list[tuple[int, Tensor]] = []
        self._flagged: list[Tensor] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._contents: list[tuple[Tensor, np.ndarray[Any, Any]]] = []
        for index, tensor in enumerate(tensors):
            alias = tensor.detach()
            if _is_exported(alias):
                self._contents.append((alias, bytes_of(alias).copy()))
            else:
                self._flag(alias)
            if _is_whole_vector(alias):
                self._vectors.append((index, address(alias)))
            else:
                self._others.append((index, alias))

    def _flag(self, alias: Tensor) -> None:
        if flag(alias, self) and not alias.is_inference():
            self._versions.append((alias, alias._version))
        self._flagged.append(alias)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the same tensor objects still have the same contents."""
        if self.is_over:
            return False
        for alias in self._flagged:
            if not is_clean(alias):
                return False
        for index, known in self._vectors:
            if address(tensors[index]) != known:
                return False
        for index, alias in self._others:
            if not alias.is_set_to(tensors[index]):
                return False
        for alias, version in self._versions:
            if alias._version != version:
                return False
        return not self._contents or all(np.array_equal(bytes_of(a), b) for a, b in self._contents)
