"""Answers that people got from real GPUs, and cuRAND's own generator."""

import ctypes
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from random_model import philox

from bevel.random import Generator


def _recorded(data):
    path = data.parent / "cases" / "random_vectors.json"
    if not path.exists():
        pytest.skip(f"{path} does not exist")
    return json.loads(path.read_text())["vectors"]


def _draw(g, v):
    op, n, args = v["op"], v["n"], dict(v.get("args", {}))
    if op == "rand":
        x = g.rand(n, **args)
        return x.reshape(v["transpose_of"]).T.ravel() if "transpose_of" in v else x
    if op == "randn":
        return g.randn(n, **args)
    if op == "randint":
        return g.randint(shape=n, dtype=v["stored_as"], **args)
    if op == "bernoulli_scalar":
        return g.bernoulli(args["p"], n, v.get("stored_as", args.get("dtype")))
    if op == "bernoulli_tensor":
        dtype = args.get("dtype", "float32")
        return g.bernoulli(torch.linspace(0, 1, n).numpy().astype(dtype), dtype=dtype)
    if op == "dropout":
        j = v.get("input_start", 0) + np.arange(n) * v.get("input_step", 1)
        x = ((j % 251 - 125) / 8).astype(args.pop("dtype"))
        return np.concatenate([part.view(np.uint8) for part in g.dropout(x, **args)])
    if op == "dropout_sum_of_ones":
        return g.dropout(np.ones(n, np.float32), **args)[0].sum(dtype=np.float64, keepdims=True)
    if op == "dropout_zero_positions":
        return np.flatnonzero(g.dropout(np.ones(n, np.float32), **args)[0] == 0)
    if op == "randint_rows_by_randint":
        x, rows = g.randint(0, 100, (2, 3, 4), "int32"), g.randint(0, 3, (2, 3), "int32")
        return np.take_along_axis(x, rows[..., None], 1).ravel()
    assert op == "mixed_sequence"
    first = g.rand(100)
    g.randn(37), g.randint(0, 10, 50), g.bernoulli(0.4, 64)
    g.dropout(np.ones(33, np.float32), 0.5), g.rand(9, "float64")
    return first


def _check(v):
    published = v.get("values", [])
    if v["op"] == "philox":  # the model's words, which the library's are held against elsewhere
        key, c = ([int(word, 16) for word in v[name]] for name in ("key", "counter"))
        words = philox(key[1] << 32 | key[0], [c[1] << 32 | c[0]], [c[3] << 32 | c[2]])
        assert [f"{word:08x}" for word in words[:, 0]] == published
        return
    g = Generator(v["seed"], v["offset"], (v.get("sms", 1), v.get("threads_per_sm", 256)))
    if v["op"] == "state":
        assert list(map(str, g.get_state())) == published
        return
    x = _draw(g, v)
    values = [x[i].item() for i in v.get("at", range(len(published)))]
    if v["compare"] == "printed":
        decimals = len(published[0].partition(".")[2])
        assert [f"{value:.{decimals}f}" for value in values] == published
    elif v["compare"] == "tolerance":
        assert values == pytest.approx(list(map(float, published)), rel=0, abs=v["abs_tolerance"])
    else:
        assert values == list(map(json.loads, published))
    if "sha256" in v:
        assert hashlib.sha256(x.tobytes()).hexdigest() == v["sha256"]
    assert g.offset == v.get("offset_after", g.offset)


def test_every_recorded_vector(tier, data):
    vectors = _recorded(data)
    assert len(vectors) >= 45
    for vector in vectors:
        try:
            _check(vector)
        except AssertionError as error:
            error.add_note(vector["id"])
            raise


def printed(values):
    return " ".join(f"{value:.4f}" for value in values)


def test_state_bytes_pytorch_99565():
    g = Generator(123)
    g.offset = 40
    with pytest.raises(ValueError, match="offset is 41, expected a multiple of 4"):
        g.offset = 41
    assert list(g.get_state()) == [123, *[0] * 7, 40, *[0] * 7]


def test_normals_pytorch_79496():
    assert printed(Generator(10).randn(3)) == "-0.1029 1.6810 -0.2708"


@pytest.mark.parametrize(
    ("like", "last"), [("A100", "0.1549 -0.6797 -0.1656"), ("H100 SXM", "-0.6970 -0.7780 0.3267")]
)
def test_cards_differ_pytorch_143086(like, last):
    n = 9_483_264
    assert printed(Generator(1, like=like).randn(n, part=(n - 3, n))) == last


def test_dropout_torch_xpu_ops_2926():
    out, _ = Generator(1, like=(80, 1536)).dropout(np.ones(2**21, np.float32), 0.1)
    zeros = np.flatnonzero(out == 0)
    assert [*zeros[:3], *zeros[-3:]] == [8, 14, 20, 2097121, 2097140, 2097151]


def test_wide_ranges_are_even_pytorch_148175():
    tenths = np.bincount(Generator(0).randint(0, 3_000_000_000, 1_000_000) // 300_000_000)
    assert (tenths.min(), tenths.max()) == (99_533, 100_406)


def test_a_shard_equals_the_single_draw_pytorch_168375():
    assert printed(Generator(0).rand(8, part=(4, 8))) == "0.9459 0.7967 0.4150 0.8203"


def test_width_two_wastes_words_pytorch_68909():
    g = Generator(0, like="T4")
    _, mask = g.dropout(np.ones(163_842, np.float32), 0.5)
    assert "".join(map(str, mask[81_920:81_936].astype(int))) == "0100111011110100"
    assert g.offset == 8


@pytest.mark.parametrize("seed", [0, 0xFEDCBA9876543210])
def test_curand_host_generator(tier, seed):
    """Its block j is subsequence j mod 65536 at step j div 65536."""
    found = sorted(Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcurand.so*"))
    if not found:
        pytest.skip("this build of torch came without cuRAND")
    curand, handle, philox_kind = ctypes.CDLL(str(found[0])), ctypes.c_void_p(), 161
    theirs = np.empty((3, 65536, 4), np.float32)
    assert not curand.curandCreateGeneratorHost(ctypes.byref(handle), philox_kind)
    assert not curand.curandSetPseudoRandomGeneratorSeed(handle, ctypes.c_uint64(seed))
    pointer, count = ctypes.c_void_p(theirs.ctypes.data), ctypes.c_size_t(theirs.size)
    assert not curand.curandGenerateUniform(handle, pointer, count)
    assert not curand.curandDestroyGenerator(handle)
    ours = Generator(seed, like=(32, 2048)).rand((3, 4, 65536))
    np.testing.assert_array_equal(ours.transpose(0, 2, 1), theirs % 1)
