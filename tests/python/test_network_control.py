"""Control flow, shapes that depend on the data, recurrent layers and Einsum."""

import numpy as np
import pytest
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    graph,
    load,
    model,
    node,
    run,
    run_everywhere,
    run_ort,
)


def sample(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check_runs(nodes, runs, constants=None, outputs=None):
    """One network, on data that changes its plan, and then changes it back."""
    proto = model(nodes, runs[0], constants, outputs)
    net = load(proto)
    for inputs in [*runs, runs[-1], runs[0]]:
        assert_close(run(net, inputs), run_ort(proto, inputs))


@pytest.mark.parametrize("dtype", ["bool", "float32", "int64"])
def test_non_zero(dtype):
    runs = [{"x": (sample(3, 4, 5, seed=i) > cut).astype(dtype)} for i, cut in enumerate([0, 1, 9])]
    runs.insert(1, {"x": runs[0]["x"][::-1].copy()})  # as many, in other places
    check_runs([node("NonZero", "x", "y")], runs)


@pytest.mark.parametrize("axis", [{}, {"axis": 1}, {"axis": -1}])
def test_compress(axis):
    masks = [[1, 0, 1, 1], [0, 1, 1, 1], [0, 1], [0, 0, 0]]
    runs = [{"x": sample(2, 4, 5), "mask": np.array(mask, bool)} for mask in masks]
    check_runs([node("Compress", "x mask", "y", **axis)], runs)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("names", ["b s most overlap least", "b s most overlap", "b s most", "b s"])
def test_non_max_suppression(centred, names):
    runs = [
        {"b": np.abs(sample(2, 200, 4, seed=i)), "s": sample(2, 3, 200, seed=i).round(1)}
        for i in range(3)
    ]
    constants = {"most": np.int64([70]), "overlap": np.float32([0.3]), "least": np.float32([0.5])}
    check_runs([node("NonMaxSuppression", names, "y", center_point_box=centred)], runs, constants)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, ratio, transform):
    rois = np.float32([[1, 2, 17, 13], [-9, -7, 5, 6], [3, 3, 3.5, 3.5], [-150, -170, 190, 160]])
    options = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    last = node(
        "RoiAlign", "x rois n", "y", mode=mode, coordinate_transformation_mode=transform, **options
    )
    check([last], {"x": sample(2, 11, 9, 10), "rois": rois, "n": np.int64([1, 0, 1, 1])}, opset=16)


def test_roi_align_of_a_vast_box_or_a_missing_image():
    inputs = {
        "x": sample(1, 1, 4, 4),
        "rois": np.float32([[-1e9, -1e9, 1e9, 1e9]]),
        "n": np.int64([0]),
    }
    net = load(model([node("RoiAlign", "x rois n", "y")], inputs))
    assert abs(run(net, inputs)[0].item()) < 1e-9
    with pytest.raises(IndexError, match="'n' holds the index 1"):
        run(net, inputs | {"n": np.int64([1])})


def test_if_follows_its_condition():
    like = {"z": sample(1, 1)}
    yes = graph([node("Add", "h w", "z")], constants={"w": sample(3)}, outputs=like)
    no = graph([node("Concat", "h x", "z", axis=0)], outputs=like)
    nodes = [
        node("Neg", "x", "h"),
        node("If", "c", "r", then_branch=yes, else_branch=no),
        node("Mul", "r r", "y"),
    ]
    check_runs(nodes, [{"x": sample(2, 3, seed=i), "c": np.array(i % 2 == 0)} for i in range(3)])


def doubling(names):
    """While the value is under `bound`. It scans the value times the trip's number."""
    one = np.float32(0)
    body = graph(
        [
            node("Add", "v v", "next"),
            node("Less", "next bound", "more"),
            node("Cast", "i", "number", to=1),
            node("Mul", "next number", "scanned"),
        ],
        {"i": np.int64(0), "go": np.True_, "v": one},
        outputs={"more": np.True_, "next": one, "scanned": one},
    )
    return [node("Neg", "minus", "bound"), node("Loop", names, "last all", body=body)]


@pytest.mark.parametrize("names", ["trips c x", "_ c x"])
def test_loop(names):
    fixed = {"minus": np.float32(-100), "c": np.True_}
    cases = [(9, 1), (9, 1.1), (9, 30), (3, 0.01), (2**62, 0.01)]
    check_runs(
        doubling(names), [fixed | {"trips": np.int64(n), "x": np.float32(x)} for n, x in cases]
    )


def test_a_loop_without_a_condition_takes_all_its_trips():
    inputs = {"minus": np.float32(0), "trips": np.int64(3), "x": np.float32(1)}
    net = load(model(doubling("trips _ x"), inputs))
    assert_same_bits(run(net, inputs), [np.array(8, np.float32), np.float32([0, 4, 16])])
    last, scanned = run(net, inputs | {"trips": np.int64(0)})
    assert (last, scanned.shape) == (1, (0,))


@pytest.mark.parametrize("names", ["_ _ x", "_ c x"])
def test_an_endless_loop_is_refused(names):
    inputs = {"minus": np.float32(-1), "c": np.True_, "x": np.float32(0)}
    with pytest.raises(OverflowError, match="more than 10000 trips"):
        run(load(model(doubling(names), inputs)), inputs)


@pytest.mark.parametrize(
    ("direction", "hidden", "batch"),
    # Threads share out directions, parts of a batch, or else each product. Constant weights are
    # packed once if `hidden` is a multiple of 16.
    [
        ("forward", 19, 3),
        ("reverse", 19, 14),
        ("bidirectional", 19, 3),
        ("bidirectional", 80, 9),
        ("forward", 272, 1),
        ("forward", 261, 3),
    ],
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1, "clip": 0.7}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {}),
    ],
    ids=str,
)
def test_recurrent(kind, options, direction, hidden, batch):
    count = 1 + (direction == "bidirectional")
    width = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * hidden
    shapes = {"w": (width, 5), "r": (width, hidden), "b": (2 * width,), "p": (3 * hidden,)}
    constants = {name: sample(count, *s, seed=ord(name)) * 0.3 for name, s in shapes.items()}
    constants["r"] *= (19 / hidden) ** 0.5
    inputs = {"x": sample(7, batch, 5), "n": np.resize(np.int32([7, 2, 5]), batch)}
    inputs |= {name: sample(count, batch, hidden, seed=ord(name)) for name in "hc"}
    names, outputs = ("x w r b n h c p", "y yh yc") if kind == "LSTM" else ("x w r b n h", "y yh")
    options = options | {"direction": direction, "hidden_size": hidden}
    check([node(kind, names, outputs, **options)], inputs, constants)
    _, (y, last) = check([node(kind, "x w r", "y yh", **options)], inputs | constants)

    inputs = {"x": inputs["x"].transpose(1, 0, 2).copy()}
    net = load(model([node(kind, "x w r", "y yh", layout=1, **options)], inputs, constants))
    assert_same_bits(run(net, inputs), [y.transpose(2, 0, 1, 3), last.transpose(1, 0, 2)])


def test_packed_recurrent_weights_need_whole_panels():
    inputs = {"x": sample(4, 1, 2), "w": sample(1, 3, 2), "r": sample(1, 3, 3)}
    with pytest.raises(ValueError, match="hidden size 3 is not a multiple of 16"):
        run(load(model([node("RNN", "x w r", "y", is_packed=1)], inputs)), inputs)


def test_recurrent_activations_and_lengths():
    options = {
        "activations": ["HardSigmoid", "Relu"],
        "activation_alpha": [0.3],
        "activation_beta": [0.4],
    }
    inputs = {"x": sample(4, 1, 2), "w": sample(1, 9, 2), "r": sample(1, 9, 3), "n": np.int32([3])}
    net, _ = check([node("GRU", "x w r _ n", "y", hidden_size=3, **options)], inputs)
    with pytest.raises(ValueError, match="'n' holds 5, expected 0 to 4"):
        run(net, inputs | {"n": np.int32([5])})


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i,j->ij", [(3,), (4,)]),
        ("i, i", [(5,), (5,)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("bhid,bjhd->bhji", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("i...j->...ij", [(2, 3, 4, 5)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("ii", [(3, 3)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ijx,jky,kl,i->l", [(2, 3, 2), (3, 4, 3), (4, 5), (2,)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
        (",i->i", [(), (3,)]),
        ("zy,yw", [(2, 3), (3, 4)]),
    ],
)
def test_einsum(equation, shapes, dtype):
    inputs = {
        f"x{i}": np.asarray((sample(*s, seed=i) * 4).round(), dtype) for i, s in enumerate(shapes)
    }
    proto = model([node("Einsum", list(inputs), "y", equation=equation)], inputs)
    assert_close(
        run_everywhere(proto, inputs)[1], [np.asarray(np.einsum(equation, *inputs.values()))]
    )


@pytest.mark.parametrize(
    "equation", ["i->i", "ijk", "ij,jk", "ij->k", "ij->ii", "ij-", "i.j", "i1"]
)
def test_a_wrong_equation_is_refused(equation):
    with pytest.raises(ValueError, match="is malformed, or does not fit"):
        check([node("Einsum", "x", "y", equation=equation)], {"x": sample(2, 2)})


@pytest.mark.parametrize("names", ["trips _ x", "trips c x"])
def test_a_long_loop_keeps_every_trip(names):
    inputs = {
        "minus": np.float32(-np.inf),
        "trips": np.int64(3000),
        "c": np.True_,
        "x": np.float32(-1),
    }
    nodes = doubling(names)
    nodes[1].attribute[0].g.node[0].CopyFrom(node("Neg", "v", "next"))
    _, scanned = run(load(model(nodes, inputs)), inputs)
    assert_same_bits([scanned], [np.arange(3000, dtype=np.float32) * np.float32([1, -1] * 1500)])
