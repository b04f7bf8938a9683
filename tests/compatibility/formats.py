"""Each thing that users save: how to make one, save it, open it, and put all of it to use.

The results of the thing that was made are stored beside its file, and the thing that a later
version opens must give them too. So an entry never changes: a new format gets a new entry.
"""

import os
import pickle
import subprocess
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import bevel.torch
from bevel import embedding, quantized
from bevel._graph import Graph
from bevel.embedding import SGD, Adagrad, Adam, Collection, RowwiseAdagrad, RowwiseAdam, Table
from bevel.jagged import KeyedJagged, Regroup

SAVED = Path(__file__).with_name("saved")
RESULTS = Path(__file__).with_name("results")


def write_pickle(thing, path):
    path.write_bytes(pickle.dumps(thing))


def read_pickle(path):
    return pickle.loads(path.read_bytes())


class Format(NamedTuple):
    make: Callable
    use: Callable  # gives a list of arrays, numbers and strings
    save: Callable = write_pickle
    open: Callable = read_pickle


def results(name, thing):
    """As JSON holds them. It keeps every bit of a float."""
    plain = (x.detach() if isinstance(x, torch.Tensor) else x for x in FORMATS[name].use(thing))
    return [np.asarray(x).tolist() for x in plain]


def numbers(*shape):
    """Scattered within [-1, 1], and the same with any NumPy."""
    counter = np.arange(np.prod(shape)) + sum(shape)
    return np.float32((counter * counter * 31 + counter) % 257 / 128 - 1).reshape(shape)


def tensor(*shape):
    return torch.from_numpy(numbers(*shape))


def batch_of(keys):
    """It reads every row of a table of four."""
    return KeyedJagged.from_lists({key: [[0, 1, 3], [], [2]] for key in keys})


# ---- Arrays, batches and generators ----


def make_arrays():
    arrays = {dtype: np.abs(9 * numbers(2, 3)).astype(dtype) for dtype in ("f2", "f8", "i8", "?")}
    return arrays | {"empty": numbers(0, 3)}, {"note": "café"}


def use_arrays(contents):
    arrays, metadata = contents
    return [metadata, *(x for _, a in sorted(arrays.items()) for x in (a, str(a.dtype), a.shape))]


def make_jagged():
    inverse = ["a", "b"], np.array([[0, 1, 0], [0, 0, 0]])
    batch = KeyedJagged(["a", "b"], [5, 6, 7, 8], [1, 2, 1], numbers(4), [2, 1], inverse)
    return batch, Regroup([{"a": 2, "b": 1}, {"c": 2}], [["c", "a"], ["b"]])


def use_jagged(things):
    batch, regroup = things
    parts = batch.keys, batch.values, batch.lengths, batch.weights, batch.stride_per_key
    return [*parts, batch.inverse_indices, *regroup([numbers(2, 3), numbers(2, 2)])]


def use_generator(generator):
    return [generator.seed, generator.offset, generator.like, generator.randn(5)]


def open_generator_state(path):
    generator = bevel.random.Generator(0)
    generator.set_state(path.read_bytes())
    return generator


# ---- Layers ----


def codes(*shape):
    return quantized.quantize(numbers(*shape), 1 / 100, 120)


def weights(*shape):
    return quantized.quantize(numbers(*shape), 0.01 + numbers(shape[0]) / 999, 0, "int8", axis=0)


def make_quantized():
    return (
        weights(3, 4),
        quantized.quantize_packed(numbers(3, 5), 0.15, 7.5),
        quantized.Linear(weights(3, 5), numbers(3)),
        quantized.Conv1d(weights(2, 2, 3), None, padding="same", dilation=2),
        quantized.Conv2d(weights(2, 2, 3, 3), numbers(2), stride=2, padding=1, groups=2),
    )


def use_quantized(things):
    plain, packed, *layers = things
    inputs = codes(2, 5), codes(1, 2, 5), codes(1, 4, 3, 4)
    outputs = [layer(x, 0.03, 128).values for layer, x in zip(layers, inputs, strict=True)]
    return [plain.dequantize(), packed.dequantize(), *outputs]


def make_deformable():
    """Its values are multiples of 1/8, so that every tier's sums are exact."""
    weight, bias = np.round(8 * numbers(2, 2, 3, 3)) / 8, np.float32([1, -2])
    return bevel.deform.Conv2d(weight, bias, 2, (1, 0, 1, 2), groups=2)


def use_deformable(layer):
    return [layer(*(np.round(8 * numbers(*shape)) / 8 for shape in [(1, 4, 3, 4), (1, 18, 2, 2)]))]


# ---- Embedding tables ----

FLOAT_TYPES = "float32", "float16", "bfloat16"
ROW_FORMS = [(dtype, "torch") for dtype in (*FLOAT_TYPES, "int8", "int4", "int2")] + [
    ("int8", "fbgemm"),
    ("int4", "fbgemm"),
    ("int8", "sbhalf"),
]


def step(tables, optimizer, **options):
    collection = Collection(tables, {name: name for name in sorted(tables)}, **options)
    collection.step(batch_of(tables), numbers(3, collection.width), optimizer)


def make_tables():
    tables = {
        f"{dtype} {layout}": Table(numbers(4, 4), dtype, layout=layout, id=number, first_row=number)
        for number, (dtype, layout) in enumerate(ROW_FORMS)
    }
    packed = [name for name in tables if name.startswith("int")]
    optimizer = RowwiseAdagrad(0.1, 1e-3, seed=5, frozen=packed)
    step(tables, optimizer)
    return tables, optimizer, {"note": "café"}


def use_tables(things):
    tables, optimizer, metadata = things
    step(tables, optimizer)
    rows = [table.dequantize() for _, table in sorted(tables.items())]
    return [sorted(tables), *rows, optimizer.steps, metadata]


def open_tables(path):
    checkpoint = embedding.load(path)
    return checkpoint, checkpoint.optimizer, checkpoint.metadata


def make_collection():
    tables = {"t": Table(numbers(4, 4), "float16", id=1), "u": Table(numbers(3, 4), "int4")}
    features, modes = {"a": "t", "b": "u"}, {"a": "mean"}
    collection = Collection(tables, features, modes, "skip", padding_idx={"a": 1})
    optimizers = [kind(0.1, seed=1, frozen=["u"]) for kind in (SGD, Adagrad, RowwiseAdagrad)]
    use_collection((collection, optimizers))
    return collection, optimizers


def make_adam(kind):
    tables = {"t": Table(numbers(4, 4), "float32"), "u": Table(numbers(4, 3), "float32")}
    optimizer = kind(0.1, betas=(0.5, 0.75), weight_decay=0.25, decoupled=kind is Adam)
    step(tables, optimizer)
    return tables, optimizer, {}


def use_collection(things):
    collection, optimizers = things
    for optimizer in optimizers:
        collection.step(batch_of("ab"), numbers(3, 8), optimizer)
    return [collection(batch_of("ab")), collection.bad_ids]


# ---- torch modules ----


def float_network(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*layers)


def make_dynamic(seed=0):
    return bevel.torch.quantize_dynamic(float_network(seed)[-1:])


def use_dynamic(model):
    return [model(tensor(2, 12))]


def make_rotated(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 12), nn.Linear(12, 12), nn.Linear(12, 5))
    model[2].weight = model[0].weight
    attention = nn.MultiheadAttention(4, 2)
    return bevel.torch.quantize_dynamic(nn.ModuleList([model, attention]))


def use_rotated(modules):
    attention, x = modules[1], tensor(2, 4)
    layers = attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj
    return [modules[0](torch.tensor([4, 0])), *(layer(x) for layer in layers)]


def make_static():
    return bevel.torch.quantize_static(float_network(0), [tensor(4, 2, 6, 6)], progress=False)


class Assorted(nn.Module):
    """Each kind of step that format 1 had: on codes, fused, skipped, and with torch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.skipped = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.block = nn.Conv2d(4, 4, 3, padding="same", groups=2)
        norms = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.ReLU(), nn.InstanceNorm2d(4)
        self.norms = nn.Sequential(nn.PReLU(4), nn.AdaptiveAvgPool2d(3), *norms, nn.LayerNorm(3))
        self.heads = nn.ModuleList(nn.Conv1d(4, 2, 3, stride=8) for _ in range(7))

    def forward(self, x):
        f, x = nn.functional, self.first(x)
        a, b = (x * f.hardsigmoid(x.mean((2, 3), keepdim=True))).chunk(2, 1)
        pooled = f.interpolate(f.avg_pool2d(f.pad(x, (0, 1, 2, 0)), 2), scale_factor=2)
        branches = [
            f.gelu(f.leaky_relu(f.hardswish(x) * 2 - 0.5, 0.2) + f.silu(x) / 3),
            f.threshold(f.elu(x, 0.5).tanh().clamp(-0.2, 0.6), 0.1, -0.2).softmax(1),
            torch.cat([b.sigmoid(), a], 1).relu().view(x.size(0), 2, 2, -1).transpose(1, 2).flip(3),
            f.interpolate(pooled, (5, 5), mode="bilinear", align_corners=True),
            self.norms(f.relu6(self.block(x) + x)),
            f.max_pool2d(self.skipped(x).relu(), 2),
            f.conv3d(x[:, None], torch.full((1, 1, 1, 1, 1), 2.0)),
        ]
        return [h(y.reshape(x.size(0), 4, -1)) for h, y in zip(self.heads, branches, strict=True)]


def make_assorted():
    batches = [tensor(4, 2, 6, 6)]
    return bevel.torch.quantize_static(Assorted(), batches, skip=["skipped"], progress=False)


def use_assorted(model):
    return model(tensor(3, 2, 6, 6))


def use_static(model):
    return [model(tensor(3, 2, 6, 6))]


def make_bags(seed=0):
    torch.manual_seed(seed)
    tables = {"t": (4, 4), "u": Table(numbers(4, 4) + seed, "int8")}
    features, optimizer = {"a": "t", "b": "u"}, RowwiseAdagrad(0.1)
    bags = nn.ModuleList(
        [
            bevel.torch.EmbeddingBag(4, 4, optimizer=Adagrad(0.1)),
            bevel.torch.EmbeddingBagCollection(tables, features, optimizer=optimizer),
        ]
    )
    use_bags(bags)
    return bags


def use_bags(bags):
    def look_up():
        return bags[0](torch.tensor([[0, 1], [2, 3]])), bags[1](batch_of("ab"))

    sum(out.square().sum() for out in look_up()).backward()
    return look_up()


def write_state(module, path):
    safetensors.torch.save_file(module.state_dict(), path)


def read_state_into(make):
    def read(path):
        module = make(seed=1)
        module.load_state_dict(safetensors.torch.load_file(path))
        return module

    return read


def read_static(path):
    return bevel.torch.QuantizedModel(safetensors.torch.load_file(path))


def read_module(path):
    return torch.load(path, weights_only=False)


# ---- Sharded checkpoints ----


def make_sharded(seed=0):
    tables = {name: Table(numbers(4, 4) + seed) for name in "tu"}
    options = {"optimizer": RowwiseAdagrad(0.1), "placement": {"t": "row", "u": "table"}}
    sharded = bevel.torch.ShardedEmbeddingBagCollection(tables, {"a": "t", "b": "u"}, **options)
    batch = batch_of("ab")
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    sharded(batch).backward(tensor(3, 8) * is_first)  # the same step with any number of ranks
    return sharded, {"epoch": torch.tensor(3)}


def use_sharded(things):
    sharded, extra = things
    sharded(batch_of("ab")).backward(tensor(3, 8))
    return [sharded(batch_of("ab")), sharded.optimizer.steps, extra["epoch"]]


def save_as_rank(rank, store, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    sharded, extra = make_sharded()
    sharded.save(path, extra)
    dist.destroy_process_group()


def save_from_two_ranks(_, path):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(save_as_rank, (f"{folder}/store", path), nprocs=2)


def open_sharded(path):
    sharded, _ = make_sharded(seed=1)
    return sharded, sharded.load(path)


# ---- Recommenders ----


def layers(*widths):
    return [(numbers(n, k), numbers(n)) for k, n in pairwise(widths)]


def write_dot_model(path):
    tables, features = {"t": numbers(4, 4), "u": numbers(5, 4)}, {"a": "t", "b": "u"}
    options = {"dtype": {"u": "int4"}, "mode": {"b": "mean"}, "weighted": False}
    bevel.model.save(path, tables, features, layers(2, 5, 4), layers(7, 6, 1), **options)


def write_cross_model(path):
    tables, features = {"t": numbers(4, 4)}, {"a": "t", "b": "t"}
    cross = [(numbers(2, 12), numbers(12, 2), numbers(12))]
    maps = {"t": bevel.model.IdMap([2**40, 3, 1, 2], [1, 2, 3, -1], unknown=0)}
    options = {"dtype": "float16", "weighted": True, "id_maps": maps}
    bevel.model.save(path, tables, features, layers(2, 4), layers(12, 2), cross, **options)


def write_network_model(path):
    graph = Graph()
    for name, width in ("dense", 2), ("pooled", 4), ("rows.1", 4):
        graph.add_input(name, "float32", [None, width])
    graph.add_input("offsets.b", "int64", [None])
    graph.add_constant("length", np.array(2))
    graph.add_constant("weights", numbers(2, 4))
    graph.add_node("JaggedToPadded", ["rows.1", "offsets.b", "length"], ["history"])
    graph.add_node("MatMul", ["dense", "weights"], ["x"])
    graph.add_node("CrossInteraction", ["x", "pooled", "x"], ["y"])
    graph.add_node("DotInteraction", ["y", "pooled"], ["pairs"])
    graph.add_output("pairs", "float32", [None, 5])
    graph.add_output("history", "float32", [None, 2, 4])
    features = [("a", "t", "mean", 2, True), ("b", "t", "none")]
    bevel.model.save_network(path, {"t": numbers(4, 4)}, features, graph.finish(), weighted=True)


def request():
    inverse = ["b", "a"], np.array([[0, 1, 1], [0, 0, 0]])
    batch = KeyedJagged(["b", "a"], [0, 1, 3, 2, 1], [2, 1, 2], numbers(5), [2, 1], inverse)
    return numbers(3, 2), batch


def model_format(write):
    def make():
        with tempfile.TemporaryDirectory() as folder:
            write(f"{folder}/model")
            return bevel.Model(f"{folder}/model")

    def use(model):
        return [model.keys, model.weighted, model.score(*request())]

    return Format(make, use, lambda _, path: write(path), bevel.Model)


DELTA_BASE = SAVED / "cross-model-checksums-1.safetensors"


def write_deltas(_, folder):
    """A chain of two, so that the fingerprints of a model and of a delta are both pinned."""
    os.mkdir(folder)
    first, second = (f"{folder}/{number}.safetensors" for number in (1, 2))
    ids = {"t": bevel.model.IdMap(["café", 3], [4, -1])}
    bevel.live.save_delta(first, DELTA_BASE, {"t": ([4, 0], numbers(2, 4) + 1)}, ids)
    bevel.live.save_delta(second, first, {"t": ([3], numbers(1, 4) - 2)}, forget={"t": [2]})


def apply_deltas(folder):
    model = bevel.Model(DELTA_BASE)
    for number in 1, 2:
        model.apply(f"{folder}/{number}.safetensors")
    return model


def make_deltas():
    with tempfile.TemporaryDirectory() as folder:
        write_deltas(None, f"{folder}/deltas")
        return apply_deltas(f"{folder}/deltas")


def use_deltas(model):
    batch = bevel.live.batch_of({"a": [["café"]], "b": [[2]]}, {"a": [[1]], "b": [[1]]})
    scores = model.score(*request()), model.score(numbers(1, 2), batch)
    return [*scores, *model.search("t", numbers(4), 5)]


def score_file(path):
    """Only C opens a batch."""
    model = SAVED / "cross-model-1.safetensors"
    command = [Path(__file__).parents[2] / "build/bevel", "score", model, path, "--seconds", "0"]
    lines = subprocess.check_output(command, text=True).splitlines()
    return np.loadtxt(lines, np.float32)


# ---- Networks ----


def make_network():
    """It has each kind of node that the passes make, and each layout of packed weights."""
    nodes, constants = [], {}

    def add(kind, *inputs, **attributes):
        names = [x if type(x) is str else f"c{len(nodes)}.{i}" for i, x in enumerate(inputs)]
        constants.update({n: x for n, x in zip(names, inputs, strict=True) if type(x) is not str})
        nodes.append(helper.make_node(kind, names, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def sizes(*values):
        return np.int64(values)

    stem = add("Relu", add("Conv", "image", numbers(16, 2, 2, 2), numbers(16), strides=[2, 2]))
    x = add("HardSwish", add("Conv", stem, numbers(16, 1, 3, 3), group=16, pads=[1] * 4))
    x = add("Conv", add("Add", x, stem), numbers(2, 16, 3, 3) / 16, pads=[1] * 4)  # Winograd's
    x = add("DeformConv", x, numbers(4, 2, 1, 1), x)
    x = add("ConvTranspose", x, numbers(4, 2, 2, 1), strides=[2, 1])
    x = add("Reshape", add("Conv", x, numbers(4, 1, 1, 2), group=2), sizes(0, -1, 4))
    q, k, v = (
        add("Reshape", add("MatMul", x, numbers(4, 16) / scale), sizes(0, 0, 2, 8))
        for scale in (2, 3, 4)
    )
    q, v = (add("Transpose", part, perm=[0, 2, 1, 3]) for part in (q, v))
    scores = add("MatMul", q, add("Transpose", k, perm=[0, 2, 3, 1]))
    mask = add("Unsqueeze", add("Cast", "mask", to=TensorProto.FLOAT), sizes(1, 2))
    mask = add("Mul", add("Sub", np.float32(1), mask), np.finfo(np.float32).min)
    weights = add("Softmax", add("Add", add("Div", scores, np.float32(3)), mask))
    y = add("Transpose", add("MatMul", weights, v), perm=[0, 2, 1, 3])
    y = add("MatMul", add("Reshape", y, sizes(0, 0, 16)), numbers(16, 4))
    y = add("Add", add("Gelu", add("Add", y, numbers(4))), x)
    y = add("LayerNormalization", y, numbers(4), numbers(4) / 2)
    y = add("Sub", add("Mul", add("Tanh", y), y), numbers(4))
    graph = helper.make_graph(
        nodes,
        "network",
        [
            helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 2, 4, None]),
            helper.make_tensor_value_info("mask", TensorProto.INT64, ["batch", "tokens"]),
        ],
        [helper.make_tensor_value_info(y, TensorProto.FLOAT, ["batch", "tokens", 4])],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    with tempfile.NamedTemporaryFile() as file:
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
        Path(file.name).write_bytes(model.SerializeToString())
        return bevel.Network(file.name)


def use_network(network):
    outputs = network.run({"image": numbers(2, 2, 4, 6), "mask": [[1] * 8, [1] * 5 + [0] * 3]})
    return [repr([*map(tuple, network.inputs + network.outputs)]), *outputs.values()]


FORMATS = {
    "arrays-1.safetensors": Format(
        make_arrays, use_arrays, lambda x, path: bevel.io.save(path, *x), bevel.io.load
    ),
    "arrays-checksums-1.safetensors": Format(
        make_arrays, use_arrays, lambda x, path: bevel.io.save(path, *x), bevel.io.load
    ),
    "jagged-1.pickle": Format(make_jagged, use_jagged),
    "generator-1.pickle": Format(lambda: bevel.random.Generator(7, 40, "H100"), use_generator),
    "generator-1.state": Format(
        lambda: bevel.random.Generator(7, 40),
        use_generator,
        lambda generator, path: path.write_bytes(generator.get_state()),
        open_generator_state,
    ),
    "quantized-1.pickle": Format(make_quantized, use_quantized),
    "deformable-1.pickle": Format(make_deformable, use_deformable),
    "tables-1.safetensors": Format(
        make_tables, use_tables, lambda x, path: embedding.save(path, *x), open_tables
    ),
    "optimizer-2.safetensors": Format(
        lambda: make_adam(Adam), use_tables, lambda x, path: embedding.save(path, *x), open_tables
    ),
    "optimizer-2.pickle": Format(lambda: make_adam(RowwiseAdam), use_tables),
    "collection-1.pickle": Format(make_collection, use_collection),
    "dynamic-1.safetensors": Format(
        make_dynamic, use_dynamic, write_state, read_state_into(make_dynamic)
    ),
    "dynamic-1.pt": Format(make_dynamic, use_dynamic, torch.save, read_module),
    "static-1.safetensors": Format(make_static, use_static, write_state, read_static),
    "static-assorted-1.safetensors": Format(make_assorted, use_assorted, write_state, read_static),
    "static-1.pt": Format(make_static, use_static, torch.save, read_module),
    "dynamic-2.safetensors": Format(
        make_dynamic, use_dynamic, write_state, read_state_into(make_dynamic)
    ),
    "dynamic-2.pt": Format(make_dynamic, use_dynamic, torch.save, read_module),
    "dynamic-3.safetensors": Format(
        make_rotated, use_rotated, write_state, read_state_into(make_rotated)
    ),
    "dynamic-3.pt": Format(make_rotated, use_rotated, torch.save, read_module),
    "static-2.safetensors": Format(make_static, use_static, write_state, read_static),
    "static-2.pt": Format(make_static, use_static, torch.save, read_module),
    "bags-1.safetensors": Format(make_bags, use_bags, write_state, read_state_into(make_bags)),
    "bags-1.pt": Format(make_bags, use_bags, torch.save, read_module),
    "sharded-1": Format(make_sharded, use_sharded, save_from_two_ranks, open_sharded),
    "dot-model-1.safetensors": model_format(write_dot_model),
    "cross-model-1.safetensors": model_format(write_cross_model),
    "cross-model-checksums-1.safetensors": model_format(write_cross_model),
    "cross-model-2.safetensors": model_format(write_cross_model),
    "network-model-2.safetensors": model_format(write_network_model),
    "deltas-1": Format(make_deltas, use_deltas, write_deltas, apply_deltas),
    "batch-1.safetensors": Format(
        lambda: model_format(write_cross_model).make().score(*request()),
        lambda scores: [scores],
        lambda _, path: bevel.model.save_batch(path, *request()),
        score_file,
    ),
    "network-1.safetensors": Format(make_network, use_network, bevel.Network.save, bevel.Network),
}
