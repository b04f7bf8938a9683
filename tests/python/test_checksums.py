"""Damaged bytes are refused wherever they are read."""

import json
import struct

import numpy as np
import pytest
import safetensors.numpy
from processes import run
from small_model import normal, request, save_model

import bevel
from bevel import embedding, io


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def split(path):
    """The header's text, and the data."""
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    return raw[8:start], raw[start:]


def damage(path, name):
    """Flips a bit in the tensor's last byte."""
    text, _ = split(path)
    raw = bytearray(path.read_bytes())
    raw[8 + len(text) + json.loads(text)[name]["data_offsets"][1] - 1] ^= 1
    path.write_bytes(raw)


def checksum(data, begin, end):
    """As docs/formats.md defines it."""
    padded = bytes(begin % 8) + data[begin:end] + bytes(-end % 8)
    words = np.frombuffer(padded if end > begin else b"", "<u8")
    numbers = np.arange(len(words), dtype=np.uint64) + np.uint64(begin // 8 + 1)
    high, low = np.divmod(words ^ numbers * np.uint64(0x9E3779B97F4A7C15), np.uint64(2**32))
    return f"{int((high * low + low * np.uint64(2**32) + high).sum()):016x}"


def test_checksums_follow_their_definition(path, tier):
    random = np.random.default_rng(0)
    sizes = 0, 1, 3, 8, 20, 64, 1021, 4 << 20, (5 << 20) + 3, 700_001
    arrays = {str(size): random.integers(256, size=size, dtype=np.uint8) for size in sizes}
    arrays["strided"] = random.integers(99, size=(1001, 401), dtype=np.int16).T
    bevel.set_num_threads(3)
    io.save(path, arrays, {"note": "café"})
    text, data = split(path)
    header = json.loads(text)
    for name in arrays:
        assert header[name]["bevel_checksum"] == checksum(data, *header[name]["data_offsets"])
    version, length, seal = header["0"]["bevel_header"].split()
    assert (version, int(length, 16)) == ("1", len(text))
    assert seal == checksum(text.replace(seal.encode(), b"0" * 16), 0, len(text))
    for options in {}, {"mode": "read_only", "verify": True}:
        np.testing.assert_equal(io.load(path, **options), (arrays, {"note": "café"}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "copy", "shared": True},
        {"mode": "copy_on_write", "prefault": True},
        {"mode": "read_only", "pin": True},
        {"mode": "read_only", "verify": True},
    ],
)
def test_a_load_that_reads_the_bytes_refuses_damage(path, options):
    save_model(path)
    damage(path, "items")
    for load in io.load, embedding.load:
        with pytest.raises(ValueError, match="file': tensor 'items' is damaged"):
            load(path, **options)
        load(path, **options | {"verify": False})


def test_moved_and_zeroed_blocks_are_noticed(path):
    io.save(path, {"a": np.repeat(np.float32([1, 2, 3]), 1024)})
    raw = path.read_bytes()
    head, one, two, three = raw[:-12288], raw[-12288:-8192], raw[-8192:-4096], raw[-4096:]
    for data in two + one + three, one + bytes(4096) + three, one + one + three:
        path.write_bytes(head + data)
        with pytest.raises(ValueError, match="checksum"):
            io.load(path)


@pytest.mark.parametrize("tables", ["copy", "prefault", "map"])
def test_a_model_verifies_all_that_it_reads(path, tables):
    save_model(path)
    sound = path.read_bytes()
    for name in list(io.load(path).arrays):
        path.write_bytes(sound)
        damage(path, name)
        if tables == "map" and name in ("users", "items"):
            bevel.Model(path, tables)
            continue
        with pytest.raises(ValueError, match=f"tensor '{name}' is damaged"):
            bevel.Model(path, tables)
    path.write_bytes(sound.replace(b'unknown":"-2"', b'unknown":"-1"'))
    with pytest.raises(ValueError, match="its header does not match its checksum"):
        bevel.Model(path, tables)


def test_the_command_refuses_a_damaged_batch(root, path):
    save_model(path)
    bevel.model.save_batch(batch := path.with_name("batch"), *request())
    damage(batch, "dense")
    result = run(root / "build/bevel", "score", path, batch)
    assert (result.returncode, result.stdout) == (1, "")
    assert "tensor 'dense' is damaged" in result.stderr


def test_a_save_gives_damage_no_new_checksum(path):
    save_model(path)
    damage(path, "items")
    tables, other = embedding.load(path, "copy_on_write"), path.with_name("other")
    for table in tables.values():
        table.set_rows([0], normal(1, 8))
    for save in (
        lambda: embedding.save(other, tables),
        lambda: embedding.save(path, {"users": tables["users"]}),
        lambda: io.save(other, {"part": tables["items"].rows[5:]}),
        lambda: save_model(other, tables=tables),
    ):
        with pytest.raises(ValueError, match="tensor 'items' is damaged"):
            save()
    embedding.save(other, {"users": tables["users"]})
    embedding.save(path, embedding.load(path, verify=False))
    bevel.Model(path)


def test_a_file_that_another_tool_rewrote_has_no_checksums(path):
    io.save(path, {"a": np.arange(4)}, {"note": "mine"})
    text, data = split(path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata == {"note": "mine"}
    safetensors.numpy.save_file({"a": np.ones(4, int)}, path, metadata)
    np.testing.assert_equal(io.load(path), ({"a": np.ones(4)}, metadata))
    copied = json.dumps(json.loads(text), indent=1).encode()
    path.write_bytes(struct.pack("<Q", len(copied)) + copied + bytes(len(data)))
    np.testing.assert_equal(io.load(path), ({"a": np.zeros(4)}, metadata))


def test_a_later_kind_of_checksum_is_refused(path):
    io.save(path, {"a": [1]})
    path.write_bytes(path.read_bytes().replace(b'"bevel_header":"1', b'"bevel_header":"2'))
    with pytest.raises(ValueError, match="format 2: load it with a later Bevel"):
        io.load(path)
