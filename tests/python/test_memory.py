import ctypes
import gc
import mmap
import multiprocessing
import os
import pickle
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import resident_changes

import bevel
from bevel import memory

MIB = 1 << 20
PAGE = mmap.PAGESIZE
HUGE = bevel.info()["huge_page_size"]
POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
needs_huge_pages = pytest.mark.skipif(
    not 0 < HUGE <= 32 * MIB or "[never]" in POLICY.read_text(), reason="no huge pages here"
)


def mincore(array):
    flags = np.zeros(-(-array.nbytes // PAGE), np.uint8)
    arguments = map(ctypes.c_void_p, (array.ctypes.data, array.nbytes, flags.ctypes.data))
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return (flags & 1).mean()


def mapping_at(address):
    """The kernel's fields for the mapping that holds an address, or None."""
    fields = None
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, *words = line.split()
        if name.endswith(":"):
            if fields is not None:
                fields[name[:-1]] = words
        elif fields is not None:
            break
        elif int(name.split("-")[0], 16) <= address < int(name.split("-")[1], 16):
            fields = {"name": words[4:]}
    return fields


def faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


@pytest.mark.parametrize("pages", ["auto", "base", "huge"])
@pytest.mark.parametrize("size", [1, PAGE + 1, 21 * MIB + 3])
@pytest.mark.parametrize("shared", [False, True])
def test_prefaulted_means_resident(pages, size, shared):
    bevel.set_num_threads(3)
    array = memory.empty(size, "uint8", pages, shared=shared)
    assert mincore(array) == memory.residency(array) == memory.report(array).resident == 1
    assert not array.any()
    before = faults()
    array.fill(1)
    assert faults() - before < 50


@pytest.mark.parametrize("dtype", ["bfloat16", np.float16, torch.int64, "bool", float])
@pytest.mark.parametrize("shape", [(), 3, (0, 4), [2, np.int32(3)], torch.Size([5, 1])])
def test_shapes_and_types(shape, dtype):
    array = memory.empty(shape, dtype)
    assert type(array) is np.ndarray
    assert array.shape == np.empty(shape).shape
    assert array.dtype.name == bevel._arrays.dtype_name(dtype)
    assert array.flags.writeable
    assert memory.report(array) == (1, 0, 0)


def test_residency_follows_the_pages_that_are_touched():
    array = memory.empty((64, PAGE), "uint8", "base", prefault=False)
    assert memory.residency(array) == 0
    array[:16, 5] = 1
    assert memory.residency(array) == mincore(array) == 0.25
    assert memory.residency(array[31::-1].T) == 0.5
    assert memory.residency(torch.from_numpy(array)[8:24]) == 0.5
    assert memory.residency(array.view(">c8")) == 0.25  # not that of a converted copy


def test_prefaulting_keeps_the_contents_and_stays_in_the_array():
    array = memory.empty(20 * MIB, "uint8", "base", prefault=False)
    array[3 * MIB :: MIB] = 9
    memory.prefault(array[2 * MIB + 1 : -1][::-1])
    assert mincore(array) == 0.9
    assert (array[3 * MIB :: MIB] == 9).all()
    assert array.sum() == 17 * 9
    tensor = torch.empty(40 * MIB, dtype=torch.bfloat16)
    memory.prefault(tensor)
    assert memory.residency(tensor) == 1


@needs_huge_pages
def test_the_report_tells_huge_pages_from_base_ones():
    assert memory.report(memory.empty(4 * HUGE, "uint8", "base")).huge == 0
    full = memory.empty(4 * HUGE + HUGE // 2, "uint8", "huge")
    idle = memory.empty(4 * HUGE, "uint8", "huge", prefault=False)
    assert memory.report(idle) == (0, 0, 0)
    granted = int(mapping_at(full.ctypes.data)["AnonHugePages"][0]) * 1024
    assert memory.report(full).huge == pytest.approx(granted / (5 * HUGE))
    assert "hg" in mapping_at(full.ctypes.data)["VmFlags"]
    assert full.ctypes.data % HUGE == 0


@pytest.mark.parametrize("pages", ["auto", "huge"])
def test_small_regions_take_no_huge_page(pages):
    (growth,) = resident_changes(f"""
from bevel import memory
memory.empty(100, "uint8", "base")
with measured():
    arrays = [memory.empty(100, "uint8", {pages!r}) for _ in range(200)]
""")
    assert growth < 200 * PAGE + 2 * MIB


def test_flags_reach_the_kernel():
    array = memory.empty(
        PAGE, "uint8", prefault=False, pin=True, exclude_from_forks=True, exclude_from_dumps=True
    )
    assert {"lo", "dc", "dd"} <= set(mapping_at(array.ctypes.data)["VmFlags"])
    assert memory.report(array) == (1, 0, 1)
    plain = memory.empty(PAGE, "uint8")
    assert not {"lo", "dc", "dd"} & set(mapping_at(plain.ctypes.data)["VmFlags"])


@pytest.mark.parametrize(("numa", "nodes"), [("interleave", None), ("bind", [0]), ("bind", 0)])
def test_numa_policies_reach_the_kernel(numa, nodes):
    if not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("this kernel has no NUMA")
    get_mempolicy = {"x86_64": 239, "aarch64": 236}[os.uname().machine]
    if ctypes.CDLL(None).syscall(*map(ctypes.c_long, (get_mempolicy, 0, 0, 0, 0, 0))) != 0:
        pytest.skip("this container forbids NUMA policies")
    array = memory.empty(8 * MIB, "uint8", numa=numa, nodes=nodes)
    assert f"{array.ctypes.data:x} {numa}:0" in Path("/proc/self/numa_maps").read_text()
    with pytest.raises(ValueError, match=r"nodes\[1\] is 1000"):
        memory.empty(1, "uint8", numa=numa, nodes=[0, 1000])


@pytest.mark.parametrize("derive", [lambda a: a[5:].T, torch.from_numpy, torch.from_dlpack])
def test_what_is_made_from_an_array_keeps_its_region(derive):
    array = memory.empty((10, PAGE), "float32", shared=True)
    address, derived = array.ctypes.data, derive(array)
    del array
    gc.collect()
    assert float((derived + 1).min()) == 1
    assert "/memfd:bevel" in mapping_at(address)["name"]
    del derived
    assert "/memfd:bevel" not in (mapping_at(address) or {"name": []})["name"]


@pytest.mark.parametrize("options", [{}, {"prefault": False}, {"shared": True}, {"pin": True}])
def test_more_than_is_available_is_refused_untouched(options):
    before = faults()
    with pytest.raises(MemoryError, match=r"the (machine|cgroup) has \d+ available"):
        memory.empty(100 * memory.available(), "uint8", **options)
    assert faults() - before < 200


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"kind": "managed", "pin": True}, ValueError, "takes no pages, pin or numa"),
        ({"kind": "host_mapped", "shared": True}, ValueError, "belongs to one process"),
        ({"device": "cuda:0"}, ValueError, "needs kind 'host_mapped' or 'managed'"),
        ({"kind": "gpu"}, ValueError, "kind is 'gpu'"),
        ({"pages": "large"}, ValueError, "pages is 'large'"),
        ({"numa": "bind"}, ValueError, "nodes is empty"),
        ({"numa": "interleave", "nodes": []}, ValueError, "nodes is empty"),
        ({"nodes": [0]}, ValueError, "without numa"),
        ({"shape": (-2, -2)}, ValueError, "negative"),
        ({"shape": 1.5}, TypeError, "shape is 1.5"),
        ({"shape": (2**40, 2**40)}, MemoryError, "any machine"),
        ({"dtype": object}, TypeError, "dtype"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        memory.empty(**{"shape": 4, "dtype": "float32", **options})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_write_to_shared_arrays(method, tmp_path):
    context = multiprocessing.get_context(method)
    shared = memory.empty((4, 3), "float32", shared=True)
    on_disk = memory.map_file(tmp_path / "table", 3, "int64")
    private = memory.empty(3, "float32")
    worker = context.Process(target=np.add, args=(shared[0], 5, shared[2, ::-1]))
    worker.start()
    worker.join()
    with context.Pool(1) as pool:
        pool.starmap(np.copyto, [(shared[:2, 1], 7), (on_disk, 8), (private, 9)])
    assert shared.tolist() == [[0, 7, 0], [0, 7, 0], [5, 5, 5], [0, 0, 0]]
    assert on_disk.tolist() == [8, 8, 8]
    assert not private.any()
    copy = pickle.loads(pickle.dumps(shared))
    copy[:] = 1
    assert shared[0, 0] == 0


def test_a_file_keeps_what_was_written(tmp_path):
    path = tmp_path / "table"
    array = memory.map_file(path, (1000, 33), "float32")
    assert path.stat().st_blocks * 512 >= array.nbytes
    array[7] = 2
    memory.flush(array[3:])
    np.testing.assert_array_equal(np.fromfile(path, "float32"), array.ravel())
    changed = path.stat().st_mtime_ns
    again = memory.map_file(bytes(path), (1000, 33), "float32", prefault=True)
    memory.prefault(again)
    assert memory.residency(again) == 1
    assert again.sum() == 66
    assert path.stat().st_mtime_ns == changed
    with pytest.raises(ValueError, match="has 132000 bytes, expected 400"):
        memory.map_file(path, 100, "float32")
    with pytest.raises(ValueError, match="map_file"):
        memory.flush(np.zeros(3))
    assert memory.map_file(tmp_path / "empty", 0, "float32", prefault=True).size == 0


def test_a_file_may_be_larger_than_memory(tmp_path):
    size = 4 * memory.available()
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(size)
    array = memory.map_file(file.name, size, "uint8")
    array[-1] = 3
    assert array[-2:].tolist() == [0, 3]
    with pytest.raises(MemoryError, match="available"):
        memory.map_file(file.name, size, "uint8", prefault=True)
    with pytest.raises(MemoryError, match="available"):
        memory.prefault(array)
    os.remove(file.name)


def test_a_file_that_cannot_be_made_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match="No space left"):
        memory.map_file(tmp_path / "vast", 2**59, "uint8")
    with pytest.raises(FileNotFoundError, match="missing"):
        memory.map_file(tmp_path / "missing" / "table", 1, "uint8")
    assert not os.listdir(tmp_path)


def test_the_end_of_a_long_path_is_not_read_as_a_mapping(tmp_path):
    array = memory.map_file(tmp_path / ("f" * 250 + "-f"), PAGE, "uint8", pin=True)
    assert memory.report(array) == (1, 0, 1)
