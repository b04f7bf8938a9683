import errno
import gc
import gzip
import json
import os
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bevel import Model, embedding, io, memory

MODES = ["read_only", "copy_on_write", "copy"]
TYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def write(path, header, data=b""):
    header = header if isinstance(header, bytes) else header.encode()
    path.unlink(missing_ok=True)
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def entry(name, begin=0, end=4, shape=None, dtype="U8", more=""):
    shape = f"[{end - begin}]" if shape is None else shape
    return f'"{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{begin},{end}]{more}}}'


def tensors_of_every_type():
    return {
        f"{name}{shape}": (torch.arange(int(np.prod(shape))) % 7)
        .to(getattr(torch, name))
        .reshape(shape)
        for name in TYPES.split()
        for shape in [(), (3,), (0, 2), (5, 64)]
    }


@pytest.mark.parametrize("mode", MODES)
def test_reads_what_safetensors_writes(path, mode):
    tensors = tensors_of_every_type()
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    arrays, metadata = io.load(path, mode)
    assert metadata == {"format": "pt"}
    assert arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert f"torch.{arrays[name].dtype}" == str(tensor.dtype)
        assert arrays[name].shape == tensor.shape
        assert arrays[name].astype(float).tolist() == tensor.tolist()


def test_safetensors_reads_what_is_saved_and_it_is_aligned(path):
    tensors = tensors_of_every_type()
    io.save(path, tensors)
    for name, tensor in safetensors.torch.load_file(path).items():
        torch.testing.assert_close(tensor, tensors[name], rtol=0, atol=0)
    arrays = io.load(path).arrays
    assert list(arrays) == list(tensors)
    for array in arrays.values():
        assert array.ctypes.data % np.gcd(array.nbytes, 64) == 0 or array.size == 0


def test_any_strides_are_saved(path):
    cube = np.arange(3 * 700 * 500, dtype=np.float32).reshape(3, 700, 500)
    arrays = {
        "transposed": cube.T,
        "reversed": cube[::-1, :, ::-1],
        "long": cube.ravel()[::-2],
        "long rows": cube.reshape(3, -1)[:, 1:],
        "broadcast": np.broadcast_to(np.int8([1, 2, 3]), (400_000, 3)),
        "unaligned": np.frombuffer(bytes(range(41)), np.int64, offset=1),
        "swapped": np.arange(5, dtype=">i4"),
    }
    io.save(path, {**arrays, "bfloat16": cube[0].astype(ml_dtypes.bfloat16).T})
    with safetensors.safe_open(path, "pt") as file:
        for name, array in arrays.items():
            np.testing.assert_array_equal(file.get_tensor(name), array, name)
        assert torch.equal(file.get_tensor("bfloat16"), torch.from_numpy(cube[0]).bfloat16().T)


@settings(max_examples=25)
@given(names=st.sets(TEXT, max_size=3), metadata=st.dictionaries(TEXT, TEXT, max_size=3))
def test_text_is_kept_both_ways(path, names, metadata):
    arrays = {name: np.zeros(0, np.uint8) for name in names}
    io.save(path, arrays, metadata, replace=True)
    with safetensors.safe_open(path, "np") as file:
        assert (set(file.keys()), file.metadata() or {}) == (names, metadata)
    header = json.loads(path.read_bytes()[8:])
    for ensure_ascii in (True, False):
        write(path, json.dumps(header, ensure_ascii=ensure_ascii, indent=1))
        loaded = io.load(path)
        assert (set(loaded.arrays), loaded.metadata) == (names, metadata)


def test_what_other_writers_may_do_is_read(path):
    extra = ',"note":[{"a":[-0.5E+2,true,{}]},"\\/",[]]'
    header = f'{entry("b", 1, 5, "[]", "I32", extra)},"__metadata__":null,{entry("a", 0, 1)}'
    write(path, "{" + header + "}\n ", b"\7\1\0\0\0")
    assert safetensors.numpy.load_file(path) == io.load(path).arrays == {"a": 7, "b": 1}


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (f"{entry('a', 0, 3)},{entry('b', 2, 4)}", "tensor 'b': it overlaps tensor 'a'"),
        (f"{entry('a', 0, 1)},{entry('b', 2, 4)}", "tensor 'b': a hole of 1 bytes"),
        (entry("a", 0, 2) + "," + entry("\\u0061", 2, 4), "tensor 'a' appears twice"),
        (entry("a", 0, 3), "last 1 bytes belong to no tensor"),
        (entry("a", 0, 5), "tensor 'a': it ends at byte 5 .* truncated at 4"),
        (entry("a", 4, 0, "[4]"), r"tensor 'a': .* need 4 bytes, but data_offsets is \[4, 0\]"),
        (entry("a", dtype="F32"), "need 16 bytes"),
        (entry("a", shape=[2**62, 4, 0]), "overflows"),
        (entry("a", shape=[2**64 + 4]), "tensor 'a': expected a whole number"),
        (entry("a", shape=[-4]), "whole number"),
        (entry("a", shape=[4.0]), "whole number"),
        (entry("a", shape="[04]"), "expected ',' or ']'"),
        (entry("a", shape="[4,]"), "whole number"),
        (entry("a", shape=[1] * 16 + [4]), "more than 16 dimensions"),
        (entry("a", more=',"shape":[4]'), "shape appears twice"),
        (entry("a", more=',"x":' + "[" * 100), "64 levels"),
        (entry("a") + ",", "expected a string"),
        (entry("a") + "}", "the end of the header"),
        ('"a":{"dtype":"U8","shape":[4]}', "tensor 'a': data_offsets is missing"),
        ('"a":{"data_offsets":[0,4,4]}', "not a pair"),
        ('"__metadata__":{"k":1}', "metadata: expected a string"),
        ('"__metadata__":{"k":"","k":""}', "key 'k' appears twice"),
        ('"__metadata__":{},"__metadata__":{}', "__metadata__ appears twice"),
        (entry("\\ud83d"), "surrogate"),
        (entry("\\ude00\\ude00"), "surrogate"),
        (entry("\\u0000"), "NUL"),
        (entry("\\u12g4"), "hexadecimal"),
        (entry("\\x"), "escapes"),
        (entry("\n"), "closing quote"),
        *[(entry(text), "UTF-8") for text in ["\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"]],
    ],
)
def test_damage_is_named(path, entries, words):
    write(path, f"{{{entries}}}".encode("latin-1"), bytes(4))
    with pytest.raises(ValueError, match=f"file.safetensors' is damaged.*{words}"):
        io.load(path)


def test_other_files_are_refused(path):
    write(path, f"{{{entry('a', dtype='F8_E4M3')}}}", bytes(4))
    with pytest.raises(TypeError, match="tensor 'a' has the type 'F8_E4M3'"):
        io.load(path)
    io.save(path, {"a": np.arange(3)}, replace=True)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match="truncated"):
            io.load(path)


FOREIGN = {
    "a zip archive": lambda path: torch.save({}, path),
    "a pickle": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "a NumPy .npy file": lambda path: np.lib.format.open_memmap(path, "w+", shape=(3,)),
    "an ONNX model": lambda path: path.write_bytes(
        onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])).SerializeToString()
    ),
    "compressed with gzip": lambda path: path.write_bytes(gzip.compress(bytes(10**6), mtime=0)),
    "a GGUF model": lambda path: path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0)),
    "an HDF5 file": lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)),
    "a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "JSON text": lambda path: path.write_text('{"a": 1}'),
    "text": lambda path: path.write_text("user,item\n1,café\n"),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_format_is_named_and_never_saved_over(path, kind):
    FOREIGN[kind](path)
    before = path.read_bytes()
    for use in io.load, embedding.load, Model, lambda path: io.save(path, {"a": [1]}):
        with pytest.raises(ValueError, match=f"is not a safetensors file: it is {kind}"):
            use(path)
    assert path.read_bytes() == before


def test_an_empty_file_is_named_and_may_be_saved_over(path):
    path.touch()
    with pytest.raises(ValueError, match="it is empty"):
        Model(path)
    io.save(path, {"a": [1]})
    with pytest.raises(ValueError, match=r"holds plain arrays.*not saved as a model"):
        Model(path)


def test_a_loaded_file_may_be_overwritten_in_place(path):
    values = np.arange(300_000)
    io.save(path, {"a": values})
    array = io.load(path).arrays["a"]
    path.write_bytes(b"")
    np.testing.assert_array_equal(array, values)


def test_many_arrays(path):
    io.save(path, {f"layer.{i}": np.int32(i) for i in range(20_000)})
    assert all(name == f"layer.{i}" for name, i in io.load(path).arrays.items())


@pytest.mark.parametrize("mode", MODES)
def test_arrays_outlive_the_file_and_may_replace_it(path, mode):
    values = np.arange(3_000_000, dtype=np.int32)
    io.save(path, {"a": values})
    array = io.load(path, mode, prefault=True).arrays["a"][1:]
    gc.collect()
    assert memory.residency(array) == 1
    assert (str(path) in Path("/proc/self/maps").read_text()) == (mode != "copy")
    assert array.flags.writeable == (mode != "read_only")
    if array.flags.writeable:
        array[0] = -1
    assert io.load(path).arrays["a"][1] == 1
    io.save(path, {"a": array[::-1]})
    np.testing.assert_array_equal(array[1:], values[2:])
    np.testing.assert_array_equal(io.load(path).arrays["a"], array[::-1])
    del array
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_file_larger_than_memory_is_mapped_but_not_copied(path):
    size = 4 * memory.available()
    write(path, f"{{{entry('a', 0, size)}}}")
    os.truncate(path, path.stat().st_size + size)
    assert io.load(path).arrays["a"][-1] == 0
    for options in ({"mode": "copy"}, {"prefault": True}, {"shared": True}):
        with pytest.raises(MemoryError, match="available"):
            io.load(path, **options)
    path.unlink()


def test_permissions_and_links_are_kept(path, tmp_path):
    link = tmp_path / "links" / "latest"
    link.parent.mkdir()
    link.symlink_to(f"../{path.name}")
    mask = os.umask(0o027)
    try:
        io.save(link, {})
        assert path.stat().st_mode & 0o777 == 0o640
        path.chmod(0o606)
        io.save(link, {"a": [1]})
    finally:
        os.umask(mask)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o606
    assert io.load(path).arrays == {"a": 1}
    assert sorted(os.listdir(tmp_path)) == [path.name, "links"]


def test_an_access_list_is_kept(path):
    rules = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    access_list = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    io.save(path, {})
    try:
        os.setxattr(path, "system.posix_acl_access", access_list)
    except OSError:
        pytest.skip("this file system has no access lists")
    io.save(path, {})
    assert os.getxattr(path, "system.posix_acl_access") == access_list


def test_a_save_that_fails_or_is_killed_leaves_only_the_old_file(path):
    io.save(path, {"old": [1]})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write") as failure:
            io.save(path, {"new": np.zeros(1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    killed_midway = f"""
import bevel, numpy, resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
bevel.io.save({str(path)!r}, dict(new=numpy.zeros(1 << 20)))"""
    assert subprocess.call([sys.executable, "-c", killed_midway]) == -signal.SIGXFSZ
    with pytest.raises(OSError, match="No space left"):
        io.save(path, {"new": np.broadcast_to(0, 2**55)})
    assert io.load(path).arrays == {"old": 1}
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("use", [io.load, lambda path: io.save(path, {})])
def test_bad_paths_get_the_fitting_error(use, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    for path, error, words in [
        (tmp_path / "missing" / "x", FileNotFoundError, "missing/x"),
        ("", FileNotFoundError, "''"),
        (tmp_path, IsADirectoryError, tmp_path.name),
        (tmp_path / "file" / "x", NotADirectoryError, "file/x"),
        (tmp_path / "loop", OSError, "symbolic links"),
        (tmp_path / ("x" * 5000), OSError, "too long"),
        (tmp_path / "pipe", ValueError, "regular file"),
        ("a\0b", ValueError, "null"),
        (3, TypeError, "PathLike"),
    ]:
        with pytest.raises(error, match=words):
            use(path)


def test_paths_of_every_kind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ["é", b"\xff", tmp_path / ("x" * 255)]:
        io.save(path, {}, {"a": "b"})
        assert io.load(path) == ({}, {"a": "b"})


@pytest.mark.parametrize(
    ("arrays", "metadata", "error", "words"),
    [
        ({"a": [1], "b": np.zeros(1, complex)}, None, TypeError, "array 'b' has type complex128"),
        ({"b": torch.zeros(1) * 1j}, None, TypeError, "tensor 'b' has type complex64"),
        ({1: [1]}, None, TypeError, "name is 1"),
        ({"a\0": [1]}, None, ValueError, "NUL"),
        ({"\ud800": [1]}, None, ValueError, "surrogate"),
        ({"__metadata__": [1]}, None, ValueError, "reserves"),
        ({}, {"step": 3}, TypeError, "metadata value is 3"),
        ({}, {"long": "\1" * 17_000_000}, ValueError, "limit is 100000000"),
        ([np.zeros(1)], None, TypeError, "arrays is a list"),
    ],
)
def test_bad_contents_are_named(path, arrays, metadata, error, words):
    with pytest.raises(error, match=words):
        io.save(path, arrays, metadata)
    assert not os.listdir(path.parent)
