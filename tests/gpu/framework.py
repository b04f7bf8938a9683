"""Stands in for a GPU build of torch, over a driver's double: as much of it as Bevel calls."""

import ctypes
import sys
import types

import numpy as np

import bevel

STREAM = 2
api = ctypes.pythonapi
api.PyCapsule_GetPointer.argtypes = [ctypes.py_object, ctypes.c_char_p]
api.PyCapsule_GetPointer.restype = ctypes.c_void_p
api.PyCapsule_SetName.argtypes = [ctypes.py_object, ctypes.c_char_p]
api.PyCapsule_New.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
api.PyCapsule_New.restype = ctypes.py_object
USED, TABLE_NAME = b"used_dltensor_versioned", b"dlpack_exchange_api"


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))
def export(tensor, out):
    capsule = tensor.memory.__dlpack__(stream=-1, max_version=(1, 0))
    out[0] = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    return api.PyCapsule_SetName(capsule, USED)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
def current_stream(device_type, device_id, out):
    out[0] = STREAM
    return 0


# The version, the older table, and DLPack's five functions.
TABLE = (ctypes.c_void_p * 7)(
    1,
    None,
    None,
    ctypes.cast(export, ctypes.c_void_p),
    None,
    None,
    ctypes.cast(current_stream, ctypes.c_void_p),
)


class Tensor:
    __dlpack_c_exchange_api__ = api.PyCapsule_New(TABLE, TABLE_NAME, None)
    is_cuda = True

    def __init__(self, array, device):
        self.memory = bevel.gpu.to_device(array, device)


# What Bevel asks of torch about a tensor. These are plain memory, and nothing traces them.
rules = types.ModuleType("bevel._tensors")
vars(rules).update(
    dict.fromkeys(
        ["redefines_operators", "is_neg", "is_grad_enabled", "mark_written"], lambda *_: False
    ),
    storage_of=lambda tensor: (tensor.memory.size * tensor.memory.dtype.itemsize, 0),
    forward_ad=types.ModuleType("forward_ad"),
    requires_grad=property(lambda _: False),
    RECORDING_PROBES=(),
)


def check(vendor):
    def empty(shape, dtype, device):
        return Tensor(np.full(shape, 99, dtype), device.replace("cuda", vendor))

    sys.modules["torch"] = types.SimpleNamespace(
        Tensor=Tensor, empty=empty, int32="int32", OutOfMemoryError=MemoryError
    )
    sys.modules[rules.__name__] = rules
    double = ctypes.CDLL({"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}[vendor])

    lengths = Tensor(np.int32([3, 0, 2]), f"{vendor}:1")
    offsets = bevel.jagged.lengths_to_offsets(lengths)
    assert double.launches_on(STREAM) > 0
    assert double.launches_on(0) == 0
    assert isinstance(offsets, Tensor)
    assert offsets.memory.device == f"{vendor}:1"
    # This reads on the default stream, so it is right only if that waits for the other.
    assert offsets.memory.to_host().tolist() == [0, 3, 3, 5]

    managed = bevel.memory.empty(4, "int32", kind="managed", device=f"{vendor}:1")
    bevel.gpu.advise(managed[1:], "preferred", f"{vendor}:1")
    bevel.gpu.prefetch(managed, "cpu")
    bevel.jagged.lengths_to_offsets(lengths, out=managed)
    assert managed.tolist() == [0] * 4
    bevel.gpu.synchronize()
    assert managed.tolist() == [0, 3, 3, 5]
    print("ok")
