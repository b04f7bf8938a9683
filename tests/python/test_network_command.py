"""`bevel run`, `bevel convert` and `bevel inspect`."""

import io
import re

import numpy as np
import processes
import pytest
import skimage.data
from onnx_support import model, node
from PIL import Image

import bevel

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 5
W = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture
def command(root, tmp_path, monkeypatch):
    """In a folder with one.onnx, which has one input and output, two.onnx and x.npy."""
    monkeypatch.chdir(tmp_path)
    shapes = {"x": ["batch", "rows", 4]}
    nodes = [node("MatMul", "x w", "y", name="layer\x1b"), node("Gather", "w ids", "z")]
    inputs = {"x": X, "ids": np.array([1])}
    write("one.onnx", model(nodes[:1], {"x": X}, {"w": W}, shapes=shapes))
    write("two.onnx", model(nodes, inputs, {"w": W}, "y z", shapes | {"ids": ["batch"]}))
    np.save("x.npy", X)

    def call(line):
        words = line.split() + (["--seconds=0"] if re.match("run (?!.*--seconds)", line) else [])
        return processes.run(root / "build/bevel", *words, errors="replace")

    return call


def write(path, proto):
    with open(path, "wb") as file:
        file.write(proto.SerializeToString())


def succeed(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_arrays_go_in_and_out(command):
    assert succeed(command("run one.onnx x.npy --output y.npy")).startswith(
        "y: float32 [2, 3, 2] -32 -46 16 18 64 82 ..."
    )
    np.testing.assert_array_equal(np.load("y.npy"), X @ W, strict=True)
    np.save("ids.npy", np.int32([3, 0]))
    bevel.io.save("in.safetensors", {"x": X, "ids": np.array([2]), "other": W})
    succeed(command("run two.onnx ids=ids.npy x=x.npy --output z=y.npy"))
    np.testing.assert_array_equal(np.load("y.npy"), W[[3, 0]])
    succeed(command("convert two.onnx two.safetensors"))
    succeed(command("run two.safetensors in.safetensors --output out.safetensors --threads 3"))
    np.testing.assert_equal(bevel.io.load("out.safetensors")[0], {"y": X @ W, "z": W[[2]]})


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "<u4", ">i8", "<f2", ">f4", ">f8"])
def test_each_type_order_and_version_of_npy(command, dtype):
    for array, version in (X, (1, 0)), (X.T, (2, 0)), (X[0, 0, 1], (3, 0)), (X[:, :0].T, None):
        given = np.asarray(abs(array)).astype(dtype)
        native = given.astype(given.dtype.newbyteorder("="))
        write("same.onnx", model([node("Identity", "x", "y")], {"x": native}))
        with open("x.npy", "wb") as file:
            np.lib.format.write_array(file, given, version)
        printed = succeed(command("run same.onnx x.npy --output y.npy"))
        expected = bevel.Network("same.onnx").run({"x": native})["y"]
        np.testing.assert_array_equal(np.load("y.npy"), expected, strict=True)
        assert [*map(float, printed.split("]")[1].split()[:6])] == native.flat[:6].tolist()


def test_inputs_are_generated_and_runs_are_profiled(command):
    result = command("run two.onnx --shape batch=5 --shape rows=7 --profile --seconds 0.001")
    assert "y: float32 [5, 7, 2]" in succeed(result)
    assert "z: float32 [5, 2]" in result.stdout
    assert re.search(r"% +Linear +layer\?\n.*% +Linear +1\n", result.stdout, re.S)
    assert "latency:      median" in result.stderr
    assert "[3, 9, 2]" in succeed(command("run one.onnx --shape 3x9x4"))
    assert "[1, 1, 2]" in succeed(command("run two.onnx --shape ids=6 --skip-padding"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run one.onnx x.npy --output ./x.npy", "is an input"),
        ("run one.onnx --output text.npy", "writing would destroy it"),
        ("run one.onnx --output two.onnx", "neither .npy nor .safetensors"),
        ("run one.onnx --output text.safetensors", "would destroy"),
        ("run own.safetensors --output own.safetensors", "is the model"),
        ("run one.onnx --output own.safetensors", "is a bevel.network file"),
        ("run two.onnx --output y=a.npy --output z=a.npy", "only one output"),
        ("run two.onnx --output a.npy", "as in y=a.npy"),
        ("run one.onnx --output q=a.npy", "names no output"),
        ("run two.onnx x.npy", "as in x=x.npy"),
        ("run one.onnx q=x.npy", "names no input"),
        ("run two.onnx x=x.npy", "'ids' is missing"),
        ("run one.onnx absent.npy", "No such file"),
        ("run one.onnx --shape 2x3x5", r"expected \[batch, rows, 4\]"),
        ("run one.onnx --shape 999999999x999999999x4", "would not fit in memory"),
        ("run two.onnx --shape width=3", "no dynamic size"),
        ("run one.onnx objects.npy", r"has type '\|O'"),
        ("run one.onnx complex.npy", "has type '<c8'"),
        ("run --profile", "needs a model"),
        ("convert one.onnx one.onnx", "an ONNX model"),
        ("convert one.onnx x.npy", "a NumPy"),
        ("convert one.onnx out x.npy", "one file too many"),
        ("convert one.onnx out --max-error 1", "needs --int8"),
        ("convert --int8 one.onnx out x.npy --max-error=-1", "takes a number"),
        ("convert --int8 one.onnx out --max-error=0.01", "only samples can show"),
        ("convert --int8 own.safetensors ./own.safetensors", "is the float model"),
        ("convert --int8 one.onnx x.npy x.npy", "comes before the samples"),
        ("convert --int8 one.onnx text.safetensors x.npy", "would destroy"),
        ("convert --int8 one.onnx absent/out x.npy", "no folder that can be written"),
        ("convert --int8 two.onnx out x=x.npy", "'x=x.npy': sample 0: the input 'ids' is missing"),
        ("inspect odd.onnx", "not supported: Sift, Weld"),
    ],
)
def test_mistakes_are_named_and_lose_nothing(command, tmp_path, line, words):
    for name in "text.npy", "text.safetensors":
        (tmp_path / name).write_text("Some notes that matter.")
    np.save("objects.npy", np.array([None]))
    np.save("complex.npy", X.astype(np.complex64))
    write("odd.onnx", model([node("Sift", "x", "a"), node("Weld", "a", "y")], {"x": X}))
    bevel.Network("one.onnx").save("own.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = command(line)
    assert result.returncode in (1, 2)
    assert re.search(words, result.stderr)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_inspect_prints_the_summary(command):
    assert succeed(command("inspect two.onnx")) == bevel.Network("two.onnx").summary() + "\n"


def test_conversion_to_int8_is_that_of_python(command, tmp_path):
    random = np.random.default_rng(0)
    samples = [{"x": random.random((8, 3, 4), np.float32), "ids": np.array([i])} for i in range(3)]
    bevel.io.save("0.safetensors", samples[0])
    for i, name in (1, "x"), (1, "ids"), (2, "x"), (2, "ids"):
        np.save(f"{name}{i}.npy", samples[i][name])
    files = "0.safetensors x=x1.npy ids=ids1.npy ids=ids2.npy x=x2.npy"
    result = command(f"convert --int8 two.onnx out {files} --max-error 0.5 --threads 3")
    expected = bevel.Network("two.onnx").quantize(samples, 0.5)
    assert succeed(result) == expected.summary() + "\n"
    assert "int8: 1 of 1 layers" in result.stdout
    assert result.stderr.endswith("] 100%\n")
    assert succeed(command("inspect out")) == result.stdout.replace("(s)", "(s), mapped")
    expected.save("expected")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "expected").read_bytes()
    assert "int8: 0 of 1" in succeed(command("convert --int8 one.onnx out x1.npy --skip layer"))


def test_a_mutated_npy_file_is_refused_or_read_as_numpy_reads_it(command, tmp_path):
    whole, random, read = (tmp_path / "x.npy").read_bytes(), np.random.default_rng(0), 0
    for at in [*range(6, 80), *range(6, 80)]:
        data = bytearray(whole)
        data[at] = random.choice([*b"\0\xff '(),-:029<>bfiu}", data[at] ^ 1])
        (tmp_path / "x.npy").write_bytes(data[: at if random.random() < 0.1 else None])
        result = command("run one.onnx x.npy --output y.npy")
        assert result.returncode in (0, 1), result.stderr
        try:
            expected = np.load(io.BytesIO(data))
        except Exception:  # of many kinds, from Python's parser
            continue
        if result.returncode == 0:
            np.testing.assert_allclose(np.load("y.npy"), expected @ W, atol=1e-30)
            read += 1
    assert read > 0


def test_the_example_in_c_prepares_a_photograph_as_pillow_does(root, tmp_path):
    """The classes of this network are the pixels of its input."""
    photograph = Image.fromarray(skimage.data.chelsea())
    photograph.save(tmp_path / "cat.ppm")
    inputs = {"x": np.zeros((1, 3, 6, 6), np.float32)}
    proto = model([node("Flatten", "x", "y")], inputs, shapes={"x": ["batch", 3, 6, 6]})
    write(tmp_path / "model.onnx", proto)
    (tmp_path / "labels").write_text("".join(f"pixel {i}\n" for i in range(108)))
    arguments = [tmp_path / name for name in ("model.onnx", "cat.ppm", "labels")]
    printed = processes.output_of(root / "build/examples/classify", *arguments)

    square = np.float32(photograph.crop((94, 18, 94 + 263, 18 + 263)))
    planes = [Image.fromarray(square[..., c]).resize((6, 6), Image.BICUBIC) for c in range(3)]
    pixels = np.reshape(planes, (3, -1)).T / 255
    odds = np.exp((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).T.ravel()
    best = np.argsort(-odds)[:5]
    lines = re.findall(r"(\S+)%  class (\d+)  pixel \2\n", printed)
    assert [int(index) for _, index in lines] == best.tolist()
    shares = [float(share) for share, _ in lines]
    np.testing.assert_allclose(shares, 100 * odds[best] / odds.sum(), atol=0.06)
