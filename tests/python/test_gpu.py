"""Devices, their arrays and their memory. Each family's kernels have a file of their own."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from processes import python_output

import bevel
from bevel.gpu import to_device


def python(code, **environment):
    return python_output(f"import bevel, numpy as np\n{code}", **environment)


def test_a_device_is_listed_with_its_limits(gpu):
    assert gpu in bevel.gpu.devices()
    info = bevel.gpu.describe(gpu)
    assert info.model
    assert info.wave in (32, 64)
    assert info.most_threads >= info.wave


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("metal:0", ValueError, "expected a name such as"),
        ("cuda:-1", ValueError, "cuda:-1"),
        ("cuda:", ValueError, "cuda:"),
        ("opencl:0 ", ValueError, "opencl:0 "),
        ("opencl:99999999999", ValueError, "expected a name"),
        ("opencl:99", RuntimeError, "there is no opencl:99|not available"),
        (0, TypeError, "expected a str"),
    ],
)
def test_a_bad_name_is_refused(name, error, words):
    with pytest.raises(error, match=words):
        to_device([1.0], name)


def test_without_drivers_the_library_works_and_says_why(root):
    code = """
assert bevel.gpu.devices() == []
assert bevel.jagged.lengths_to_offsets([2, 1]).tolist() == [0, 2, 3]
managed = lambda: bevel.memory.empty(1, "int8", kind="managed")
for attempt in lambda: bevel.gpu.describe("hip"), managed:
    try: attempt()
    except RuntimeError as error: print(error)"""
    assert python(code, BEVEL_GPU="none").splitlines() == [
        "hip is not available: BEVEL_GPU is 'none'",
        "no GPU here has managed memory: `bevel info` says why",
    ]
    hidden = {"OCL_ICD_VENDORS": str(root / "docs"), "BEVEL_GPU": "opencl"}
    info = subprocess.run(
        [root / "build/bevel", "info"], env=hidden, capture_output=True, text=True, check=True
    )
    assert "opencl is not available: " in info.stdout
    assert "CL_PLATFORM_NOT_FOUND_KHR" in info.stdout or "libOpenCL" in info.stdout


def test_no_driver_starts_until_a_device_is_used():
    maps = python("bevel.info(); print(open('/proc/self/maps').read())")
    assert not any(name in maps for name in ("libOpenCL", "libcuda", "libamdhip64"))


@pytest.mark.parametrize("dtype", [bool, "int8", "float16", ml_dtypes.bfloat16, "uint32", "int64"])
def test_any_array_survives_the_trip(gpu, dtype):
    whole = np.arange(61).astype(dtype)
    unaligned = np.frombuffer(b"?" + whole.tobytes(), dtype, offset=1)
    for array in (
        whole,
        whole[::-3],
        whole[1:].reshape(3, 4, 5).T,
        whole[:0],
        whole[7, ...],
        unaligned,
    ):
        there = to_device(array, gpu)
        assert (there.shape, there.dtype, there.device) == (array.shape, array.dtype, gpu)
        np.testing.assert_array_equal(there.to_host(), array, strict=True)


@given(st.data())
def test_views_are_numpy_s(gpu, data):
    shape = data.draw(hnp.array_shapes(max_dims=3, min_side=0, max_side=5))
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    order = data.draw(st.permutations(range(array.ndim)))
    there, array = to_device(array, gpu).transpose(order), array.transpose(order)
    key = data.draw(hnp.basic_indices(array.shape, allow_newaxis=True))
    np.testing.assert_array_equal(there[key].to_host(), array[key], strict=True)
    np.testing.assert_array_equal(there[key].reshape(-1).to_host(), array[key].reshape(-1))


def test_a_copy_may_overlap_and_keeps_what_lies_between(gpu):
    array = np.arange(40, dtype=np.int32)
    there = to_device(array, gpu)
    bevel.gpu.copy(there[:30], there[10:])
    bevel.gpu.copy(np.int32([-1, -2]), there[::-20])
    array[10:], array[::-20] = array[:30].copy(), [-1, -2]
    out = np.zeros(80, np.int32)
    bevel.gpu.copy(there, out[::2])
    assert out.reshape(40, 2).T.tolist() == [array.tolist(), [0] * 40]
    with pytest.raises(ValueError, match="shape"):
        bevel.gpu.copy(array[:3], there)
    with pytest.raises(TypeError, match="float32"):
        bevel.gpu.copy(array.astype(np.float32), there)


def test_a_device_array_never_passes_for_a_host_array(gpu):
    there = to_device(np.ones(4, np.float32), gpu)
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(there)
    with pytest.raises(TypeError, match="only integers, slices"):
        there[[0, 1]]
    with pytest.raises(IndexError):
        there[4]
    with pytest.raises(RuntimeError, match=f"is on {gpu}, but this operator runs only on the CPU"):
        bevel.jagged.segment_softmax(there, [0, 4])
    for twin in (pickle.loads(pickle.dumps(there)), copy.deepcopy(there)):
        assert (twin.device, twin.to_host().tolist()) == (gpu, [1] * 4)


def test_too_large_an_array_is_a_memory_error(gpu):
    with pytest.raises(MemoryError, match=gpu):
        to_device(np.broadcast_to(np.float32(0), 1 << 42), gpu)


def test_host_mapped_memory_is_resident_and_read_in_place(gpu):
    if not bevel.gpu.describe(gpu).has_host_mapped:
        pytest.skip(f"{gpu} has no host-mapped memory")
    mapped = bevel.memory.empty(1 << 20, "int32", prefault=False, kind="host_mapped", device=gpu)
    assert bevel.memory.residency(mapped) == 1
    ones = to_device(np.ones(9, np.float32), gpu)
    for cut in (2, 5):
        mapped[100:103] = 0, cut, 9
        assert bevel.jagged.segment_sum(ones, mapped[100:103]).to_host().tolist() == [cut, 9 - cut]
    with pytest.raises(RuntimeError, match="values is on the CPU"):
        bevel.jagged.segment_sum(mapped, to_device([0, 1], gpu))


def test_opencl_has_no_managed_memory_and_shares_nothing(gpu):
    if not gpu.startswith("opencl"):
        pytest.skip("for OpenCL")
    with pytest.raises(RuntimeError, match="no managed memory"):
        bevel.memory.empty(4, "int8", kind="managed", device=gpu)
    with pytest.raises(BufferError, match="to_host"):
        np.from_dlpack(to_device([1.0], gpu))


def _use_in_child(there, pipe):
    try:
        there.to_host()
    except RuntimeError as error:
        bevel.set_num_threads(1)
        pipe.send((str(error), bevel.jagged.lengths_to_offsets([3]).tolist()))


def test_a_forked_child_gets_an_error_and_keeps_the_cpu(gpu):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_use_in_child, args=(to_device([1.0], gpu), theirs))
    child.start()
    assert ours.poll(60)
    message, offsets = ours.recv()
    child.join()
    assert "before fork()" in message
    assert offsets == [0, 3]


def test_a_fault_outlives_a_change_of_settings(gpu):
    bevel.jagged.lengths_to_offsets(to_device(np.int32([1, -4]), gpu))
    bevel.set_num_threads(1)
    with pytest.raises(ValueError, match="-4"):
        bevel.gpu.synchronize()
    bevel.gpu.synchronize()


@pytest.mark.parametrize("wait", [lambda _: bevel.gpu.synchronize(), lambda out: out.to_host()])
def test_a_fault_outlives_its_thread(gpu, wait):
    lengths, results = to_device(np.int32([1, -4]), gpu), []
    thread = threading.Thread(
        target=lambda: results.append(bevel.jagged.lengths_to_offsets(lengths))
    )
    thread.start()
    thread.join()
    with pytest.raises(ValueError, match=r"-4.*that is gone"):
        wait(results[0])
    bevel.gpu.synchronize()


class Foreign:
    """A producer that has no exchange table, and so names no stream."""

    def __init__(self, there):
        self.__dlpack_device__ = there.__dlpack_device__
        self.export = there._export

    def __dlpack__(self, **options):
        return self.export()


def test_a_call_waits_for_an_array_whose_stream_is_unknown(gpu):
    with pytest.raises(ValueError, match="-4"):
        bevel.jagged.lengths_to_offsets(Foreign(to_device(np.int32([1, -4]), gpu)))


def test_a_later_process_loads_the_compiled_kernel(gpu, tmp_path):
    code = f"print(bevel.gpu.to_device(np.arange(3), {gpu!r})[::-1].to_host())"
    assert python(code, BEVEL_CACHE_DIR=str(tmp_path)) == "[2 1 0]\n"
    [entry] = tmp_path.iterdir()
    written = entry.stat().st_ino
    assert python(code, BEVEL_CACHE_DIR=str(tmp_path)) == "[2 1 0]\n"
    assert entry.stat().st_ino == written


def test_the_benchmark_s_cases_agree_with_their_peers(gpu, root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    from bench.gpu import Place, run

    assert run(Place(gpu, is_brief=True))


@pytest.fixture
def doubles(root, tmp_path):
    return {
        "LD_LIBRARY_PATH": str(root / "build/doubles/lib"),
        "DOUBLE_PROGRAMS": str(tmp_path),
        "BEVEL_CACHE_DIR": "",
        "PYTHONPATH": os.pathsep.join([str(root / "tests/gpu"), os.environ.get("PYTHONPATH", "")]),
    }


@pytest.mark.doubles
@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_a_framework_s_memory_streams_and_graphs_are_used(doubles, vendor):
    assert python(f"import framework; framework.check({vendor!r})", **doubles) == "ok\n"


@pytest.mark.doubles
def test_opencl_is_given_host_memory_in_whole_cache_lines(root):
    code = 'print(bevel.memory.empty(5, "int8", kind="host_mapped", device="opencl:0").sum())'
    assert python(code, LD_PRELOAD=str(root / "build/doubles/lib/libzero_copy.so")) == "0\n"


@pytest.mark.doubles
def test_the_real_nvrtc_takes_the_host_code_s_calls(doubles, root, tmp_path):
    """Its machine code gets as far as the double's loader, which cannot run it."""
    (tmp_path / "libcuda.so.1").symlink_to(root / "build/doubles/lib/libcuda.so.1")
    compiler = next((root / "build/doubles/cuda_root").glob("lib*/libnvrtc.so.13"))
    # As torch loads it: from a folder that is not on the loader's path.
    code = f"""
import ctypes
ctypes.CDLL({str(compiler)!r})
bevel.gpu.describe("cuda:0")
assert {str(compiler.parent.resolve() / "libnvrtc-builtins")!r} in open("/proc/self/maps").read()
try: bevel.gpu.to_device(np.arange(3), "cuda:0")[::-1].to_host()
except RuntimeError as error: print(error)"""
    message = python(code, **doubles | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert "cuModuleLoadData failed with error 200" in message
