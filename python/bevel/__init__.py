"""Networks and recommenders on a CPU, in float or int8, and the operators that they are made of.

Functions take NumPy arrays, torch tensors or any DLPack producer, with any strides, and return
the kind that came in. ``bevel.torch`` is imported on its own, since it needs torch.
"""

from typing import Any

from bevel import (
    _native,
    deform,
    embedding,
    gpu,
    io,
    jagged,
    live,
    memory,
    model,
    quantized,
    random,
)
from bevel.model import Model
from bevel.network import Network

__all__ = [
    "Model",
    "Network",
    "deform",
    "embedding",
    "gpu",
    "info",
    "io",
    "jagged",
    "live",
    "memory",
    "model",
    "quantized",
    "random",
    "set_isa",
    "set_num_threads",
    "trim",
]
__version__: str = _native.version


def info() -> dict[str, Any]:
    """Describe this machine: the tier in use, the usable ones, threads and page sizes."""
    return _native.info()


def set_num_threads(threads: int) -> None:
    """Set how many threads one call may use. This overrides ``BEVEL_NUM_THREADS``.

    Calls on torch tensors run on torch's threads, so ``torch.set_num_threads`` limits them too.
    """
    _native.set_num_threads(threads)


def set_isa(isa: str | None) -> None:
    """Use only the features of the tier named, as ``BEVEL_ISA`` does; None lifts this cap.

    Layers that are packed already keep their kernels.
    """
    _native.set_isa(isa)


def trim() -> None:
    """Free the scratch memory that this thread's calls keep, on the host and on GPUs."""
    _native.trim()
