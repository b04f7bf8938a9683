"""Reading ONNX files: their structure and their data, sound or not."""

import os
import pickle
import random
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx_support import assert_same_bits, check, graph, kinds, load, model, node, run

import bevel

X = np.arange(6, dtype="f").reshape(2, 3)
REFUSALS = (ValueError, TypeError, IndexError, OverflowError, MemoryError, OSError)


def holding(tensor):
    """A model whose output is that tensor."""
    proto = model([node("Identity", [tensor.name], "y")])
    proto.graph.initializer.append(tensor)
    return proto


def varint(n):
    n %= 2**64
    return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varint(n >> 7)


def field(number, payload):
    if type(payload) is int:
        return varint(number << 3) + varint(payload)
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def test_describes_its_ports_and_nodes():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 500, 3)).astype("f"), rng.normal(size=(500, 700)).astype("f")
    nodes = [
        node("Transpose", "x", "t", perm=[1, 0, 2], name="turn"),
        node("Flatten", "t", "f"),
        node("Concat", "f w", "y", axis=1),
    ]
    net, _ = check(nodes, {"x": x}, {"w": w}, "y f", shapes={"x": ["batch", 500, None]})
    assert net.inputs == (("x", "float32", ("batch", 500, None)),)
    assert net.outputs == (("y", None, None), ("f", None, None))
    assert net.nodes == (("turn", "Transpose"), ("f", "Flatten"), ("y", "Concat"))
    assert list(net.run({"x": x})) == ["y", "f"]


# ---- Tensors ----

HALVES = [np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", [*"fd?bhiqBHIQ", *HALVES])
def test_reads_each_type_in_each_encoding(dtype, raw):
    for shape in [(), (0, 2), (5,), (3, 100_003 if raw else 3001)]:
        x = np.asarray(np.random.default_rng(0).integers(-99, 99, shape)).astype(dtype)
        code = helper.np_dtype_to_tensor_dtype(x.dtype)
        tensor = helper.make_tensor("w", code, shape, x.tobytes() if raw else x.ravel(), raw)
        assert_same_bits(run(load(holding(tensor))), [x.astype("f") if dtype in HALVES else x])


def test_takes_fields_in_any_order_packed_or_not():
    unknown = field(99, b"skipped") + field(98, -1) + b"\xf9\x07" + bytes(8)
    floats = b"".join(b"\x25" + x.tobytes() for x in X[0]) + field(4, X[1].tobytes())
    w = floats + field(8, b"w") + field(1, 2) + unknown + field(2, 1) + field(1, varint(3))
    v = field(7, -5) + field(7, varint(2**62) + varint(-1)) + field(1, 3) + field(2, 7)
    rest = model([node("Transpose", "w", "y")], outputs="y v").SerializeToString()
    contents = rest + unknown + field(7, field(5, w) + field(5, v + field(8, b"v")))
    assert_same_bits(run(load(contents)), [X.T, np.array([-5, 2**62, -1])])


def test_a_boolean_is_true_for_any_byte_but_zero():
    tensor = helper.make_tensor("w", TensorProto.BOOL, [3], b"\0\2\xff", raw=True)
    assert run(load(holding(tensor)))[0].view("B").tolist() == [0, 1, 1]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_reads_constants_in_all_forms(indices):
    values, where = numpy_helper.from_array(np.float32([7, 8]), "s"), np.array(indices)
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(where), [2, 3])
    forms = {"value": X, "value_int": 3, "value_ints": [3], "value_float": 0.5}
    forms |= {"value_floats": [0.5, 2], "sparse_value": sparse}
    nodes = [node("Constant", [], form, **{form: value}) for form, value in forms.items()]
    proto = model(nodes, outputs=[*forms, "s"])
    proto.graph.sparse_initializer.append(sparse)
    dense = np.float32([[0, 7, 0], [0, 0, 8]])
    expected = [X, np.array(3), np.array([3]), np.array(0.5, "f"), np.float32([0.5, 2]), dense]
    assert_same_bits(run(load(proto)), [*expected, dense])
    proto.graph.sparse_initializer[0].dims[1] = 2
    with pytest.raises(ValueError, match=r"tensor 's': its index \d is out of range"):
        load(proto)


def test_an_initializer_is_not_an_input():
    net = load(model([node("Concat", "x w", "y", axis=0)], {"x": X, "w": X}, {"w": -X}))
    assert [port.name for port in net.inputs] == ["x"]
    assert_same_bits(run(net, {"x": X}), [np.concatenate([X, -X])])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dims": [5], "raw_data": bytes(16)}, "too little data for float32 of shape .5."),
        ({"dims": [3], "float_data": [1, 2, 3, 4]}, "too much data"),
        ({"dims": [2**40]}, "too little data"),
        ({"dims": [2**40], "data_type": 7, "int64_data": [1]}, "too little data"),
        ({"dims": [2], "data_type": 7, "int64_data": [-1]}, "too little data"),
        ({"dims": [1], "data_type": 7, "int64_data": [1, 2]}, "too much data"),
        ({"dims": [2**40, 2**40]}, "overflows"),
        ({"dims": [-1]}, "-1"),
        ({"dims": [1] * 17}, "17 dimensions"),
        ({"data_type": TensorProto.STRING}, "type string is not supported"),
        ({"data_type": -3}, "type -3 is not supported"),
    ],
)
def test_names_an_inconsistent_tensor(fields, words):
    with pytest.raises(REFUSALS, match=f"tensor 'w': .*{words}"):
        load(holding(TensorProto(name="w", **{"data_type": 1} | fields)))


def test_keeps_to_the_memory_limit():
    proto = holding(numpy_helper.from_array(np.zeros(300_000, "f"), "w"))
    with pytest.raises(MemoryError, match=r"tensor 'w': .*memory_limit"):
        load(proto, memory_limit=1_000_000)
    empty_nodes = field(1, 10) + field(7, field(1, b"") * 100_000)
    with pytest.raises(MemoryError, match="memory_limit"):
        load(empty_nodes, memory_limit=1_000_000)


def test_does_not_read_unused_weights():
    proto = model([node("Identity", "x", "y")], {"x": X}, {"unused": np.zeros(300_000, "f")})
    assert_same_bits(run(load(proto, memory_limit=1_000_000), {"x": X}), [X])


# ---- External data ----

WEIGHTS = {
    name: np.arange(n, dtype="f") - n for name, n in {"a": 300_000, "b": 7, "c": 999}.items()
}


def save_external(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    proto = model([node("Concat", "x a b c", "y", axis=0)], {"x": X[0]}, WEIGHTS)
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0, **options)
    return path


def assert_holds_weights(net):
    assert_same_bits(run(net, {"x": X[0]}), [np.concatenate([X[0], *WEIGHTS.values()])])


def edit_external(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[1].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize("options", [{"location": "data"}, {"all_tensors_to_one_file": False}])
def test_reads_external_data_and_keeps_no_file(tmp_path, options, monkeypatch):
    save_external(tmp_path / "model.onnx", **options)
    monkeypatch.chdir(tmp_path)
    descriptors = len(os.listdir("/proc/self/fd"))
    net = bevel.Network("model.onnx")
    assert len(os.listdir("/proc/self/fd")) == descriptors
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert_holds_weights(net)


@pytest.mark.parametrize("model_blob", ["hub/repo/blobs/1", "hub/blobs/ab/1"])
@pytest.mark.parametrize(
    "data_blob", ["hub/repo/blobs/2", "hub/blobs/cd/2", "hub/other/refs/2", "bus/repo/blobs/2"]
)
def test_follows_links_among_the_blobs_of_the_hugging_face_cache(tmp_path, model_blob, data_blob):
    path = save_external(tmp_path / "hub/repo/snapshots/1/onnx/model.onnx", location="data")
    for file, blob in [(path, model_blob), (path.with_name("data"), data_blob)]:
        os.renames(file, tmp_path / blob)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.symlink_to(os.path.relpath(tmp_path / blob, file.parent))
    if "hub" in data_blob and "blobs" in data_blob:
        assert_holds_weights(bevel.Network(path))
    else:
        with pytest.raises(ValueError, match="leaves the model's folder"):
            bevel.Network(path)


def test_external_data_stays_in_the_folder_of_the_model(tmp_path):
    path = save_external(tmp_path / "model/model.onnx", location="data")
    other = save_external(tmp_path / "model2/model.onnx", location="data").with_name("data")
    (path.parent / "link").symlink_to(other)
    (path.parent / "folder").symlink_to(other.parent)
    for location in [str(other), "../model2/data", "./../model2/data", "link", "folder/data"]:
        edit_external(path, location=location)
        with pytest.raises(ValueError, match=r"tensor 'b': .* the model's folder"):
            bevel.Network(path)
    (path.parent / "in..side").mkdir()
    (path.parent / "in..side/link").symlink_to("../data")
    edit_external(path, location="./in..side/link")
    assert_holds_weights(bevel.Network(path))


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"offset": "-4"}, "offset is '-4'"),
        ({"offset": "9" * 30}, "offset is '9+'"),
        ({"offset": "9" * 18}, "is truncated"),
        ({"length": "32"}, "length is 32 bytes, but its type and shape take 28"),
        ({"location": ""}, "has no location"),
        ({"location": "missing"}, "cannot open its data file '.*missing'"),
        ({"location": "."}, "folder"),
        ({"location": "pipe"}, "regular file"),
        ({"location": "pointer", "offset": "0"}, "Git LFS pointer"),
    ],
)
def test_names_a_fault_of_external_data(tmp_path, entries, words):
    path = save_external(tmp_path / "model.onnx", location="data")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    edit_external(path, **entries)
    with pytest.raises(REFUSALS, match=f"tensor 'b': .*{words}"):
        bevel.Network(path)


# ---- Files that are not models ----


def test_says_what_a_file_is(tmp_path):
    whole = holding(numpy_helper.from_array(np.ones(1000, "f"), "w")).SerializeToString()
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    for contents, words in [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html>", "it is text"),
        ((tmp_path / "model.pt").read_bytes(), "torch.save"),
        (pickle.dumps({}), "pickle"),
        (whole[:2000], "truncated, as an unfinished download is: it has 2000 bytes of"),
        (whole[:2000].ljust(len(whole), b"\0"), "zeros, as an unfinished download"),
        (whole[:2], "has no graph"),
        (bytes(range(255, 0, -1)), "not an ONNX model"),
    ]:
        with pytest.raises(ValueError, match=f"model.onnx.* .*{words}"):
            load(contents)
    with pytest.raises(REFUSALS, match=r"folder|directory"):
        bevel.Network(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"missing\.onnx"):
        bevel.Network(tmp_path / "missing.onnx")


def test_refuses_every_truncation_and_survives_changed_bytes():
    calls = [node("Turn", "x", "t", domain="local", order=[1, 0]), node("Reshape", "t s", "y")]
    whole = model(calls, {"x": X}, {"s": [6]}, functions=[turn()])
    whole = whole.SerializeToString()
    for size in range(len(whole)):
        with pytest.raises(ValueError, match=r"model\.onnx"):
            load(whole[:size])
    rng, ran = random.Random(0), 0
    for _ in range(500):
        contents = bytearray(whole)
        contents[rng.randrange(len(whole))] = rng.choice([0, 1, 2, 0x12, 0x7F, 0x80, 0xFF])
        try:
            (y,) = run(load(bytes(contents)), {"x": X})
        except REFUSALS:
            continue
        assert sorted(y.ravel()) == sorted(X.ravel())
        ran += 1
    assert ran > 20


def test_lists_all_unsupported_operators():
    inner = graph([node("Det", "x", "d")])
    body = [node("Bernoulli", "x", "y")]
    nodes = [
        node("Hardmax", "x", "q"),
        node("MatMulNBits", "q", "a", domain="com.microsoft"),
        node("MatMulNBits", "a", "b", domain="com.microsoft"),
        node("Repeat", "b", "c", body=inner),
        node("Call", "c", "y", domain="local"),
    ]
    functions = [function("Call", body), function("Unused", [node("DFT", "x", "y")])]
    listed = "Hardmax, com.microsoft.MatMulNBits, Repeat, Det, Bernoulli"
    with pytest.raises(ValueError, match=f"these operators are not supported: {listed}$"):
        load(model(nodes, {"x": X}, functions=functions))
    with pytest.raises(ValueError, match=r"Op0, Op1, .*, and \d+ more$"):
        load(model([node(f"Op{i}", "x", f"y{i}") for i in range(200)], {"x": X}))


def test_reads_up_to_the_installed_opset():
    latest = onnx.defs.onnx_opset_version()
    assert kinds(load(model([node("Transpose", "x", "y")], {"x": X}, opset=latest))) == [
        "Transpose"
    ]
    with pytest.raises(ValueError, match="uses opset 1000"):
        load(model([node("Transpose", "x", "y")], {"x": X}, opset=1000))


# ---- Graphs ----


def test_sorts_a_long_graph_that_is_backwards():
    nodes = [node("Transpose", f"x{i}", f"x{i + 1}") for i in range(20_001)]
    net = load(model(nodes[::-1], {"x0": X}, outputs="x20001"))
    assert_same_bits(run(net, {"x0": X}), [X.T])


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("Transpose", "y", "y", name="n")], "Transpose 'n': .*cycle"),
        ([node("Concat", "x y", "a", axis=0), node("Transpose", "a", "y")], "Concat 'a': .*cycle"),
        ([node("Transpose", "z", "y", name="n")], "Transpose 'n': its input 'z' is not defined"),
        ([node("Transpose", "x", "y")] * 2, "Transpose 'y': 'y' is defined twice"),
        ([node("Transpose", "x", "x")], "'x' is defined twice"),
        ([node("Transpose", "x", "z")], "the output 'y' is not defined"),
        ([node("Transpose", "x x", "y", name="n")], "Transpose 'n': it has 2 inputs"),
        ([node("Transpose", "x", "y", name="n", tilt=1)], "'n': the attribute 'tilt' is not"),
        ([node("Transpose", "x", "y", name="n", perm=X)], "'n': the attribute 'perm' is a tensor"),
        ([node("Constant", [], "y", value_string="a")], "Constant 'y': .*'value_string' is not"),
        ([node("Constant", [], "y")], "Constant 'y': it has no value"),
        ([node("Dropout", "x _ x", "y")], "Dropout 'y': training_mode is not supported"),
    ],
)
def test_names_a_node_that_is_wrong(nodes, words):
    with pytest.raises(ValueError, match=words):
        load(model(nodes, {"x": X}, outputs="y"))


def test_an_output_has_the_type_that_it_declares():
    net = load(model([node("Transpose", "x", "y")], {"x": X}, outputs={"y": X.astype("q")}))
    with pytest.raises(TypeError, match="the output 'y' is declared as int64, but is float32"):
        run(net, {"x": X})


# ---- Functions ----


def function(name, nodes, inputs="x", opset=23, **more):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), ["y"], nodes, opsets, **more)


def referring(n, name, to):
    n.attribute.append(AttributeProto(name=name, ref_attr_name=to, type=AttributeProto.INTS))
    return n


def turn(name="Turn", **more):
    return function(name, [referring(node("Transpose", "x", "y"), "perm", "order")], **more)


def test_inlines_functions_with_their_attributes():
    x = np.arange(24, dtype="f").reshape(2, 3, 4)
    default = helper.make_attribute("order", [0, 2, 1])
    functions = [
        function("Outer", [referring(node("Usual", "x", "y", domain="local"), "order", "o")]),
        turn(),
        turn("Usual", attribute_protos=[default]),
        function("Turn", [node("Unsqueeze", "x", "y", axes=[0])], opset=11, overload="old"),
        function("Cut", [node("Slice", "x a b axes", "y")], "x a b axes"),
    ]
    nodes = [
        node("Turn", "x", "a", domain="local", order=[1, 0, 2]),
        node("Turn", "x", "b", domain="local"),
        node("Outer", "x", "c", domain="local", o=[1, 2, 0]),
        node("Outer", "x", "d", domain="local"),
        node("Turn", "x", "e", domain="local", overload="old"),
        node("Cut", "x one two", "f", domain="local"),
    ]
    proto = model(nodes, {"x": x}, {"one": [1], "two": [2]}, "a b c d e f", functions=functions)
    expected = [x.transpose(1, 0, 2), x.T, x.transpose(1, 2, 0), x.transpose(0, 2, 1)]
    assert_same_bits(run(load(proto), {"x": x}), [*expected, x[None], x[1:2]])


def test_bounds_the_recursion_and_growth_of_functions():
    def call(level, x="x", y="y"):
        return node(f"F{level}", x, y, domain="local")

    def load_calling(functions):
        return load(model([call(0)], {"x": X}, functions=functions))

    with pytest.raises(ValueError, match="the function 'F0' calls itself"):
        load_calling([function("F0", [call(1)]), function("F1", [call(0)])])
    with pytest.raises(OverflowError, match="nest more than"):
        load_calling([*(function(f"F{i}", [call(i + 1)]) for i in range(999)), turn("F999")])
    doubling = [function(f"F{i}", [call(i + 1, y="t"), call(i + 1, x="t")]) for i in range(50)]
    with pytest.raises(OverflowError, match=r"more than \d+ nodes"):
        load_calling([*doubling, turn("F50")])
    with pytest.raises(OverflowError, match="inlining functions takes more than"):
        load_calling([*doubling[:12], turn("F12", doc_string="long" * 50_000)])
    with pytest.raises(ValueError, match=r"'local\.F0' is defined twice"):
        load_calling([turn("F0"), turn("F0")])
    with pytest.raises(ValueError, match="its input 'x' is not defined"):
        load_calling([function("F0", [node("Transpose", "x", "y")], "other")])
