"""The uncommon kinds of array, which the extension hands here to be made simple."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from bevel import _native

Array: TypeAlias = Any
"""A NumPy array, a torch tensor or any DLPack producer."""

DType: TypeAlias = Any
"""A name such as ``"float32"``, or a NumPy or torch dtype."""

Handle: TypeAlias = object
"""A capsule that owns something of the C library's."""

Device: TypeAlias = tuple[int, int]
"""DLPack's type and number."""

CPU: Device = (1, 0)

_NUMPY, _TORCH, _OTHER, _DEVICE = range(4)  # array_kind in extension.h
_MAX_DIMS = 16
_HOST_TYPES = (1, 3, 11)  # DLPack's CPU, and memory that CUDA or ROCm has pinned
_LISTS = (list, tuple)
_NUMBERS = frozenset((int, float, bool))
# NumPy would take an empty list for one of floats.
_INTEGER_LISTS = {"block_sizes", "ids", "indices", "lengths", "offsets", "rows", "stride_per_key"}


def dtype_name(dtype: DType | None) -> str | None:
    if dtype is None or type(dtype) is str:
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise TypeError(f"dtype is {dtype!r:.100}, expected a type such as 'float32'") from None


def numpy_dtype(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@cache
def _kind(array_type: Any) -> int:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(array_type, torch.Tensor):
        return _TORCH
    if array_type.__module__ == "bevel._device_array":
        return _DEVICE
    is_foreign = hasattr(array_type, "__dlpack__") and not issubclass(array_type, np.ndarray)
    return _OTHER if is_foreign else _NUMPY


@cache
def _tensors() -> Any:
    return import_module("bevel._tensors")


def traits(array_type: type) -> tuple[int, object]:
    """The kind of a type, and its DLPack exchange table if it has one."""
    if _kind(array_type) == _TORCH and _tensors().redefines_operators(array_type):
        return _TORCH, None
    return _kind(array_type), getattr(array_type, "__dlpack_c_exchange_api__", None)


def simplify(array: Array, name: str, writable: int) -> tuple[object, bool]:
    """A DLPack capsule or a plain NumPy array, and whether it stands for bfloat16."""
    kind = _kind(array.__class__)
    if kind == _NUMPY:
        return _simplify_numpy(array, name, bool(writable))
    if kind == _DEVICE:
        return array._lend(), False
    try:
        if kind == _TORCH:
            array = _tensors().plain(array, name, writable)
        try:
            return array.__dlpack__(max_version=(1, 0)), False
        except (TypeError, NotImplementedError):  # a producer from before DLPack 1.0
            return array.__dlpack__(), False
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(f"{name} cannot be shared as a dense array: {error}") from error


def expect_plain(given: Any, name: str) -> None:
    """Refuses what ``np.asarray``, ``tolist`` or ``item`` would misread, also inside lists."""
    if isinstance(given, _LISTS):
        if not _NUMBERS.issuperset(map(type, given)):
            for item in given:
                expect_plain(item, name)
    elif _kind(given.__class__) == _TORCH:
        _native.check_array(given, name)
    elif getattr(given, "_mask", None) is not None and np.ma.is_masked(given):
        raise ValueError(f"{name} has masked elements: fill them first")


def refuse_gradient(given: Any, name: str) -> None:
    """For a tensor that is about to be read as a number."""
    if _kind(given.__class__) == _TORCH:
        _tensors().refuse_gradient(given, name)


def as_numpy(given: Any, name: str, dtype: DType | None = None) -> Array:
    """``np.asarray``, for anything that comes from a caller."""
    expect_plain(given, name)
    return np.asarray(given, dtype)


def _simplify_numpy(given: Array, name: str, writable: bool) -> tuple[object, bool]:
    if writable and not isinstance(given, np.ndarray):
        raise TypeError(f"{name} is a {type(given).__name__}, expected an array")
    array = as_numpy(given, name)
    if array.size == 0 and isinstance(given, list | tuple) and name in _INTEGER_LISTS:
        array = array.astype(np.int64)
    if array.dtype.kind == "O" and array.ndim == 0:
        raise TypeError(f"{name} is a {type(given).__name__}, expected an array")
    if array.ndim > _MAX_DIMS:
        raise ValueError(f"{name} has {array.ndim} dimensions, expected 0 to {_MAX_DIMS}")
    is_bfloat16 = array.dtype.kind == "V" and array.dtype.name == "bfloat16"
    if not is_bfloat16 and (array.dtype.kind not in "fiub" or array.itemsize > 8):
        raise TypeError(f"{name} has type {array.dtype}, which Bevel does not take")
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        if writable:
            raise ValueError(f"{name} needs native byte order and strides of whole elements")
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return (array.view(np.uint16), True) if is_bfloat16 else (array, False)


def device_of(name: object) -> Device:
    """From a name such as ``"cuda:0"``, or a torch device."""
    if type(name).__module__ == "torch":
        torch = sys.modules["torch"]
        name = str(name).replace("cuda", "hip") if torch.version.hip else str(name)
    return _native.device_named(name)  # type: ignore[arg-type]


def is_on_gpu(array: Array) -> bool:
    kind = _kind(array.__class__)
    if kind == _TORCH:
        return bool(array.is_cuda)
    return kind != _NUMPY and array.__dlpack_device__()[0] not in _HOST_TYPES


def refuse_capture() -> None:
    """For a call on a GPU that waits, or that has no tensor to put it on torch's stream."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise RuntimeError(
            "this call cannot be captured in a graph: that takes a torch tensor among its arrays, "
            "as an input or as out, and no array of a library that names no stream"
        )


def sliceable(array: Array, name: str = "an array") -> Array:
    """The same memory as something with NumPy's ``shape``, ``reshape`` and indexing.

    A torch tensor is checked only when the extension takes it.
    """
    if type(array) is np.ndarray:
        return array
    kind = _kind(array.__class__)
    if kind == _TORCH:
        if array.is_nested:  # which has no shape
            _native.check_array(array, name)
        return array
    if kind == _NUMPY:
        return as_numpy(array, name)
    return np.from_dlpack(array) if kind == _OTHER and not is_on_gpu(array) else array


def checked(array: Array, name: str) -> Array:
    """``sliceable``, for an array that is kept or reshaped before the extension takes it."""
    if _kind(array.__class__) != _TORCH:
        return sliceable(array, name)
    _native.check_array(array, name)
    return array


def as_ids(array: Array, name: str = "ids") -> Array:
    """``sliceable``, except that an empty list holds integers."""
    kind = array.__class__
    if kind is np.ndarray or (_kind(kind) == _TORCH and not array.is_nested):
        return array
    return np.zeros(0, np.int64) if kind in _LISTS and not array else sliceable(array, name)


def concatenate(arrays: Sequence[Array]) -> Array:
    join = sys.modules["torch"].cat if _kind(arrays[0].__class__) == _TORCH else np.concatenate
    return join(list(arrays))


@cache
def _torch_options(device: Device, dtype: str) -> dict[str, Any]:
    """torch takes longer to parse a device's name than to allocate."""
    torch = sys.modules["torch"]
    place = torch.device("cpu") if device[0] in _HOST_TYPES else torch.device("cuda", device[1])
    return {"dtype": getattr(torch, dtype), "device": place}


def new_array(for_torch: int, device: Device, shape: tuple[int, ...], dtype: str) -> Array:
    """A tensor, or a DeviceArray."""
    if not for_torch:
        return sys.modules["bevel._device_array"].empty(device, shape, dtype)
    torch = sys.modules["torch"]
    exhausted = RuntimeError if device[0] in _HOST_TYPES else torch.OutOfMemoryError
    try:
        return torch.empty(shape, **_torch_options(device, dtype))
    except exhausted as error:
        raise MemoryError(f"cannot allocate a {dtype} tensor of shape {shape}: {error}") from error


def convert_like(result: Array, like: Array) -> Array:
    """``result`` in the library of ``like``, if that names one."""
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().asarray(result)
    return result
