"""Stands in for a GPU build of torch, over a driver's double: as much of it as Bevel calls."""

import ctypes
import sys
import threading
import types

import numpy as np
import pytest
import replays

import bevel
from bevel._arrays import device_of
from bevel._device_array import DeviceArray, _dense_steps, empty
from bevel.embedding import SGD, Collection
from bevel.jagged import KeyedJagged

STREAM = 2
api = ctypes.pythonapi
api.PyCapsule_GetPointer.argtypes = [ctypes.py_object, ctypes.c_char_p]
api.PyCapsule_GetPointer.restype = ctypes.c_void_p
api.PyCapsule_SetName.argtypes = [ctypes.py_object, ctypes.c_char_p]
api.PyCapsule_New.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
api.PyCapsule_New.restype = ctypes.py_object
USED, TABLE_NAME = b"used_dltensor_versioned", b"dlpack_exchange_api"


class Prototype(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_ndim_and_dtype", ctypes.c_int32 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


class Gpu:
    """The device. Its cache has taken most of the card, and never hands out the same byte twice."""

    def __init__(self, vendor):
        self.name = f"{vendor}:1"
        self.double = ctypes.CDLL({"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}[vendor])
        self.double.end_capture.restype = ctypes.c_void_p
        self.cache = empty(device_of(self.name), (63 << 20,), "uint8")
        self.used = self.loans = 0
        self.is_capturing = False

    def empty(self, shape, dtype):
        owner, address, device = self.cache._owner, self.cache._address, self.cache._device
        array = DeviceArray(
            owner, address + self.used, device, _dense_steps(shape), shape, np.dtype(dtype)
        )
        self.used += (array.size * array.dtype.itemsize + 511) // 512 * 512
        assert self.used <= self.cache.size
        return Tensor(array)

    def put(self, array):
        tensor = self.empty(array.shape, array.dtype)
        self.overwrite(tensor, array)
        return tensor

    def overwrite(self, tensor, array):
        bevel.gpu.copy(array, tensor)

    def get(self, tensor):
        return bevel.gpu.to_device(tensor, "cpu")

    def record(self, call):
        self.is_capturing = True
        self.double.begin_capture(1, STREAM)
        try:
            result = call()
        finally:
            self.is_capturing = False
            graph = self.double.end_capture()
            assert graph, "the capture was broken"
        return result, lambda: self.double.replay(ctypes.c_void_p(graph), STREAM)

    def capture(self, call):
        call()
        before = self.double.uploads_and_waits()
        call()
        assert self.double.uploads_and_waits() == before
        return self.record(call)


def hand_over(array, out):
    capsule = array.__dlpack__(stream=-1, max_version=(1, 0))
    out[0] = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    return api.PyCapsule_SetName(capsule, USED)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))
def export(tensor, out):
    return hand_over(tensor.memory, out)


@ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(Prototype), ctypes.POINTER(ctypes.c_void_p), *[ctypes.c_void_p] * 2
)
def allocate(like, out, user, set_error):
    Tensor.gpu.loans += 1
    return hand_over(Tensor.gpu.empty((like[0].shape[0],), np.uint8).memory, out)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
def current_stream(device_type, device_id, out):
    out[0] = STREAM
    return 0


# The version, the older table, and DLPack's five functions.
TABLE = (ctypes.c_void_p * 7)(
    1,
    None,
    ctypes.cast(allocate, ctypes.c_void_p),
    ctypes.cast(export, ctypes.c_void_p),
    None,
    None,
    ctypes.cast(current_stream, ctypes.c_void_p),
)


class Tensor:
    __dlpack_c_exchange_api__ = api.PyCapsule_New(TABLE, TABLE_NAME, None)
    is_cuda = True
    is_nested = False

    def __init__(self, memory):
        self.memory = memory

    def __getattr__(self, name):
        return getattr(self.memory, name)

    def __len__(self):
        return len(self.memory)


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
rules.forward_ad._current_level = -1


def start(vendor):
    gpu = Tensor.gpu = Gpu(vendor)
    sys.modules["torch"] = types.SimpleNamespace(
        Tensor=Tensor,
        empty=lambda shape, dtype, device: gpu.empty(shape, dtype),
        device=lambda *name: name,
        OutOfMemoryError=MemoryError,
        cuda=types.SimpleNamespace(
            is_initialized=lambda: True, is_current_stream_capturing=lambda: gpu.is_capturing
        ),
        **{name: name for name in ("bool", "int32", "int64", "float32")},
    )
    sys.modules[rules.__name__] = rules
    return gpu


def check_tensors(gpu):
    lengths = gpu.put(np.int32([3, 0, 2]))
    offsets = bevel.jagged.lengths_to_offsets(lengths)
    assert gpu.double.launches_on(STREAM) > 0
    assert gpu.double.launches_on(0) == 0
    assert isinstance(offsets, Tensor)
    assert offsets.memory.device == gpu.name
    # This reads on the default stream, so it is right only if that waits for the other.
    assert offsets.memory.to_host().tolist() == [0, 3, 3, 5]

    managed = bevel.memory.empty(4, "int32", kind="managed", device=gpu.name)
    bevel.gpu.advise(managed[1:], "preferred", gpu.name)
    bevel.gpu.prefetch(managed, "cpu")
    bevel.jagged.lengths_to_offsets(lengths, out=managed)
    assert managed.tolist() == [0] * 4
    bevel.gpu.synchronize()
    assert managed.tolist() == [0, 3, 3, 5]


def check_scratch_is_torch_s(gpu):
    """The overlap is staged, in more memory than the card has left."""
    whole = gpu.put(np.arange(1 << 19, dtype=np.int32))
    loans = gpu.loans
    bevel.gpu.copy(Tensor(whole.memory[:-1]), Tensor(whole.memory[1:]))
    assert gpu.loans > loans
    assert gpu.get(whole)[-2:].tolist() == [(1 << 19) - 3, (1 << 19) - 2]


class Foreign:
    """As CuPy's or JAX's array: its values are ready in the order of the default stream."""

    def __init__(self, there):
        self.__dlpack_device__ = there.__dlpack_device__
        self.export = there._export

    def __dlpack__(self, **options):
        return self.export()


def check_other_streams(gpu):
    for wrap in (Foreign, lambda array: array):
        source, lengths = (gpu.put(np.int32(x)).memory for x in ([1, 2], [0, 0]))
        out, enqueued, is_done = gpu.put(np.int32([9, 9, 9])), threading.Event(), threading.Event()

        def produce(source=source, lengths=lengths, enqueued=enqueued, is_done=is_done):
            bevel.gpu.copy(source, lengths)
            enqueued.set()
            is_done.wait()

        producer = threading.Thread(target=produce)
        producer.start()
        enqueued.wait()
        try:
            bevel.jagged.lengths_to_offsets(wrap(lengths), out=out)
            assert gpu.get(out).tolist() == [0, 1, 3]
        finally:
            is_done.set()
            producer.join()


def check_refusals(gpu):
    lengths, x = gpu.put(np.int32([1, 2])), gpu.put(np.ones(4, np.float32))
    generator = bevel.random.Generator(1, device=gpu.name)
    for call in (
        lambda: gpu.get(lengths),
        lambda: generator.rand(out=x.memory),
        lambda: generator.dropout(x, 0.5, store_mask=False),
        lambda: bevel.jagged.lengths_to_offsets(Foreign(lengths.memory), out=lengths),
        bevel.gpu.synchronize,
    ):
        with pytest.raises(RuntimeError, match="captured"):
            gpu.record(call)
    model = Collection({"t": gpu.put(np.ones((3, 1), np.float16))}, {"a": "t"})
    batch = KeyedJagged(["a"], gpu.put(np.int32([0, 1, 2])), lengths)
    grad = gpu.put(np.ones((2, 1), np.float32))
    with pytest.raises(RuntimeError, match="stochastic rounding cannot be captured"):
        gpu.record(lambda: model.step(batch, grad, SGD(0.1)))


def check(vendor):
    gpu = start(vendor)
    check_tensors(gpu)
    check_scratch_is_torch_s(gpu)
    check_other_streams(gpu)
    check_refusals(gpu)
    replays.check_collection(gpu, 40)
    if vendor == "cuda":  # the rest is the same for both, and takes long to compile
        replays.check_draws(gpu)
        replays.check_step(gpu)
        for name in replays.CALLS:
            replays.check_call(gpu, name)
    print("ok")
