"""Which draws are under ``cuda_random``: those of its threads, outside their data pipelines."""

import os
import sys
import threading
import traceback
import weakref
from types import FrameType

from torch.utils.data import Dataset, Sampler

from bevel import random

_DATA_METHODS = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__"})


class _Origins(dict[str, str]):
    """Whose code each source file holds, remembered since every draw asks it of every caller."""

    def __missing__(self, file: str) -> str:
        path = file.replace(os.sep, "/")
        transform = path.partition("/torchvision/transforms/")[2]
        if transform and "functional" not in transform:
            origin = "transform"
        else:
            folders = {"/torch/utils/data/": "loader", "/bevel/torch/": "bevel"}
            origin = next((name for folder, name in folders.items() if folder in path), "other")
        self[file] = origin
        return origin


_origins = _Origins()


def _pipeline_frame() -> FrameType | None:
    """The innermost caller that is a data loader's, a sampler's, a dataset's or a transform's.

    torchvision's transforms draw their own parameters on the CPU wherever the image is, but what
    they call may draw beside the image.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and _origins[frame.f_code.co_filename] == "bevel":
        frame = frame.f_back
    if frame is not None and _origins[frame.f_code.co_filename] == "transform":
        return frame
    while frame is not None:
        code = frame.f_code
        if _origins[code.co_filename] == "loader" or (
            code.co_name in _DATA_METHODS
            and isinstance(frame.f_locals.get("self"), Dataset | Sampler)
        ):
            break
        frame = frame.f_back
    return frame


def called_by_inductor() -> bool:
    caller = sys._getframe(1)
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(caller))
    return any(name.startswith("torch._inductor.") for name in names)


class Scope:
    """One ``cuda_random``. It covers the thread that entered it, and those started under it."""

    def __init__(self, generator: random.Generator) -> None:
        self.generator = generator
        self.threads = weakref.WeakSet([threading.current_thread()])
        self.entered_in = _pipeline_frame()  # a dataset may ask for the GPU's numbers itself


SCOPES: list[Scope] = []
"""The open ones of all threads, the latest last."""


def thread_scope() -> Scope | None:
    for scope in SCOPES[::-1]:
        if threading.current_thread() in scope.threads:
            return scope
    return None


def imitated_generator() -> random.Generator | None:
    """What the caller draws from, or None where a GPU run too would draw on its CPU."""
    scope = thread_scope()
    if scope is None or _pipeline_frame() is not scope.entered_in:
        return None
    return scope.generator
