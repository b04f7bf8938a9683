"""Network.quantize: calibration, the search, and the report."""

import gc
import sys
import weakref

import numpy as np
import processes
import pytest
from onnx import TensorProto, helper
from onnx_support import declare, graph, load, model, node

import bevel

WIDTH = 64


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(seed, rows=WIDTH, columns=WIDTH):
    return normal(seed, rows, columns) * np.float32(np.sqrt(2 / rows))


def batches(seed, count=4, rows=48):
    return [{"x": normal([seed, i], rows, WIDTH)} for i in range(count)]


def error(got, expected):
    expected = np.float64(expected)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected - expected.mean())


def errors(quantized, net, inputs):
    got, expected = quantized.run(inputs), net.run(inputs)
    return {name: error(got[name], expected[name]) for name in expected}


def in_float(net):
    return [layer.name for layer in net.layers if layer.form == "float"]


def layers(depth, brittle=(), source="x", prefix="layer"):
    """An MLP from ``source`` to the last of its nodes.

    A brittle layer gives the small difference of two large products, which no int8 form can keep.
    """
    nodes, constants = [], {"thousand": np.float32(1000)}
    for i in range(depth):
        name, w = f"{prefix}{i}", weights(i) / 4
        if i in brittle:
            large = weights(1000 + i)
            w = np.hstack([large + w / 1000, large])
        constants[f"{name}.w"] = w
        nodes.append(node("MatMul", f"{source} {name}.w", f"{name}.p", name=name))
        if i in brittle:
            nodes += [
                node("Split", f"{name}.p", f"{name}.a {name}.b", axis=-1, num_outputs=2),
                node("Sub", f"{name}.a {name}.b", f"{name}.d"),
                node("Mul", f"{name}.d thousand", f"{name}.m"),
            ]
        nodes.append(node("Tanh", nodes[-1].output[0], f"{name}.t"))
        nodes.append(node("Add", f"{name}.t {source}", f"{name}.y"))
        source = f"{name}.y"
    return nodes, constants


def mlp(depth=4, brittle=(), tail=(), outputs=None, shapes=None, **more_constants):
    """``tail`` goes on from "y"."""
    nodes, constants = layers(depth, brittle)
    nodes += [node("Identity", nodes[-1].output[0], "y"), *tail]
    return load(model(nodes, batches(0)[0], constants | more_constants, outputs, shapes))


def convnet():
    nodes = [
        node("Conv", "x w0 b", "c0", pads=[1] * 4, strides=[2, 2], name="stem"),
        node("Relu", "c0", "r0"),
        node("Conv", "r0 w1 b", "c1", pads=[1] * 4, name="full"),
        node("Relu", "c1", "r1"),
        node("Conv", "r1 w2 b", "c2", pads=[1] * 4, group=32, name="depthwise"),
        node("HardSwish", "c2", "r2"),
        node("Conv", "r2 w3 b", "c3", name="pointwise"),
        node("Add", "c3 r0", "sum"),
        node("MaxPool", "sum", "pooled", kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", "pooled", "flat"),
        node("MatMul", "flat head", "y", name="head"),
    ]
    shapes = [(32, 3, 3, 3), (32, 32, 3, 3), (32, 1, 3, 3), (32, 32, 1, 1)]
    constants = {
        f"w{i}": normal(i, *shape) * np.float32(np.sqrt(2 / np.prod(shape[1:])))
        for i, shape in enumerate(shapes)
    }
    constants |= {"b": normal(5, 32) / 10, "head": weights(6, 32 * 9, 20)}
    return load(model(nodes, images(0), constants))


def images(seed, count=24):
    return {"x": normal(seed, count, 3, 12, 12)}


def saved_bytes(net, tmp_path):
    net.save(tmp_path / "net.safetensors")
    return (tmp_path / "net.safetensors").read_bytes()


# ---- The search ----


@pytest.mark.parametrize("max_error", [0.1, 0.02, 0.01, 0.004])
@pytest.mark.parametrize(("make", "inputs"), [(mlp, lambda s: batches(s)[0]), (convnet, images)])
def test_unseen_inputs_stay_within_max_error(make, inputs, max_error, recwarn):
    net = make()
    quantized = net.quantize((inputs(seed) for seed in range(3)), max_error)
    found = errors(quantized, net, inputs(9))["y"]
    assert found <= max_error
    assert quantized.errors["y"] == pytest.approx(found, rel=0.25)
    assert max_error < 0.1 or (found > 0 and not in_float(quantized))
    assert (quantized.inputs, quantized.outputs) == (net.inputs, net.outputs)


def test_only_the_layers_that_cost_accuracy_stay_in_float():
    net = mlp(6, brittle=(1, 4))
    quantized = net.quantize(batches(0))
    assert in_float(quantized) == ["layer1", "layer4"]
    assert 0 < errors(quantized, net, batches(9)[0])["y"] <= 0.1
    brittle, other = quantized.layers[1], quantized.layers[2]
    assert (brittle.kind, brittle.reason) == ("Linear", "int8 would exceed max_error")
    assert other.reason == ""
    assert 0 < other.error < 0.1
    assert 0 < other.local_error < 0.1


NOISY = 2, 7, 11, 16


def jumping():
    """Values of y that rounding moves across an edge jump in z."""
    constants = {"edge": np.float32(2), "jump": np.float32(4), "thousand": np.float32(2)}
    for i in NOISY:
        large = weights(1000 + i)
        constants[f"layer{i}.w"] = np.hstack([large + weights(i) / 8, large])
    tail = [node("Greater", "y edge", "over"), node("Add", "y jump", "up")]
    return mlp(20, NOISY, [*tail, node("Where", "over up y", "z")], **constants)


@pytest.mark.parametrize("max_error", [0.1, 0.07])
def test_an_output_that_jumps_keeps_few_needless_layers_in_float(max_error):
    """Its error does not follow the sum of the layers', and chance decides what a probe shows."""
    net, needless = jumping(), 0
    for seed in range(6):
        quantized = net.quantize(batches(seed, 2, 96), max_error)
        needless += len(set(in_float(quantized)) - {f"layer{i}" for i in NOISY})
        assert errors(quantized, net, batches(99, 1, 2000)[0])["z"] <= max_error
    assert needless <= (4 if max_error < 0.1 else 0)


def test_few_samples_of_an_output_that_jumps_seldom_pass_by_luck():
    net, unseen = jumping(), batches(99, 1, 2000)[0]
    found = [errors(net.quantize(batches(i, 1, 32), 0.07), net, unseen)["z"] for i in range(16)]
    assert sum(error > 0.07 for error in found) <= 1


def test_holding_out_more_leaves_the_calibration_as_it_was(tmp_path):
    net, samples = jumping(), batches(0, 1, 32)
    calibration = bevel.network._Calibration(net)
    calibration.add(samples[0])
    for max_error in 0.07, 10:
        expected = saved_bytes(net.quantize(samples, max_error), tmp_path)
        assert saved_bytes(calibration.quantize(max_error), tmp_path) == expected


def with_trials(net, *arguments):
    """The int8 network, and about how often the search ran all layers: each trial is reported."""
    reports = []
    return net.quantize(*arguments, progress=lambda *report: reports.append(report)), len(reports)


def test_ten_times_the_depth_takes_few_more_trials():
    """The bound is so tight that every layer's error matters."""
    trials = [with_trials(mlp(depth), batches(0, 1, 8), 0.01)[1] for depth in (40, 400)]
    assert 40 < trials[0] < trials[1] < trials[0] * np.log(400) / np.log(40)


@pytest.mark.parametrize(("depth", "brittle"), [(400, [50]), (160, range(1, 160, 4))])
def test_groups_of_a_deep_network_are_split_down_to_the_layers_at_fault(depth, brittle):
    """Those of one shape are found together, though there are more than bisection could find."""
    net = mlp(depth, brittle)
    quantized, trials = with_trials(net, batches(0, 1, 8), 0.3)
    assert set(in_float(quantized)) <= {f"layer{i}" for i in brittle}
    assert trials < depth / 2
    assert errors(quantized, net, batches(9, 1, 8)[0])["y"] <= 0.3


def test_each_output_is_held_to_max_error_whatever_its_scale():
    small, constants = layers(2, brittle=(1,), source="y", prefix="small")
    tail = [*small, node("Div", "small1.y thousand", "z")]
    net = mlp(2, tail=tail, outputs="y z", **constants)
    quantized = net.quantize(batches(0))
    assert in_float(quantized) == ["small1"]
    assert max(errors(quantized, net, batches(9)[0]).values()) <= 0.1


def test_an_offset_hides_no_error():
    net = mlp(3, (1,), [node("Sub", "y thousand", "z")])
    assert in_float(net.quantize(batches(0))) == ["layer1"]


@pytest.mark.parametrize("hidden", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_masked_logits_hide_no_error(hidden):
    tail = [node("Where", "shown y hidden", "z")]
    net = mlp(3, (1,), tail, shown=np.arange(WIDTH) % 3 > 0, hidden=np.float32(hidden))
    assert in_float(net.quantize(batches(0))) == ["layer1"]


@pytest.mark.parametrize(
    "tail",
    [
        [node("ArgMax", "y", "labels", axis=1)],
        [node("TopK", "y k", "values labels")],
        [node("Greater", "y thousand", "labels")],
        [node("Cast", "y", "labels", to=TensorProto.DOUBLE)],
    ],
)
def test_other_outputs_are_held_to_the_floats_that_they_come_from(tail):
    quantized = mlp(3, (1,), tail, "labels", k=np.int64([3])).quantize(batches(0))
    assert in_float(quantized) == ["layer1"]
    assert 0 < quantized.errors["labels"] <= 0.1


def test_outputs_that_no_layer_changes_have_no_error():
    tail = [node("Shape", "y", "shape"), node("Mul", "y zero", "zeros"), node("Neg", "x", "minus")]
    net = mlp(2, tail=tail, outputs="y shape zeros minus thousand x", zero=np.float32(0))
    quantized = net.quantize(batches(0))
    assert not in_float(quantized)
    assert [name for name, found in quantized.errors.items() if found] == ["y"]


def test_an_output_of_one_number_is_measured_across_samples():
    net = mlp(2, tail=[node("MatMul", "y head", "z", name="head")], head=weights(9, WIDTH, 1))
    quantized = net.quantize(batches(0, 200, rows=1))
    assert in_float(quantized) == ["head"]  # which is faster so
    assert 0 < errors(quantized, net, batches(9, 1, 500)[0])["z"] <= 0.1


def test_a_selection_may_change_its_size():
    tail = [node("Greater", "y zero", "chosen"), node("Reshape", "chosen flat", "list")]
    tail.append(node("Compress", "y list", "z"))
    net = mlp(2, tail=tail, zero=np.float32(0), flat=np.int64([-1]))
    with pytest.warns(UserWarning, match="every layer stays in float"):
        quantized = net.quantize(batches(0))
    assert errors(quantized, net, batches(9)[0]) == {"z": 0}


def test_a_max_error_of_zero_keeps_every_bit():
    net = convnet()
    with pytest.warns(UserWarning, match="every layer stays in float.*exceed max_error"):
        quantized = net.quantize([images(0)], max_error=0)
    assert errors(quantized, net, images(9)) == quantized.errors == {"y": 0}


def test_a_branch_that_no_sample_takes_stays_in_float():
    often, constants = layers(2, (1,), prefix="often")
    never, more = layers(1, (0,), prefix="never")
    choice = node("If", "flag", "y", then_branch=graph(often), else_branch=graph(never))
    net = load(model([choice], batches(0)[0] | {"flag": np.True_}, constants | more))
    quantized = net.quantize(batch | {"flag": np.True_} for batch in batches(0))
    assert sorted(in_float(quantized)) == ["never0", "often1"]
    for flag in np.True_, np.False_:
        assert errors(quantized, net, batches(9)[0] | {"flag": flag})["y"] <= 0.1


def test_a_layer_in_a_loop_converts():
    nodes, constants = layers(1, source="state")
    state, on = declare("state", batches(0)[0]["x"]), declare("on", np.True_)
    body = helper.make_graph(
        nodes, "body", [declare("i", np.int64(0)), on, state], [on, declare("layer0.y")]
    )
    loop = node("Loop", "trips _ x", "y", body=body)
    net = load(model([loop], batches(0)[0], constants | {"trips": np.int64(3)}))
    quantized = net.quantize(batches(0))
    assert not in_float(quantized)
    assert 0 < errors(quantized, net, batches(9)[0])["y"] <= 0.1


def test_shared_weights_stay_shared(tmp_path):
    def size(depth):
        nodes = [node("MatMul", f"v{i} w", f"v{i + 1}") for i in range(depth)]
        net = load(model(nodes, {"v0": normal(0, 1, 512)}, {"w": weights(0, 512, 512)}))
        quantized = net.quantize()
        assert len(in_float(quantized)) < 2
        return len(saved_bytes(quantized, tmp_path))

    assert size(9) < size(4) + 512 * 512 / 2


# ---- Samples ----


def test_the_same_samples_give_the_same_file_anywhere(tmp_path):
    def convert():
        return [
            saved_bytes(convnet().quantize([images(0, 6)], 0.015), tmp_path),
            saved_bytes(mlp(3, (1,)).quantize(batches(0, 1, 12)), tmp_path),
        ]

    before, expected = bevel.info(), convert()
    try:
        for threads, tier in enumerate(before["available_isas"]):
            bevel.set_isa(tier)
            bevel.set_num_threads(1 + 2 * (threads % 2))
            assert convert() == expected, tier
    finally:
        bevel.set_isa(before["isa"])
        bevel.set_num_threads(before["threads"])


def test_batching_makes_no_difference(tmp_path):
    net, x = convnet(), images(0)["x"]
    whole = saved_bytes(net.quantize({"x": x}), tmp_path)
    assert saved_bytes(net.quantize({"x": one[None]} for one in x), tmp_path) == whole
    strided = np.float64(x).transpose(3, 2, 1, 0).copy().T
    assert saved_bytes(net.quantize([{"x": strided[:5]}, {"x": strided[5:]}]), tmp_path) == whole


def test_runs_of_a_fixed_shape_may_be_stacked(tmp_path):
    net, x = mlp(shapes={"x": [4, WIDTH]}), batches(0)[0]["x"]
    apart = net.quantize({"x": part} for part in np.split(x, 12))
    assert saved_bytes(net.quantize([{"x": x}]), tmp_path) == saved_bytes(apart, tmp_path)
    with pytest.raises(ValueError, match=r"sample 0: the input 'x' has shape \[9, 64\]"):
        net.quantize([{"x": x[:9]}])


def test_a_first_axis_that_is_no_batch_is_not_cut():
    """Alone, a row less the mean of the rows would be zeros, which any form keeps."""
    nodes, constants = layers(2, (1,), source="centred")
    nodes[:0] = node("ReduceMean", "x axis", "mean"), node("Sub", "x mean", "centred")
    net = load(model(nodes, batches(0)[0], constants | {"axis": np.int64([0])}))
    assert in_float(net.quantize(batches(0, rows=16))) == ["layer1"]


@pytest.mark.parametrize("copies", [1, 20])
@pytest.mark.parametrize("scale", [0, 0.01])
def test_one_poor_sample_sets_no_ranges(scale, copies, recwarn):
    net = convnet()
    quantized = net.quantize([{"x": images(0, 1)["x"] * np.float32(scale)}] * copies)
    assert errors(quantized, net, images(9))["y"] <= 0.1


def test_samples_that_are_not_typical_may_serve_for_measuring_alone():
    net = convnet()
    calibration = bevel.network._Calibration(net)
    calibration.add({"x": images(0)["x"] / 100})
    quantized = calibration.quantize(0.1, only_safe=True)
    assert quantized.errors["y"] > 0
    assert errors(quantized, net, images(9))["y"] <= 0.1


def test_ranges_that_miss_rare_values_are_found_out():
    """Each sample is large in a column of its own, so no range that others set can hold it."""
    net = mlp(2)

    def sample(seed):
        x = normal(seed, 1, WIDTH)
        x[0, seed] = 3.0 ** (seed % 7)
        return x

    quantized = net.quantize({"x": sample(seed)} for seed in range(32))
    unseen = {"x": np.vstack([sample(seed) for seed in range(32, 64)])}
    assert errors(quantized, net, unseen)["y"] <= 0.1


def test_samples_are_not_kept_and_may_reuse_their_memory(tmp_path):
    net, watched = mlp(), []

    def fresh():
        for batch in batches(0):
            gc.collect(0)
            assert sum(array() is not None for array in watched) <= 1
            copy = batch["x"].copy()
            watched.append(weakref.ref(copy))
            yield {"x": copy}

    def reused(buffer):
        for batch in batches(0):
            buffer[:] = batch["x"]
            net.run(batch)  # an iterable may call Bevel
            bevel.trim()
            yield {"x": buffer}

    expected = saved_bytes(net.quantize(fresh()), tmp_path)
    assert saved_bytes(net.quantize(reused(normal(0, 48, WIDTH))), tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_samples(tmp_path):
    nodes = [node("MatMul", "x w", "y")]
    load(model(nodes, {"x": normal(0, 1, 1, WIDTH)}, {"w": weights(0, WIDTH, 2)})).save(
        tmp_path / "net"
    )
    script = f"""
import re, numpy as np, bevel
net, random = bevel.Network({str(tmp_path / "net")!r}), np.random.default_rng(0)
for count in 64, 640:
    net.quantize({{"x": random.random((1, 512, {WIDTH}), np.float32)}} for _ in range(count))
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    result = processes.run(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr
    few, many = map(int, result.stdout.split())
    assert many - few < 32 << 10  # of the 80 MiB that the samples hold


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", range(4))
def test_a_sample_that_is_not_finite_is_refused(bad, place):
    samples = batches(0)
    samples[place]["x"][7, 3] = bad
    with pytest.raises(ValueError, match=f"sample {place}: .*'x'.*NaN or an infinity"):
        mlp().quantize(samples)


def test_a_network_may_replace_nan_by_itself():
    nodes, constants = layers(2, source="filled")
    nodes[:0] = node("IsNaN", "x", "missing"), node("Where", "missing zero x", "filled")
    net = load(model(nodes, batches(0)[0], constants | {"zero": np.float32(0)}))
    *samples, unseen = ({"x": np.where(b["x"] > 1.5, np.nan, b["x"])} for b in batches(0))
    assert 0 < errors(net.quantize(samples), net, unseen)["layer1.y"] <= 0.1


# ---- Options, refusals and the report ----


def test_without_samples_no_error_is_claimed():
    for net, inputs in (mlp(), batches(9)[0]), (convnet(), images(9)):
        quantized = net.quantize()
        assert 0 < errors(quantized, net, inputs)["y"] <= 0.1
        assert quantized.errors == {}
        assert "error: not measured" in quantized.summary()


@pytest.mark.parametrize(
    ("dtype", "shape"), [(np.float32, [None, 3, 12, 12]), (np.uint8, [None, 3, None, None])]
)
def test_without_samples_noise_finds_the_convolutions_that_magnify_errors(dtype, shape):
    large, w = normal(0, 16, 16, 1, 1), normal(1, 16, 16, 1, 1)
    nodes = [
        node("Cast", "x", "floats", to=TensorProto.FLOAT),
        node("Conv", "floats first", "a", strides=[4, 4], name="stem"),
        node("Conv", "a both", "b", name="brittle"),
        node("Split", "b", "c d", axis=1, num_outputs=2),
        node("Sub", "c d", "e"),
        node("Conv", "e w", "y", name="plain"),
    ]
    constants = {"first": normal(2, 16, 3, 4, 4), "both": np.vstack([large + w / 1000, large])}
    inputs = {"x": np.abs(images(9)["x"] * 40).astype(dtype)}
    net = load(model(nodes, inputs, constants | {"w": w}, shapes={"x": shape}))
    quantized = net.quantize()
    assert in_float(quantized) == ["stem", "brittle"]
    assert quantized.errors == {}
    assert 0 < errors(quantized, net, inputs)["y"] <= 0.1


def test_channels_that_the_samples_leave_quiet_have_room():
    """The last channels stand for features that only other inputs have."""
    nodes = [node("Relu", "x", "a"), node("Conv", "a same", "b"), node("Conv", "b w", "y")]
    constants = {
        "same": np.eye(32, dtype=np.float32)[..., None, None],
        "w": normal(0, 32, 32, 1, 1),
    }
    unseen, samples = {"x": normal(1, 4, 32, 12, 12)}, {"x": normal(2, 24, 32, 12, 12)}
    samples["x"][:, 24:] /= 30
    net = load(model(nodes, unseen, constants))
    quantized = net.quantize(samples)
    assert quantized.layers[1].form.startswith("static")
    assert errors(quantized, net, unseen)["y"] <= 0.1


@pytest.mark.parametrize("samples", [None, batches(0)])
def test_layers_are_skipped_by_whole_words(samples):
    net = mlp(12)
    others = in_float(net.quantize(samples))
    quantized = net.quantize(samples, skip=["layer1", "lay", "layer3"])
    assert sorted(set(in_float(quantized)) - set(others)) == ["layer1", "layer3"]
    assert quantized.layers[3].reason == "it is among those to skip"


def test_what_cannot_be_converted_is_refused():
    net = mlp()
    for error_type, message, arguments in [
        (ValueError, "max_error is -1", (batches(0), -1)),
        (ValueError, "max_error is nan", (batches(0), np.nan)),
        (ValueError, "only samples can show", (None, 0.01)),
        (ValueError, "there are no samples", ([],)),
        (ValueError, "only empty ones", (batches(0, rows=0),)),
        (ValueError, "sample 1: the input 'z' is unknown", ([batches(0)[0], {"z": [1.0]}],)),
        (ValueError, r"sample \d: .*layer0", ([{"x": normal(0, 4, 3)}] * 2,)),
        (TypeError, "a sample is a ndarray, expected a dict", (normal(0, 4, WIDTH),)),
    ]:
        with pytest.raises(error_type, match=message):
            net.quantize(*arguments)
    with pytest.raises(ValueError, match="ranges is 'kl'"):
        net.quantize(batches(0), ranges="kl")
    for samples in None, batches(0):
        with pytest.raises(ValueError, match="int8 already"):
            net.quantize().quantize(samples)
        with pytest.raises(ValueError, match="nothing to convert"):
            load(model([node("Relu", "x", "y")], batches(0)[0])).quantize(samples)


def test_the_result_outlives_the_float_network_and_keeps_its_report(tmp_path):
    mlp(3, (1,)).save(tmp_path / "float")
    net = bevel.Network(tmp_path / "float")
    quantized, expected = net.quantize(batches(0)), net.run(batches(9)[0])["y"]
    del net
    quantized.save(tmp_path / "int8")
    opened = bevel.Network(tmp_path / "int8")
    assert (opened.layers, opened.errors) == (quantized.layers, quantized.errors)
    got = quantized.run(batches(9)[0])["y"]
    np.testing.assert_array_equal(opened.run(batches(9)[0])["y"], got)
    assert 0 < error(got, expected) <= 0.1
    summary = opened.summary()
    assert "int8: 2 of 3 layers" in summary
    assert "layer1: int8 would exceed max_error" in summary
    assert f"  {opened.layers[0].form}  " in summary
    assert summary.endswith(f"measured error:\n  y: {opened.errors['y']:.4f}")


def test_progress_rises_to_its_total(capsys):
    net, reports = mlp(3, (1,)), []

    def note(done, total):
        bevel.trim()  # it may call Bevel
        reports.append(done / total)

    net.quantize(batches(0), progress=note)
    assert reports == sorted(reports)
    assert len(set(reports)) > 5
    assert reports[-1] == 1
    net.quantize(batches(0))
    assert capsys.readouterr().err == ""
    net.quantize(batches(0), progress=True)
    assert capsys.readouterr().err.endswith("#] 100%\n")


def test_conversion_can_be_stopped_at_any_point():
    net, reports = mlp(3, (1,)), []
    expected = net.quantize(batches(0, 1), progress=lambda *report: reports.append(report))
    for last in range(len(reports)):
        left = iter(range(last))

        def stop(done, total, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            net.quantize(batches(0, 1), progress=stop)
    assert net.quantize(batches(0, 1)).layers == expected.layers
